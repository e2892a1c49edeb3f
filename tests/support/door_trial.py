"""Sends generated calls through one door of a furnished box, and keeps what went wrong."""

import json
import random
import re
from collections import Counter
from contextlib import closing
from urllib.parse import quote, urlencode

import httpx
import jsonschema
import schemathesis
from schemathesis.core import NOT_SET

from tests.support.door_inputs import Oddities, drawn

# Last, since they take away what the other routes act on.
_ENDINGS = re.compile(r"^DELETE|/(close|revoke|retire|promote|leaked-keys|admission|replace)$")
# Honest answers to input that was taken: a drained pool, or a box in maintenance.
_UNAVAILABLE = 503


class Trial:
    def __init__(self, furniture, door):
        """`door` is "gateway" or "admin"."""
        self._furniture, self._is_admin = furniture, door == "admin"
        self._http = getattr(furniture, f"{door}_client")()
        self._known = getattr(furniture, f"known_to_{door}")
        self._document = self._http.get("/openapi.json").json()
        self._validators = {}
        self.statuses = Counter()
        self.accepted = set()
        self.first_refusals = {}
        # One example for each route and kind of fault.
        self.faults = {}

    def run(self, *, draws, most_odd=None, seed=0, only=""):
        operations = schemathesis.openapi.from_dict(self._document).get_all_operations()
        listed = [each.ok() for each in operations if re.search(only, each.ok().label)]
        self.routes = {operation.label for operation in listed}
        with closing(self._http):
            for operation in sorted(listed, key=lambda o: bool(_ENDINGS.search(o.label))):
                self._try(operation, draws, most_odd, seed)
            if self._is_admin:
                self._read_everything()
        return self

    def _calls(self, operation, known, draws, most_odd, seed):
        chance = random.Random(seed)
        generated = [_with_known(call, known, chance) for call in drawn(operation, draws, seed)]
        return [*Oddities(self._document, operation.label, known, most_odd), *generated]

    def _try(self, operation, draws, most_odd, seed):
        route, needs_preparing = operation.label, self._is_admin
        for call in self._calls(operation, self._known(route), draws, most_odd, seed):
            for method, path, body in self._furniture.preparations(route) * needs_preparing:
                self._http.request(method, path, json=body)
            changed = self.send(call) and not route.startswith("GET")
            needs_preparing = self._is_admin and changed
            if needs_preparing and most_odd is None:
                # A value that was stored may only fail when it is read.
                self._read("/screens/overview", after=call)

    def send(self, call):
        """The only way out for generated input. Tells whether it was accepted."""
        method, path = call.route.split()
        path = path.format_map({name: _segment(value) for name, value in call.path.items()})
        given = {name: value for name, value in call.query.items() if value is not None}
        query = urlencode(self._furniture.pinned(given), doseq=True, errors="surrogatepass")
        content = _content(call.route, self._furniture.pinned(_parsed(call.body)))
        try:
            answer = self._http.request(method, f"{path}?{query}", **content)
        except httpx.TransportError as error:
            self.faults.setdefault((call.route, type(error).__name__), ascii(call)[:600])
            return False
        self.statuses[answer.status_code] += 1
        if answer.is_success:
            self.accepted.add(call.route)
        else:
            self.first_refusals.setdefault(call.route, answer.text[:200])
        if fault := self._fault_in(answer, call.route):
            self.faults.setdefault((call.route, fault, *_fields(call)), ascii(call)[:600])
        return answer.is_success

    def _fault_in(self, answer, route):
        if answer.is_server_error and answer.status_code != _UNAVAILABLE:
            return f"status {answer.status_code}"
        if answer.headers.get("content-type", "").startswith("text/event-stream"):
            return "the stream failed" if re.search(r'(?m)^data: \{"error"', answer.text) else None
        if answer.is_error and not answer.content:
            return f"status {answer.status_code} without a cause"
        validator = self._validator(route, answer.status_code)
        wrong = validator and next(validator.iter_errors(answer.json()), None)
        return wrong and f"the answer is not as described, at {wrong.json_path}"

    def _validator(self, route, status):
        if (route, status) not in self._validators:
            method, path = route.split()
            components = self._document["components"]
            responses = self._document["paths"][path][method.lower()]["responses"]
            [failure] = components["responses"].values()
            content = responses.get(str(status), failure).get("content", {})
            schema = content.get("application/json", {}).get("schema")
            self._validators[route, status] = schema and jsonschema.Draft202012Validator(
                {**schema, "components": components}
            )
        return self._validators[route, status]

    def _read(self, path, after):
        if self._http.get(path).is_server_error:
            self.faults.setdefault((f"GET {path}", "broken by what was stored"), ascii(after)[:600])

    def _read_everything(self):
        for path, item in self._document["paths"].items():
            if "get" in item:
                route = f"GET {path}"
                self.send(Oddities(self._document, route, self._known(route)).sound())


def _with_known(call, known, chance):
    """Most made-up names give way to real ones, so that the call gets past its look-ups."""

    def replaced(fields):
        if not isinstance(fields, dict):
            return fields
        real = {
            name: known[name]() if callable(known[name]) else known[name]
            for name, value in fields.items()
            if name in known and isinstance(value, str) and chance.random() < 0.8
        }
        return fields | real

    return call._replace(
        path=replaced(call.path), query=replaced(call.query), body=replaced(call.body)
    )


def _fields(call):
    return sorted(map(str, call.body))[:6] if isinstance(call.body, dict) else ()


def _segment(value):
    """Never one that would lead to another route."""
    text = str(value).replace("/", "|")
    return quote(text if text.strip(".") else "_", safe="", errors="surrogatepass")


def _parsed(body):
    """Bytes that happen to be JSON must not pass the pins unseen."""
    try:
        return json.loads(body) if isinstance(body, bytes) else body
    except ValueError:
        return body


def _content(route, body):
    if body is NOT_SET:
        return {}
    if route == "POST /v1/files" and isinstance(body, dict):
        parts = {name: getattr(value, "data", value) for name, value in body.items()}
        return {
            "files": [
                (ascii(name)[1:-1], ("a.jsonl" if name == "file" else None, _as_bytes(value)))
                for name, value in parts.items()
            ]
        }
    content = body if isinstance(body, bytes) else json.dumps(body, default=repr)
    return {"content": content, "headers": {"content-type": "application/json"}}


def _as_bytes(value):
    return value if isinstance(value, bytes) else str(value).encode(errors="surrogatepass")
