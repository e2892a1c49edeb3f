"""A furnished simulated box for generated input, which cannot make it reach outside itself."""

import itertools
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import msgspec

from appliance.registry.manifest import Profile
from appliance.registry.simulated_versions import simulated_version
from tests.support import batching
from tests.support.box import Box

MODEL = "sim-chat"
_SETTINGS = """
[gateway]
workers = 1
[batches]
enabled = true
min_free_bytes = 0
[engines]
stall_seconds = 600
[deadlines]
silence_seconds = 600
first_token_seconds = 600
body_seconds = 600
"""
# The fields through which a caller names a place, a program or a query.
REACHES_OUT = re.compile(
    r"(^|_)(url|uri|host|folder|path|repo|revision|command|sql|engine_version)$"
)
_numbers = itertools.count()


class Known(dict):
    """Sound values, by a field's name. A callable gives a new one each time."""

    # Optional fields that a sound call sends too.
    also = ()
    keys_of = {  # noqa: RUF012
        "profile": [f for f in Profile.__struct_fields__ if f != "remote_code"],
        "chat_template_kwargs": ["enable_thinking"],
    }


class _Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def furnished_box(folder):
    box = Box(folder, "--simulate", 4, settings=_SETTINGS)
    box.environment = {"TOKENBOOTH_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
    with ThreadingHTTPServer(("127.0.0.1", 0), _Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        try:
            with box:
                box.inject(tokens_per_second=20_000)
                yield Furniture(box, f"http://127.0.0.1:{receiver.server_port}/hook")
        finally:
            receiver.shutdown()


def belongings(tenant):
    """One of everything that a tenant can name by an id."""
    client = tenant.openai()
    batch = batching.submit(client, batching.numbered(1))
    return {
        "request_id": tenant.chat().headers["x-request-id"],
        "response_id": client.responses.create(model=MODEL, input="Hi.", max_output_tokens=16).id,
        "key_id": tenant.another_key().key_id,
        "file_id": batch.input_file_id,
        "batch_id": batch.id,
    }


class Furniture:
    def __init__(self, box, receiver_url):
        self.box = box
        self.tenant = self.new_tenant()
        self.ids = belongings(self.tenant)
        self.other = box.tenant()
        self._second = msgspec.to_builtins(simulated_version(box.home, MODEL, "v2"))
        self._third = self._second | {"version": "v3"}
        self.pins = {
            "url": receiver_url,
            "folder": self._second["folder"],
            "sql": "SELECT $1 AS given",
            "engine": "simulator",
            "engine_version": self._second["manifest"]["engine_version"],
        }
        self._receiver_url = receiver_url

    def new_tenant(self):
        roomy = {"rpm": 10**6, "tpm": 10**10, "max_n": 4, "remember_responses": True}
        roomy |= {"embed_token_ids": True, "streams": 1000}
        return self.box.tenant("100000", {"scopes": ["inference", "manage"]}, **roomy)

    def gateway_client(self, tenant=None):
        headers = (tenant or self.tenant).headers
        return httpx.Client(base_url=self.box.url, headers=headers, timeout=120, trust_env=False)

    def admin_client(self):
        return httpx.Client(
            transport=httpx.HTTPTransport(uds=str(self.box.home.admin_socket), verify=False),
            base_url="http://controller",
            headers={"authorization": f"Bearer {self.box.home.admin_token.read_text().strip()}"},
            timeout=120,
            trust_env=False,
        )

    def pinned(self, value, name=""):
        """Whatever names a place, a program or a query is replaced by one of our own."""
        if isinstance(value, dict):
            return {key: self.pinned(inner, str(key)) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.pinned(inner, name) for inner in value]
        if isinstance(value, str) and (name in self.pins or REACHES_OUT.search(name)):
            return self.pins.get(name, self._receiver_url if name.endswith("url") else None)
        return value

    def known_to_gateway(self, route):
        hello = [{"role": "user", "content": "Hello."}]
        known = Known(self.ids, model=MODEL, messages=hello, prompt="Hello.", input="Hello.")
        known.update(id=self.ids["request_id"], requestIds=[self.ids["request_id"]], role="user")
        known.update(max_tokens=2, max_output_tokens=16, file=batching.numbered(1), seconds=3600)
        known.update(input_file_id=self.ids["file_id"], completion_window="24h")
        known.update(endpoint=batching.CHAT, name="main.js" if "/page/" in route else MODEL)
        if "embeddings" in route:
            known["model"] = "sim-embed"
        known.also = ("max_tokens", "max_output_tokens", "input")
        return known

    def known_to_admin(self, route):
        tenant, path = self.other.name, route.split()[1]
        known = Known(
            self.ids, tenant=tenant, model=MODEL, pool=MODEL, name=_name_in(route, tenant)
        )
        known.update(amount_nano=10**9, alert="disk_full", alias="short", role="billing", id=1)
        known.update(csv=lambda: f"name,credit\nimported-{next(_numbers)},5\n", digest="0" * 64)
        known.update(manifest=self._second["manifest"], params=[1], latency_target=0.9)
        known.update(key=self.other.key, input_nano=1_400_000_000, manual=True, samples=20)
        known.also = ("url", "params", "input_nano", "latency_target", "manual")
        known["key_id"] = lambda: self.tenant.another_key().key_id
        known["price_id"] = lambda: self._newest("prices")
        known["run_id"] = lambda: self._newest("gate_runs" if "/gate" in path else "proof_runs")
        if re.match("/rollouts|/pin|/model/(deprecate|retire)", path):
            known["model"] = f"{MODEL}@v2"
        if path.startswith("/gate"):
            known["model"] = f"{MODEL}@v3"
        if path == "/isolation/rotations":
            known.also = ("tenant",)
        return known

    def preparations(self, route):
        """Calls that give the route something to act on. Any of them may be refused."""
        second, tenant = {"model": f"{MODEL}@v2"}, f"/tenants/{self.other.name}"
        third, rise = {"model": f"{MODEL}@v3"}, {"model": MODEL, "output_nano": 10**13}
        staged = [("POST", "/model/retire", third), ("POST", "/models", self._third)]
        override = second | {"reason": "a trial"}
        live = [("POST", "/models", self._second), ("POST", "/gate/override", override)]
        hook = {"url": self._receiver_url}
        by_route = {
            "/gate/cancel|GET /gate": [*staged, ("POST", "/gates", third)],
            "POST /gate": [("POST", "/gate/cancel", third), *staged],
            "/prices/{": [("POST", "/prices", rise)],
            "POST /rollouts": [*live, ("POST", "/rollout/abort", {"model": MODEL})],
            "/rollout": [*live, ("POST", "/rollouts", second | {"manual": True})],
            "/pin|/model/(deprecate|retire)": live,
            "/webhooks/": [("POST", "/webhooks/ours", hook)],
            "/alert-routes/|/alerts/test": [("POST", "/alert-routes/ours", hook)],
            "/operators/": [("POST", "/operators", {"name": "ours", "role": "billing"})],
            "/tenants/": [("POST", f"{tenant}/resume", {"reopen": True})],
            "/maintenance/off": [("POST", "/maintenance/on", {})],
            "/maintenance/on": [("POST", "/maintenance/off", {})],
            "/model/unalias": [("POST", "/model/alias", {"alias": "short", "model": MODEL})],
            "POST /isolation/measurements$": [
                ("POST", f"/isolation/measurements/{self._newest('proof_runs')}/cancel", None)
            ],
        }
        return next((calls for wanted, calls in by_route.items() if re.search(wanted, route)), [])

    def _newest(self, table):
        return self.box.query(f"SELECT max(id) AS id FROM {table}")[0]["id"] or 1

    def complaints(self):
        """The exceptions that passed through our code and were logged."""
        logs = [self.box.errors, *self.box.home.logs.glob("*.log")]
        text = "".join(log.read_text(errors="replace") for log in logs)
        # A logged exception ends in its bare type, unless it is one of ours and so was foreseen.
        unforeseen = re.findall(r"(?m)^(?:  .*\n)+[A-Z]\w+$|^.*panicked.*", text)
        return [trace for trace in unforeseen if re.search("/appliance/|panicked", trace)]


def _name_in(route, tenant):
    if route in ("POST /tenants", "POST /operators"):
        return lambda: f"made-{next(_numbers)}"
    by_start = {"/tenants/": tenant, "/pool": MODEL, "/model": MODEL, "/gpus": "3"}
    path = route.split()[1]
    return next((name for start, name in by_start.items() if path.startswith(start)), "ours")
