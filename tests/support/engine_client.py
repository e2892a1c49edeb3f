"""Talks to one engine, real or simulated, on its socket; and starts a simulated one."""

import json
import re
import secrets
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import msgspec

from appliance.simulator.command import simulator_command
from appliance.simulator.models import prepare_model
from tests.support.lines import lines_of
from tests.support.waiting import wait_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
METERED = {"include_usage": True, "continuous_usage_stats": True}


def said(text):
    return [{"role": "user", "content": text}]


def new_salt():
    return secrets.token_hex(32)


def text_of(frames):
    choices = [choice for frame in frames for choice in frame["choices"]]
    return "".join(c["text"] if "text" in c else c["delta"].get("content") or "" for c in choices)


class Stream:
    """Yields each frame: a dict, or "[DONE]". Leaving the `with` block closes the connection."""

    def __init__(self, response):
        self.response = response
        self._lines = lines_of(response)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def __iter__(self):
        return self

    def __next__(self):
        data = next(filter(None, self._lines)).removeprefix("data: ")
        return data if data == "[DONE]" else json.loads(data)

    def close(self):
        self.response.close()


class EngineClient:
    def __init__(self, socket, model, process=None):
        self.socket, self.model, self.process = socket, model, process
        transport = httpx.HTTPTransport(uds=str(socket), verify=False)
        self.http = httpx.Client(transport=transport, base_url="http://engine", timeout=120)

    def body(self, route, **fields):
        prompt = {"messages": said("Say hello.")} if route == CHAT else {"prompt": "Once upon a"}
        return {"model": self.model, "max_tokens": 3, **prompt} | fields

    def post(self, route=CHAT, **fields):
        return self.http.post(route, json=self.body(route, **fields))

    def whole(self, route=CHAT, **fields):
        response = self.post(route, **fields)
        assert response.status_code == 200, response.text
        return response.json()

    def open(self, route=CHAT, headers=None, **fields):
        """Returns once the status line has come."""
        body = self.body(route, **{"stream": True, "stream_options": METERED} | fields)
        request = self.http.build_request("POST", route, json=body, headers=headers)
        return Stream(self.http.send(request, stream=True))

    def frames(self, route=CHAT, **fields):
        """A whole stream, less its [DONE]."""
        with self.open(route, **fields) as stream:
            assert stream.response.status_code == 200, stream.response.read()
            *frames, last = stream
        assert last == "[DONE]"
        return frames

    def metric(self, name):
        """Summed over its labels."""
        values = re.findall(rf"^vllm:{name}{{.*}} (\S+)$", self.http.get("/metrics").text, re.M)
        assert values, f"no metric {name}"
        return sum(map(float, values))

    def load(self):
        return self.metric("num_requests_running"), self.metric("num_requests_waiting")

    def wait_for_load(self, running, waiting=0):
        wait_for(lambda: self.load() == (running, waiting), f"{running} running, {waiting} waiting")

    def is_up(self):
        try:
            return self.http.get("/health").status_code == 200
        except httpx.TransportError:
            return False


@contextmanager
def starting_engine(folder, model="sim-chat", **profile):
    """A simulated engine that may not listen yet. Its output is in `.process.stdout`."""
    manifest = prepare_model(model, folder)
    with tempfile.TemporaryDirectory(prefix="sim") as sockets:
        socket = Path(sockets) / "engine.sock"
        changed = msgspec.structs.replace(manifest.profile, **profile)
        pooling = manifest.task == "embedding"
        command = simulator_command(manifest.name, changed, folder, socket, pooling=pooling)
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, **output) as process:
            client = EngineClient(socket, manifest.name, process)
            try:
                yield client
            finally:
                client.http.close()
                process.kill()


@contextmanager
def simulated_engine(folder, **profile):
    with starting_engine(folder, **profile) as client:
        wait_for(lambda: client.is_up() or client.process.poll() is not None, "the engine")
        assert client.is_up(), client.process.stdout.read()
        yield client
