"""Every example in the manual and in `--help` is well formed. Nothing here is run.

- Each `tokenbooth …` of a shell block, a crontab or a command's help goes through the real parser.
- One in backticks has placeholders for values, so only its command and options are checked.
- Each TOML block goes through the loader of settings or of manifests.
- Shell, JSON, YAML and INI blocks are checked for syntax.

`test_examples_run.py` runs those that a simulated box can.
"""

import configparser
import json
import re
import subprocess
import tomllib

import click
import pytest
import yaml

from appliance.cli.main import COMMANDS, tokenbooth
from appliance.host.settings import Settings
from appliance.host.toml_files import read_toml
from appliance.registry.manifest_files import read_manifest
from tests.support.manual import PAGES, blocks, code_spans, commands, shell_lines, steps

SYNTAX = {
    "json": json.loads,
    "yaml": yaml.safe_load,
    "ini": configparser.ConfigParser(strict=False).read_string,
    "sh": lambda text: subprocess.run(["bash", "-n"], input=text, text=True, check=True),
}
# Checked by another test here, or by running them. A block with no language is output.
OTHERS = {"toml", "crontab", "python", "sql", "csv", ""}


@pytest.fixture(autouse=True)
def no_files(monkeypatch):
    """An example's files need not exist, and none is opened."""
    for kind in (click.Path, click.File):
        monkeypatch.setattr(kind, "convert", lambda _, value, *__: value)


def parse(words, command=tokenbooth, parent=None):
    """As far as a command's own code. Raises `click.UsageError`."""
    context = command.make_context(command.name, list(words), parent)
    if isinstance(command, click.Group):
        _, inner, rest = command.resolve_command(context, context._protected_args + context.args)
        parse(rest, inner, context)


def refused(lines):
    found = []
    for step in (step for line in lines for step in steps(line) if step.program == "tokenbooth"):
        try:
            parse(step.words[1:])
        except click.UsageError as error:
            found.append(f"{' '.join(step.words)}: {error.format_message()}")
    return found


def test_a_wrong_example_is_found():
    lines = ["sudo tokenbooth tenant ad x", "a | ./tokenbooth status --jsn", "tokenbooth key add"]
    assert len(refused([*lines, "tokenbooth slo && tokenbooth credit add x five > f"])) == 4


@pytest.mark.parametrize("block", blocks("sh", "crontab"), ids=str)
def test_commands_in_blocks_parse(block):
    text = block.text.split(None, 5)[5] if block.language == "crontab" else block.text
    assert refused(shell_lines(text)) == []


def test_commands_in_help_parse():
    helps = "\n".join(command.help for _, command in commands())
    examples = [line for line in shell_lines(helps) if re.match(r"(sudo |.*\| )?tokenbooth ", line)]
    assert len(examples) > len(COMMANDS)
    assert refused(examples) == []


def unknown_in(span):
    """Of a span such as `tokenbooth key add|set … --model NAME`, what the CLI does not have."""
    words = re.sub(r"^(sudo )?(\./)?tokenbooth ", "", span).split()
    named, context = [tokenbooth], click.Context(tokenbooth)
    while words and isinstance(named[0], click.Group) and re.fullmatch(r"[a-z][a-z|-]*", words[0]):
        word = words.pop(0)
        named = [named[0].get_command(context, each) for each in word.split("|")]
        if None in named:
            return [word]
    # A group's own options are those of its first command.
    named += [c for each in named for c in list(getattr(each, "commands", {}).values())[:1]]
    options = {o for each in named for p in each.params for o in p.opts + p.secondary_opts}
    return sorted(set(re.findall(r"--[a-z][a-z0-9-]*", span)) - options - {"--help"})


@pytest.mark.parametrize("page", PAGES)
def test_commands_in_backticks_exist(page):
    starts = rf"(sudo )?(\./)?(tokenbooth|{'|'.join(COMMANDS)}) [a-zA-Z-]"
    spans = [span for span in code_spans(page) if re.match(starts, span)]
    assert {span: unknown for span in spans if (unknown := unknown_in(span))} == {}


@pytest.mark.parametrize("block", blocks("toml"), ids=str)
def test_toml_loads(block, tmp_path):
    file, keys = tmp_path / "example.toml", set(tomllib.loads(block.text))
    if "model_providers" in keys:  # Codex's own file.
        assert keys >= {"model", "model_provider"}
    elif "profile" in keys:
        whole = blocks("toml", page="models.md")[0]
        file.write_text(block.text if "name" in keys else whole.text + block.text)
        assert read_manifest(file).profile.context_length
    else:
        file.write_text(block.text)
        assert read_toml(file, Settings) != Settings()


@pytest.mark.parametrize("block", blocks(*SYNTAX), ids=str)
def test_syntax(block):
    assert SYNTAX[block.language](block.text) != {}


def test_no_example_escapes_these_tests():
    assert [str(b) for b in blocks() if b.language not in {*SYNTAX, *OTHERS}] == []
    unmarked = [b for b in blocks("") if re.search(r"(?m)^(sudo |\./)?tokenbooth ", b.text)]
    assert [str(block) for block in unmarked] == []
