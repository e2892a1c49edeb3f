"""Runs every command, in this process, with one odd argument at a time."""

import contextlib
import io
import itertools
import os
import re
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

import click

from appliance.cli.main import main, tokenbooth
from tests.support.door_box import MODEL

# These act on the box and the current folder alone. The rest start servers, install software or
# change the machine, so their arguments are only parsed.
_RUN = re.compile(
    r"(status|events|slo|alert|explain|request|batch|tenant|key|credit|price|fee|statement|ledger"
    r"|usage|sql|cost|webhook|operator (?!recover)|audit|isolation (rotate$|status)|prove|model"
    r"|rollout|adapter|pool|gpu|plan|simulate|config|completion|backup|restore)"
)
# They could name a server or a hub's repository, or stop the only pool.
_KEPT = {"url", "revision", "engine_version"}
_KEPT_IN = {"model add": "model", "plan": "model", "pool remove": "name"}
# A byte that is not UTF-8 reaches Python as half a surrogate pair.
_TEXTS = ["\udcff", "", "x" * 70_000, "9" * 5000, "²", " ", "a\nb", "%s{0}", "\x1b[2J", "a@b@c"]
_NUMBERS = ["nan", "1e308", str(2**63), "-1", "0", "inf", "1e-320", "9" * 400, "", "\udcff", "1,5"]
_SPANS = ["999999999d", "0s", "999999d", "9999-12-31T23:59", "0001-01-01", "0.0000001ms"]
_FILES = [
    "folder",
    "noise",
    "missing/file",
    "\udcff",
    "",
    "empty",
    "loop",
    "~nobody-here/a",
    "x" * 300,
    "noise/file",
]
_HARD_FOR_JSON = ("\udcff", "1e308", str(2**63))
_HANG_SECONDS = 20
_numbers = itertools.count()


def commands(group=tokenbooth, path=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


class Hung(BaseException):
    pass


class CommandTrial:
    def __init__(self, furniture):
        self._furniture = furniture
        self._folder = furniture.box.home.root.parent / "typed"
        self.statuses = Counter()
        self.tried, self.accepted = set(), set()
        self.faults = {}

    def run(self, most_odd=None, only=""):
        box = self._furniture.box
        variables = box.environment | {"TOKENBOOTH_HOME": str(box.home.root)}
        self._folder.mkdir(exist_ok=True)
        with contextlib.chdir(self._folder), mock.patch.dict(os.environ, variables):
            for name, command in commands():
                if re.search(only, name):
                    self.tried.add(name)
                    self._try(name, command, most_odd)
        return self

    def _try(self, name, command, most_odd):
        for odd in self._oddities(name, command, most_odd):
            self._run(name, command, self._sound(name, command) | odd)

    def _oddities(self, name, command, most):
        yield {}
        for parameter in command.params:
            is_shared = parameter.name in ("home", "token_file") and name != "tenant list"
            is_kept = parameter.name in _KEPT or _KEPT_IN.get(name) == parameter.name
            is_closed = getattr(parameter, "is_flag", False) or parameter.type.name == "choice"
            if is_shared or is_kept or is_closed:
                continue
            for odd in _odd_values(parameter)[:most]:
                yield {parameter.name: odd}
                if most is None and odd in _HARD_FOR_JSON:
                    yield {parameter.name: odd, "as_json": True}

    def _sound(self, name, command):
        """Arguments with which the command does its work, by their names in the code."""
        furniture, group = self._furniture, name.split()[0]
        tenant, new = furniture.other.name, f"typed-{next(_numbers)}"
        names = {"tenant": tenant, "pool": MODEL, "gpu": "3"}
        values = furniture.ids | {
            "tenant": tenant,
            "model": MODEL,
            "pool": MODEL,
            "reason": "why",
            "role": "billing",
            "which": "disk_full",
            "shell": "bash",
            "folder": "folder",
            "traces": "trace.jsonl",
            "name": new if name in ("tenant add", "operator add") else names.get(group, "ours"),
            "file": "tenants.csv",
        }
        needed = {p.name: values.get(p.name, "1") for p in command.params if p.required}
        if "key_id" in needed:
            needed["key_id"] = furniture.other.another_key().key_id
        return needed | {
            "sql": {"query": "SELECT 1"},
            "plan": {"model": "./config.json", "gpu_bytes": "80", "weight_bytes": "1"},
            "model add": {"version": new},
            "model gate": {"model": "missing"},
            "prove": {"verify": "noise"},
            "backup": {"destination": new, "passphrase_file": "passphrase"},
            "restore": {"check": True, "passphrase_file": "passphrase"},
            "tenant close": {"name": "missing"},
            "tenant suspend": {"name": "missing"},
            "model disable": {"model": "sim-embed"},
            "model limit": {"model": "sim-embed"},
            "price set": {"input_nano": "1.4"},
            "webhook set": {"url": furniture.pins["url"]},
            "alert route set": {"url": furniture.pins["url"]},
        }.get(name, {})

    def _run(self, name, command, values):
        """Whether it was accepted."""
        _lay_out_files()
        words, accepted = _words(command, values), False
        said = io.StringIO()
        # As strict as a terminal's, which takes no half of a surrogate pair.
        shown = io.TextIOWrapper(io.BytesIO(), encoding="utf-8")
        try:
            with (
                _within(_HANG_SECONDS),
                mock.patch.object(sys, "argv", ["tokenbooth", *name.split(), *words]),
                mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO())),
                mock.patch.object(
                    command, "callback", command.callback if _RUN.match(name) else None
                ),
                contextlib.redirect_stdout(shown),
                contextlib.redirect_stderr(said),
            ):
                main()
        except SystemExit as ending:
            self.statuses[ending.code or 0] += 1
            accepted = not ending.code
            fault = self.accepted.add(name) if accepted else _fault_in(said.getvalue())
        except (Exception, Hung) as error:
            ours = [
                f for f in traceback.extract_tb(error.__traceback__) if "appliance" in f.filename
            ]
            fault = f"{type(error).__name__} at {ours[-1].filename}:{ours[-1].lineno}"
        if fault:
            self.faults.setdefault(f"{name}: {fault}", ascii([word[:40] for word in words]))
        return accepted


