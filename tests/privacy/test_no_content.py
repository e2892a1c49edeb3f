"""Every route is driven down every kind of path with marked text, which must then be nowhere."""

import json
import re
import secrets
import socket
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

from appliance.gateway.app import create_app
from appliance.gateway.worker import Worker
from appliance.host.settings import Settings
from appliance.isolation.traces import Search, Trace
from appliance.observe.telemetry import address
from appliance.tenants.salts import cache_salt
from tests.support import batching
from tests.support.box import Box
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

PROMPT = f"marked{secrets.token_hex(8)}"
BAD_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "pattern": f"({PROMPT}"}}}
SETTINGS = """
[logs]
level = "debug"
[deadlines]
body_seconds = 2
silence_seconds = 600
[batches]
enabled = true
min_free_bytes = 0
[isolation]
canary_seconds = 86400
[telemetry]
metrics_port = 0
traces_url = "http://127.0.0.1:{}/v1/traces"
"""


def route_table(home):
    app = create_app(Worker(home, Settings(), bytes(32), Path("nowhere")))
    for route in app.routes:
        path = re.sub(r"{[^}]*}", PROMPT, route.path)
        yield from ((method, path) for method in sorted(route.methods or {"POST"}))


def body_for(path, model, text):
    """A route that is not known here gets the text in every field that commonly holds one."""
    messages = [{"role": "user", "content": text}]
    chat = {"model": model, "messages": messages, "max_tokens": 24}
    if "chat" in path or path.startswith("/v1/messages"):
        return chat
    if "completions" in path:
        return {"model": model, "prompt": text, "max_tokens": 24, "stop": [text]}
    if "responses" in path:
        return {"model": model, "input": text, "max_output_tokens": 24}
    if "embeddings" in path:
        return {"model": "sim-embed", "input": text}
    return {**chat, "prompt": text, "input": text, "content": text}


