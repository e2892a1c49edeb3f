"""Requests made from an OpenAPI document: drawn by Schemathesis, or sound but for one odd value."""

import contextlib
from typing import NamedTuple
from urllib.parse import unquote

import hypothesis
from hypothesis.errors import Unsatisfiable
from schemathesis import GenerationMode
from schemathesis.core import NOT_SET

# The first of each kind are those that most often slip through, so a short run takes only them.
_ODD = {
    "integer": [2**63, 2**63 - 1, -1, 0, -(2**63) - 1, 2**53, 10**12, 10**400],
    "number": [1e308, 5e-324, -1e308, 0, 1e12, -1, 10**400],
    "string": ["\0", "9" * 5000, "", " ", "\ud800", "²", "a\r\nb", "NaN", "1e999999999", "%", "@"],
    "date-time": [
        "9999-12-31T23:59:59-23:59",
        "0001-01-01T00:00:00+23:59",
        "9999-12-31T23:59:59.999999Z",
        "0001-01-01T00:00:00Z",
        "2031-01-31T00:00:00",
    ],
    "date": ["9999-12-31", "0001-01-01", "2031-02-30"],
    "month": ["9999-12", "0000-01", "0001-01", "2031-13"],
    "boolean": [True, False],
    "null": [None],
    "any": [10**400, 1e308, "\0", {"": []}, [[]], 2**63],
}
_DEEPEST = 8


class Call(NamedTuple):
    route: str
    path: dict
    query: dict
    body: object = NOT_SET


def drawn(operation, count, seed):
    """Up to `count` calls that follow the document, and as many that break it."""
    route, calls = operation.label, []

    def keep(case):
        path = {name: unquote(str(value)) for name, value in (case.path_parameters or {}).items()}
        calls.append(Call(route, path, dict(case.query or {}), case.body))

    settings = hypothesis.settings(
        # The first example is always the simplest one.
        max_examples=count + 1,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=[*hypothesis.HealthCheck],
    )
    for mode in GenerationMode:
        draw = hypothesis.given(operation.as_strategy(generation_mode=mode))(keep)
        # An operation that takes nothing cannot be called wrongly.
        with contextlib.suppress(Unsatisfiable):
            hypothesis.seed(f"{seed} {route}")(settings(draw))()
    return calls


class Oddities:
    """Random input mostly stops at the first check. These pass all checks but one."""

    def __init__(self, document, route, known, most=None):
        """`known` gives a sound value by a field's name, and `most` bounds the values a field."""
        method, path = route.split()
        self._described = document["paths"][path][method.lower()]
        self._shapes = document["components"]["schemas"]
        self._route, self._known, self._most = route, known, most

    def sound(self):
        parts = {place: self._plain(shape, None) for place, shape in self._parts().items()}
        return Call(self._route, **parts)

    def fields(self):
        """The parameters and the body's top-level fields, as (where, name)."""
        return [
            (place, name)
            for place, shape in self._parts().items()
            for name in self._options(shape)[0].get("properties", ())
        ]

    def __iter__(self):
        yield self.sound()
        for place, shape in self._parts().items():
            for odd in self._odd(shape, None, 0):
                yield self.sound()._replace(**{place: odd})

    def _parts(self):
        parts = {}
        for place in ("path", "query"):
            listed = [each for each in self._described["parameters"] if each["in"] == place]
            parts[place] = {
                "type": "object",
                "properties": {each["name"]: each["schema"] for each in listed},
                "required": [each["name"] for each in listed if each["required"]],
            }
        if body := self._described.get("requestBody"):
            parts["body"] = next(iter(body["content"].values()))["schema"]
        return parts

    def _options(self, shape):
        if "$ref" in shape:
            return self._options(self._shapes[shape["$ref"].rpartition("/")[2]])
        if "anyOf" in shape:
            options = [option for each in shape["anyOf"] for option in self._options(each)]
            return sorted(options, key=lambda option: option.get("type") == "null")
        return [shape]

    def _plain(self, shape, name):
        if name in self._known:
            return self._known[name]() if callable(self._known[name]) else self._known[name]
        shape = self._options(shape)[0]
        if "enum" in shape:
            return shape["enum"][0]
        if shape.get("type") == "object":
            wanted = [*shape.get("required", ()), *(self._known.also if name is None else ())]
            fields = shape.get("properties", {})
            return {each: self._plain(fields[each], each) for each in wanted if each in fields}
        if shape.get("format") == "date-time":
            return None
        plain = {"integer": 1, "number": 1, "boolean": False, "array": [], "null": None}
        return plain.get(shape.get("type"), "text")

    def _odd(self, whole, name, depth):
        for shape in self._options(whole) if depth < _DEEPEST else ():
            kind = shape.get("type", "any")
            if "enum" in shape:
                yield from shape["enum"][: self._most]
            elif kind == "object":
                yield from self._odd_objects(shape, name, depth)
            elif kind == "array":
                yield []
                yield from ([odd] for odd in self._odd(shape.get("items", {}), None, depth + 1))
            elif kind != "null" or self._most is None:
                kind = "month" if "month" in (name or "") and kind == "string" else kind
                bounds = [shape[end] for end in ("maximum", "minimum") if end in shape]
                yield from [*bounds, *_ODD.get(shape.get("format"), _ODD[kind])][: self._most]

    def _odd_objects(self, shape, name, depth):
        for field, inner in shape.get("properties", {}).items():
            for odd in self._odd(inner, field, depth + 1):
                plain = self._plain(shape, name)
                yield (plain if isinstance(plain, dict) else {}) | {field: odd}
        if "properties" not in shape:
            inner = shape.get("additionalProperties") or {}
            for key in self._known.keys_of.get(name, ["1"]):
                yield from ({key: odd} for odd in self._odd(inner, None, depth + 1))
