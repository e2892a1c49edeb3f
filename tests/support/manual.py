"""The README and docs/, taken apart: pages, fenced blocks, and the commands in them."""

import re
import shlex
from typing import NamedTuple

import click

from appliance.cli.main import tokenbooth
from tests.support.shared_data import ROOT

PAGES = {
    page.name: page.read_text()
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}
MANUAL = "\n".join(PAGES.values())
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


def blocks(*languages, page=None):
    return [
        Block(name, text.count("\n", 0, found.start()) + 1, found[1], found[2])
        for name, text in PAGES.items()
        for found in _FENCED.finditer(text)
        if page in (None, name) and (not languages or found[1] in languages)
    ]


def code_spans(page):
    """What stands in backticks outside the blocks, on one line."""
    spans = re.findall(r"`([^`]+)`", _FENCED.sub("", PAGES[page]))
    return [" ".join(span.replace("\\|", "|").split()) for span in spans]


def shell_lines(text):
    """Continued lines are joined, and those that are only a comment left out."""
    joined = re.sub(r"(?<=\|)\n|\\\n", " ", text)
    return [line.strip() for line in joined.splitlines() if line.strip()[:1] not in ("", "#")]


class Step(NamedTuple):
    """One program of a line, without `sudo` or variables before it."""

    words: list[str]
    output: str | None

    @property
    def program(self):
        return self.words[0].removeprefix("./")


def steps(line):
    lexer = shlex.shlex(line, posix=True, punctuation_chars="|&;>")
    lexer.whitespace_split = True
    parts = [[]]
    for word in lexer:
        if word in ("|", "&&", "||", ";"):
            parts.append([])
        elif parts[-1] or not re.match(r"sudo$|\w+=", word):
            parts[-1].append(word)
    return [
        Step(words[:-2], words[-1]) if words[-2:-1] == [">"] else Step(words, None)
        for words in parts
        if words
    ]


def commands(group=tokenbooth, path=()):
    """Each command of the real CLI, with the words that lead to it."""
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))
        else:
            yield (*path, name), command