def _fault_in(said):
    last = said.splitlines()[-1] if said else ""
    if "internal error" in last or "not understood" in last:
        return last
    return None if last.startswith("tokenbooth: ") else "it failed without a cause"


def _odd_values(parameter):
    kind = parameter.type.name.lower()
    if kind in ("path", "file", "filename") or re.search("file|home|destination", parameter.name):
        return _FILES
    if kind in ("time", "duration", "_seconds") or re.search("since|until|month", parameter.name):
        return [*_SPANS, "9999-12", "0001-01", *_NUMBERS]
    if parameter.name == "profile":
        return [f"max_sequences={odd}" for odd in _NUMBERS] + _TEXTS
    if largest := getattr(parameter.type, "max", None):
        return [*_NUMBERS, str(largest)]
    return _TEXTS if kind == "text" else _NUMBERS


def _words(command, values):
    options, arguments = [], []
    for parameter in command.params:
        if (value := values.get(parameter.name)) is None:
            continue
        if isinstance(parameter, click.Argument):
            arguments.append(value)
        else:
            options += [parameter.opts[0]] if value is True else [parameter.opts[0], value]
    return [*options, "--", *arguments]


def _lay_out_files():
    """Each time, since a command may have written over one."""
    Path("folder").mkdir(exist_ok=True)
    if not Path("loop").is_symlink():
        Path("loop").unlink(missing_ok=True)
        Path("loop").symlink_to("loop")
    contents = {
        "noise": bytes(range(255, -1, -1)) * 4,
        "empty": b"",
        "passphrase": b"correct horse battery staple\n",
        "tenants.csv": b"name,credit\nfrom-a-sheet,5\n",
        "trace.jsonl": b'{"timestamp": 0, "input_length": 100, "output_length": 10}\n'
        b'{"timestamp": 900, "input_length": 100, "output_length": 10}\n',
        "config.json": b'{"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, '
        b'"intermediate_size": 256, "vocab_size": 1000, "max_position_embeddings": 4096}',
    }
    for name, content in contents.items():
        Path(name).write_bytes(content)


@contextlib.contextmanager
def _within(seconds):
    """In CPU time. A command that only waits is left to the test's own time limit."""

    def give_up(*_):
        raise Hung

    earlier = signal.signal(signal.SIGVTALRM, give_up)
    on_terminate = signal.getsignal(signal.SIGTERM)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)
        signal.signal(signal.SIGTERM, on_terminate)
