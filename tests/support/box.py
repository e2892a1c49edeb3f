"""A real `tokenbooth up`, for tests and benchmarks to drive as an operator and as tenants."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx

from appliance.billing.money import parse_amount
from appliance.billing.verification import verify_ledger
from appliance.client.connection import Connection
from appliance.host.home import Home
from appliance.observe.desks import is_applied
from appliance.simulator import faults
from appliance.store.database import Store
from tests.support.lines import lines_of
from tests.support.waiting import free_port, wait_for

TOKENBOOTH = [sys.executable, "-m", "appliance"]
_names = itertools.count(1)
_UNLESS_SET = {
    # The canary would use up a test's injected faults, and show among what engines received.
    "[isolation]": "canary_seconds = 86400",
    # An engine that a test holds still must stay, however long the machine takes over the test.
    "[engines]": "stall_seconds = 600",
    "[deadlines]": "silence_seconds = 600",
}


class Tenant:
    def __init__(self, box, name, key_id, key):
        self.box, self.name, self.key_id, self.key = box, name, key_id, key
        self.headers = {"authorization": f"Bearer {key}"}

    def openai(self, **options):
        import openai

        return openai.OpenAI(
            base_url=f"{self.box.url}/v1", api_key=self.key, **{"max_retries": 0, **options}
        )

    def body(self, prompt="Say hello.", **fields):
        messages = [{"role": "user", "content": prompt}]
        return {"model": self.box.model, "messages": messages, "max_tokens": 4, **fields}

    def chat(self, prompt="Say hello.", headers=None, **fields):
        return self.post("/v1/chat/completions", self.body(prompt, **fields), headers)

    def stream(self, prompt="Say hello.", headers=None, **fields):
        """A context manager that gives the open response. See `events`."""
        body = self.body(prompt, stream=True, **fields)
        headers = self.headers | (headers or {})
        return self.box.http.stream("POST", "/v1/chat/completions", json=body, headers=headers)

    def post(self, path, body, headers=None):
        return self.box.http.post(path, json=body, headers=self.headers | (headers or {}))

    def get(self, path, **query):
        return self.box.http.get(path, params=query, headers=self.headers)

    def account(self):
        return self.box.admin("GET", f"/tenants/{self.name}")

    def records(self):
        """Its settled requests, oldest first."""
        mine = "SELECT r.* FROM requests r JOIN tenants t ON t.id = tenant_id WHERE t.name = ?"
        return self.box.query(f"{mine} ORDER BY seq", self.name)

    def another_key(self, **terms):
        issued = self.box.admin("POST", f"/tenants/{self.name}/keys", terms)
        return Tenant(self.box, self.name, issued["id"], issued["key"])


def events(response):
    """The data of each event of a stream, parsed. The terminal one is the string `[DONE]`."""
    for line in lines_of(response):
        if line.startswith("data: "):
            yield line[6:] if line == "data: [DONE]" else json.loads(line[6:])


class Box:
    """`with Box(folder, "--simulate", "4") as box:` starts it, and stops it afterwards."""

    def __init__(self, folder, *arguments, settings="", start_seconds=120):
        self.home = Home(Path(folder) / "home")
        self.output = Path(folder) / "up.out"
        self.errors = Path(folder) / "up.err"
        self.arguments = [str(word) for word in arguments]
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, limits=limits)
        self._start_seconds = start_seconds
        self.model = None
        # More variables for its processes.
        self.environment = {}
        self.home.prepare()
        for section, line in _UNLESS_SET.items():
            if section not in settings:
                settings += f"\n{section}\n{line}\n"
        self.home.settings.write_text(settings)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
        self.http.close()

    def start(self, *, as_json=True):
        command = [*TOKENBOOTH, "up", *self.arguments, "--port", str(self.port)]
        with self.output.open("w") as output, self.errors.open("w") as errors:
            self.process = subprocess.Popen(
                [*command, "--home", self.home.root, *["--json"] * as_json],
                stdout=output,
                stderr=errors,
                env=os.environ | self.environment,
                start_new_session=True,
            )
        ending = "}\n" if as_json else "Ctrl-C stops the box.\n"

        def serving():
            assert self.process.poll() is None, f"up failed: {self.errors.read_text()}"
            return self.output.read_text().endswith(ending)

        try:
            wait_for(serving, "the box to serve", self._start_seconds)
            if as_json:
                self.welcome = json.loads(self.output.read_text())
                self.model = next(iter(self.welcome["models"]), None)
            wait_for(self._has_its_minimum, "every pool's minimum", self._start_seconds)
            self.wait_until_applied()
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self):
        """As by Ctrl-C, twice if streams are still open. Fails if a process is left."""
        for seconds in (5, 60):
            self.process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(seconds)
        try:
            wait_for(lambda: not self.processes(), "the box's processes to end")
        finally:
            for pid in self.processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def processes(self):
        """The live processes whose arguments or engine's mark name this home, by pid."""
        found, mark = {}, f"{self.home.root}"
        # vLLM's core replaces its arguments with a title.
        engine_mark = f"TOKENBOOTH_ENGINE={mark}".encode()
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                words = (entry / "cmdline").read_text(errors="replace").replace("\0", " ")
                if words and (mark in words or engine_mark in (entry / "environ").read_bytes()):
                    found[int(entry.name)] = words
        return found

    def run(self, *arguments, **options):
        command = [*TOKENBOOTH, "--home", self.home.root, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)

    def cli(self, *arguments):
        """Runs a command that must succeed, and gives its JSON."""
        done = self.run(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        if "has not picked it up" in done.stderr:
            self.wait_until_applied()
        return json.loads(done.stdout)

    def admin(self, method, path, body=None):
        """Calls the admin API without starting a process."""
        with Connection(self.home) as connection:
            answer = connection.call(method, path, object, body)
        if connection.gateway_lagging:
            self.wait_until_applied()
        return answer

    def wait_until_applied(self):
        """Until the gateway knows of every change so far. A route waits only a second or two."""
        with Store(self.home.store) as store:
            revision = store.revision()
            wait_for(lambda: is_applied(store, self.home, revision), "the gateway to hear of it")

    def wait_until_settled(self):
        wait_for(lambda: not self.query("SELECT 1 FROM open_requests"), "requests to settle")

    def query(self, sql, *params):
        with Store(self.home.store) as store:
            return store.rows(dict, sql, params)

    def tenant(self, credit="100", key=None, **terms):
        """A new tenant with one key. `terms` and `key` are bodies of the admin API."""
        name = terms.pop("name", None) or f"tenant-{next(_names)}"
        self.admin("POST", "/tenants", {"name": name, **terms})
        if amount := parse_amount(credit):
            self.admin("POST", f"/tenants/{name}/top-ups", {"amount_nano": amount})
        return Tenant(self, name, None, None).another_key(**(key or {}))

    def engines(self, state="ready", model=None):
        """Of this model, or else of the box's first. With `"%"`, of all."""
        return self.query(
            """SELECT e.* FROM engines e JOIN pools p ON p.id = pool_id
               JOIN models m ON m.id = model_id
               WHERE e.state = ? AND m.name LIKE ? ORDER BY e.id""",
            state,
            model or self.model or "%",
        )

    def engine_socket(self):
        return Path(wait_for(self.engines, "a ready engine")[0]["address"])

    def inject(self, **changes):
        """Into every ready simulated engine."""
        for engine in self.engines():
            faults.inject(Path(engine["address"]), **changes)

    def reset_faults(self):
        for engine in self.engines(model="%"):
            faults.reset(Path(engine["address"]))

    def received(self):
        """What the simulated engines have recorded."""
        return [r for e in self.engines() for r in faults.received(Path(e["address"]))]

    def desk(self):
        """The newest desk's row, with its `pid` and `gateway_pid`."""
        return self.query("SELECT * FROM desks ORDER BY started_at DESC")[0]

    def worker_pids(self):
        root = self.desk()["gateway_pid"]
        return [
            pid
            for pid, words in self.processes().items()
            if " appliance.gateway " in words and pid != root
        ]

    def is_ready(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health/ready").is_success
        return False

    def assert_books_balance(self):
        """Once nothing is open: the ledger equation holds for each tenant, and no hold is left."""
        self.wait_until_settled()
        with Store(self.home.store) as store:
            assert verify_ledger(store).mismatch is None

    def _has_its_minimum(self):
        return not self.query(
            """SELECT 1 FROM pools WHERE enabled AND min_replicas >
               (SELECT count(*) FROM engines WHERE pool_id = pools.id AND state = 'ready')"""
        )