class Driver:
    def __init__(self, box):
        self.box, self.tenant = box, box.tenant(key={"scopes": ["inference", "manage"]})
        self.routes = [*route_table(box.home)]
        self.statuses = Counter()
        self.errors = []

    def send(self, method, path, content, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        trace = {"traceparent": f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-01"}
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        answer = self.box.http.request(
            method, path, content=content, headers=self.tenant.headers | trace | headers
        )
        self.statuses[answer.status_code] += 1
        if answer.is_error and PROMPT not in path:
            self.errors.append(answer.text)
        return answer

    def every_route(self, text=PROMPT, more=None, **headers):
        for method, path in self.routes:
            self.send(method, path, body_for(path, self.box.model, text) | (more or {}), **headers)

    def malformed(self):
        for method, path in self.routes:
            whole = body_for(path, self.box.model, PROMPT)
            self.send(method, path, json.dumps(whole).encode()[:-1])
            self.send(method, path, PROMPT.encode(), content_encoding="gzip")
            wrong = {name: {"role": [PROMPT]} for name in whole if name != "model"}
            self.send(method, path, whole | wrong)
        self.every_route(f"{PROMPT} " * 20_000)
        self.every_route(authorization=f"Bearer {self.tenant.key}x")

    def bad_schemas(self):
        schema = {"name": "s", "schema": BAD_SCHEMA}
        chat = {"response_format": {"type": "json_schema", "json_schema": schema}}
        for stream in (True, False):
            self.every_route(more={**chat, "stream": stream})

    @contextmanager
    def on_raw_sockets(self, more=None, stated_length=None):
        """Gives a socket for each route that has sent its request, and closes them afterwards."""
        clients = []
        for method, path in self.routes:
            body = json.dumps(body_for(path, self.box.model, PROMPT) | (more or {}))
            head = f"{method} {path} HTTP/1.1\r\nhost: box\r\nconnection: close\r\n"
            head += f"x-api-key: {self.tenant.key}\r\ncontent-length: {stated_length or len(body)}"
            clients.append(socket.create_connection(("127.0.0.1", self.box.port), timeout=120))
            clients[-1].sendall(f"{head}\r\n\r\n{body}".encode())
        try:
            yield clients
        finally:
            for client in clients:
                client.close()

    def read_statuses(self, clients):
        self.statuses.update(int(client.recv(12)[9:]) for client in clients)

    def completion(self):
        """Greedy and of prose: sampled from the mark, a real model may answer in hex digits."""
        asked = "Describe a quiet harbour in one long sentence."
        body = body_for("chat", self.box.model, asked) | {"temperature": 0}
        answer = self.send("POST", "/v1/chat/completions", body).json()
        words = re.findall(r"[A-Za-z ]+", answer["choices"][0]["message"]["content"])
        return max(words, key=len)

    def outcomes(self):
        self.box.assert_books_balance()
        return {record["outcome"] for record in self.tenant.records()}

    def search(self, completion, spans=()):
        box, secret = self.box, self.box.home.master_secret.read_bytes()
        salts = [
            cache_salt(secret, group["id"], group["generation"])
            for group in box.query("SELECT * FROM trust_groups")
        ]
        markers = {"prompt": PROMPT, "completion": completion, "key": self.tenant.key}
        search = Search({**markers, "master secret": secret}, salts, any_api_key=False)
        search.folder(box.home.root, skip=[box.home.master_secret])
        search.file(box.output)
        search.file(box.errors)
        assert search.processes(box.home.root) >= 5
        search.text("spans", b"".join(spans))
        search.text("error bodies", "".join(self.errors))
        metrics = httpx.get(address.metrics_url(box.home), trust_env=False, timeout=60)
        search.text("metrics", metrics.raise_for_status().text)
        for engine in box.engines():
            transport = httpx.HTTPTransport(uds=engine["address"], verify=False)
            with httpx.Client(transport=transport, timeout=60) as http:
                search.text("an engine's metrics", http.get("http://engine/metrics").text)
        assert not search.unreadable
        return search.traces


@pytest.fixture(scope="module")
def spans():
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def buggy_box(tmp_path_factory, spans):
    folder, settings = tmp_path_factory.mktemp("marked"), SETTINGS.format(spans.server_port)
    box = Box(folder, "--simulate", 2, settings=settings)
    box.environment["PYTHONPATH"] = str(Path(__file__).with_name("sabotage"))
    with box:
        box.inject(tokens_per_second=2000)
        yield box


def logged_ids(box):
    return (box.home.logs / "gateway.log").read_text()


def test_no_path_of_any_route_leaves_content_anywhere(buggy_box, spans):
    box, driver = buggy_box, Driver(buggy_box)
    completion = driver.completion()
    assert len(completion) > 30
    driver.every_route()
    driver.every_route(more={"stream": True})
    driver.malformed()
    driver.bad_schemas()
    for stated_length in (2**30, 50_000):
        with driver.on_raw_sockets(stated_length=stated_length) as clients:
            driver.read_statuses(clients)
    driver.every_route(x_explode=PROMPT)
    driver.every_route(x_explode=PROMPT, x_explode_last=PROMPT)
    driver.every_route(f"{PROMPT} explode-parser")
    driver.every_route(f"{PROMPT} explode-relay")
    client = driver.tenant.openai()
    lines = batching.line(PROMPT, PROMPT) + f"\n{{{PROMPT}".encode()
    batch = batching.submit(client, lines, name=PROMPT, metadata={PROMPT: PROMPT})
    assert batching.ended(box, client, batch).request_counts.completed == 1
    box.inject(pause_after_tokens=2)
    with driver.on_raw_sockets({"stream": True}) as clients:
        driver.read_statuses(clients)
    driver.every_route(x_request_timeout="0.2")
    box.inject(pause_after_tokens=None, error_after_tokens=2)
    driver.every_route()
    box.inject(error_after_tokens=None)
    last = driver.send("POST", "/v1/chat/completions", driver.tenant.body(PROMPT))

    assert driver.outcomes() >= {"completed", "client_left", "engine_failed", "cut"}
    assert driver.statuses.keys() >= {200, 400, 401, 404, 408, 413, 500, 502, 504}
    last_id = last.headers["x-request-id"]
    wait_for(lambda: last_id in logged_ids(box), "the log line")
    wait_for(lambda: last_id.encode() in b"".join(spans.bodies), "the spans")
    exported = f"SELECT 1 FROM usage WHERE request_id = '{last_id}'"
    wait_for(lambda: box.cli("sql", exported), "the export")
    assert driver.search(completion, spans.bodies) == []


def test_a_prompt_that_is_logged_is_found(buggy_box):
    driver = Driver(buggy_box)
    driver.tenant.chat(f"{PROMPT} log-the-prompt").raise_for_status()
    found = driver.search(driver.completion())
    assert found == [Trace("prompt", str(buggy_box.home.logs / "gateway.log"))]


@pytest.mark.vllm
def test_real_vllm_leaves_no_content_either(real_box):
    driver = Driver(real_box)
    completion = driver.completion()
    driver.every_route(more={"stream": True})
    driver.malformed()
    driver.bad_schemas()
    with driver.on_raw_sockets({"stream": True}) as clients:
        driver.read_statuses(clients)
    driver.every_route(x_request_timeout="0.01")
    assert driver.outcomes() >= {"completed", "client_left", "refused"}
    assert len(completion) > 12
    assert driver.search(completion) == []
