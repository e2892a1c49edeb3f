"""Follows the examples of one page of the manual on a simulated box, and reaches nothing else."""

import os
import re
import subprocess
from pathlib import Path

from click.testing import CliRunner

from appliance import clock
from appliance.billing.months import month_after
from appliance.cli.main import tokenbooth
from tests.support.manual import PAGES, blocks, shell_lines, steps

# A command that is new to the manual is only parsed until it is put here.
RUN = {
    *("tenant", "key", "credit", "price", "fee", "statement", "ledger", "webhook", "audit"),
    *("usage", "sql", "cost", "status", "slo", "alert", "explain", "request", "isolation", "prove"),
    *("model", "rollout", "pool", "gpu", "plan", "simulate", "backup", "restore"),
}
_HUB_NAME = re.compile(r"\w[\w-]*/[\w.@-]+")


def is_run(line):
    found = steps(line)
    if [step.program for step in found] in (["curl"], ["printf", "curl"]):
        return True
    return all(
        step.program == "tokenbooth"
        and step.words[1] in RUN
        and not any(map(_HUB_NAME.fullmatch, step.words))
        for step in found
    )


def runnable(page, *languages):
    """Pairs of a language and a line of shell, or a whole block of another."""
    for block in blocks(*(languages or ("sh", "sql", "python")), page=page):
        if block.language == "sh":
            yield from (("sh", line) for line in shell_lines(block.text) if is_run(line))
        else:
            yield block.language, block.text


class Reader:
    """It has a tenant of its own in place of `acme`, which has sent one request.

    The current folder is its own, and TOKENBOOTH_HOME is the box's.
    """

    def __init__(self, box, receiver, page):
        self.box, self.receiver, self.page = box, receiver, page
        self.name = "acme-" + page.removesuffix(".md").lower()
        adds_its_own = "tenant add acme" in PAGES[page]
        self.tenant = box.tenant(name=None if adds_its_own else self.name)
        # The last one that was printed.
        self.key = self.tenant.key
        self.answer = self.tenant.chat()
        self.printed = ""
        # What its Python blocks take as given, and what they leave.
        self.names = {"KEY": self.key, "client": self.tenant.openai()}
        month = f"{clock.to_datetime(clock.now()):%Y-%m}"
        self.placeholders = {
            r"https://example.com/hook": receiver.url,
            r"http://127.0.0.1:8000|https://(HOST|YOUR-NAME)": box.url,
            r"/var/lib/tokenbooth": str(box.home.root),
            r"sentence-transformers/all-MiniLM-L6-v2": "sim-embed",
            r"\bacme\b": self.name,
            r"\binvoice-": f"{self.name}-",
            r"chatcmpl-[\w.-]+": self.answer.json()["id"],
            r"01a0…": self.answer.headers["x-request-id"],
            r"key-3f9c\w+": self.tenant.key_id,
            r"--month 2031-01": f"--month {month}",
            r"--from 2031-02": f"--from {month_after(month)}",
        }

    def follow(self, *languages):
        for language, text in runnable(self.page, *languages):
            for pattern, value in self.placeholders.items():
                text = re.sub(pattern, value, text)
            # curl names the admin socket's host `box`.
            ours = (f"{self.box.url}/", f'{self.box.url}"', self.receiver.url, "http://box/")
            assert all(url.startswith(ours) for url in re.findall(r"\w+://\S+", text)), text
            {"sh": self._shell, "sql": self._sql, "python": self._python}[language](text)

    def cli(self, *words):
        assert not any(word.startswith(("/", "~", "..")) for word in words), words
        done = CliRunner().invoke(tokenbooth, words, catch_exceptions=False)
        assert done.exit_code == 0, f"{' '.join(words)}: {done.output}"
        self.printed += done.output
        self.key = next(iter(re.findall(r"sk-tb-\w+", done.stdout)), self.key)
        return done.stdout

    def _shell(self, line):
        if steps(line)[-1].program == "curl":
            self._curl(line)
            return
        line = re.sub(r"\$\(cat ([\w.]+)\)", lambda file: Path(file[1]).read_text().strip(), line)
        for step in steps(line):
            words = [str(next(Path().glob(w))) if "*." in w else w for w in step.words[1:]]
            printed = self.cli(*words)
            if step.output:
                Path(Path(step.output).name).write_text(printed)

    def _curl(self, line):
        assert self.box.url in line or '--unix-socket "$(realpath "$TOKENBOOTH_HOME/' in line, line
        token = self.box.home.admin_token.read_text().strip()
        strict = 'curl() { command curl -q -sS --fail-with-body --noproxy "*" "$@"; }'
        done = subprocess.run(
            ["bash", "-c", f"{strict}; {line}"],
            env=os.environ | {"KEY": self.key, "TOKENBOOTH_TOKEN": token},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, f"{line}: {done.stdout}{done.stderr}"
        self.printed += done.stdout

    def _sql(self, query):
        self.cli("sql", "--", query)

    def _python(self, code):
        exec(code, self.names)
