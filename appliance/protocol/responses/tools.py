"""The tools of a request, as the plain functions that a model is shown, and back."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from appliance.protocol.errors import api_error, quoted
from appliance.protocol.field_policy import MAX_ITEMS
from appliance.protocol.shapes import Name
from appliance.protocol.translation.history import Call
from appliance.protocol.translation.reading import Json, forced_hosted_tool, read_as, type_of

_OWN_KINDS = ("function", "custom")
_MOST_TOOLS = MAX_ITEMS["tools"]
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class _Function(Struct, tag="function", tag_field="type"):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Grammar(Struct):
    definition: str | None = None


class _Custom(Struct):
    name: Name
    description: str = ""
    format: _Grammar | None = None


class _Namespace(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=128)]
    tools: list[Json]
    description: str = ""


class _Named(Struct, omit_defaults=True):
    type: str
    name: Name
    namespace: str | None = None


class _Allowed(Struct):
    tools: Annotated[list[Json], Meta(max_length=_MOST_TOOLS)]
    mode: Literal["auto", "required"] = "auto"


class Offered(NamedTuple):
    """A tool as its client knows it. A custom one takes free text, not JSON."""

    name: str
    namespace: str | None = None
    custom: bool = False


def custom_arguments(text: str) -> str:
    return msgspec.json.encode({"input": text}).decode()


def custom_input(arguments: str) -> str:
    """What a model wrote without the wrapping is passed on as it is."""
    try:
        text = msgspec.json.decode(arguments, type=Json).get("input")
    except (msgspec.DecodeError, RecursionError):
        return arguments
    return text if isinstance(text, str) else arguments


class Toolbox:
    def __init__(self, dropped: list[str]) -> None:
        self._dropped = dropped
        self._count = 0
        self._hosted = False
        # Namespaces whose description has been given, with their first tool.
        self._introduced: set[str] = set()
        self._functions: dict[str, Json] = {}
        self._shown_names: dict[tuple[str | None, str], str] = {}
        # By the name that the model is shown.
        self.offered: dict[str, Offered] = {}
        # For the response to repeat.
        self.listed: list[object] = []
        self.listed_choice: object = "auto"

    def add(self, tools: list[Json], where: str) -> None:
        for place, tool in enumerate(tools):
            if listed := self._add(tool, f"{where}[{place}]", None):
                self.listed.append(listed)

    def name_of(self, call: Call) -> str:
        known = self._shown_names.get((call.namespace, call.name))
        return known or _flat_name(call.namespace, call.name)

    def chat_fields(self, choice: str | Json | None) -> Json:
        shown = self._functions
        chosen: object = choice
        self.listed_choice = choice or "auto"
        if isinstance(choice, dict) and type_of(choice, "tool_choice") == "allowed_tools":
            allowed = read_as(_Allowed, choice, "tool_choice")
            own = [
                read_as(_Named, tool, "tool_choice")
                for tool in allowed.tools
                if tool.get("type") in _OWN_KINDS
            ]
            names = {self._chosen(tool) for tool in own}
            shown = {name: function for name, function in shown.items() if name in names}
            chosen = allowed.mode
            self.listed_choice = {"type": "allowed_tools", "mode": allowed.mode, "tools": own}
        elif isinstance(choice, dict):
            if choice["type"] not in _OWN_KINDS:
                raise forced_hosted_tool()
            named = self.listed_choice = read_as(_Named, choice, "tool_choice")
            chosen = {"type": "function", "function": {"name": self._chosen(named)}}
        if chosen == "required" and self._hosted and not shown:
            raise forced_hosted_tool()
        tools = [{"type": "function", "function": function} for function in shown.values()]
        return {"tools": tools, "tool_choice": chosen}

    def _chosen(self, named: _Named) -> str:
        if shown := self._shown_names.get((named.namespace, named.name)):
            return shown
        alike = [name for name, tool in self.offered.items() if tool.name == named.name]
        if named.namespace is None and len(alike) == 1:
            return alike[0]
        message = f"'tool_choice' names {quoted(named.name)}, which is not one tool of 'tools'."
        raise api_error("invalid_value", message, "tool_choice")

    def _add(self, tool: Json, where: str, space: _Namespace | None) -> object:
        self._count += 1
        if self._count > _MOST_TOOLS:
            message = f"The request has over {_MOST_TOOLS} tools in all. Send fewer."
            raise api_error("invalid_value", message, "tools")
        kind = type_of(tool, where, "function")
        if kind == "function":
            function = read_as(_Function, tool, where)
            self._show(function, space, custom=False)
            return function
        if kind == "custom":
            custom = read_as(_Custom, tool, where)
            described = f"{custom.description}\nPut the whole input, as plain text, in `input`."
            if custom.format and custom.format.definition:
                described += f" It must follow this grammar:\n{custom.format.definition}"
                self._dropped.append("tools.format")
            self._show(_Function(custom.name, described.strip(), _FREE_TEXT), space, custom=True)
            return {"type": kind, "name": custom.name, "description": custom.description}
        if kind == "namespace" and space is None:
            space = read_as(_Namespace, tool, where)
            inner = [self._add(t, f"{where}.tools[{n}]", space) for n, t in enumerate(space.tools)]
            listed = {"type": kind, "name": space.name, "description": space.description}
            return listed | {"tools": [*filter(None, inner)]} if any(inner) else None
        self._hosted = True
        self._dropped.append(f"tools:{kind}")
        return None

    def _show(self, function: _Function, space: _Namespace | None, *, custom: bool) -> None:
        namespace, description = space.name if space else None, function.description
        if (name := self._shown_names.get((namespace, function.name))) is None:
            name = _flat_name(namespace, function.name)
            while name in self.offered:
                name += f"_{len(self.offered)}"
        if space and space.description and space.name not in self._introduced:
            self._introduced.add(space.name)
            description = f"{space.description}\n\n{description or ''}".strip()
        self._shown_names[namespace, function.name] = name
        self.offered[name] = Offered(function.name, namespace, custom)
        self._functions[name] = {
            "name": name,
            "description": description,
            "parameters": function.parameters,
            "strict": function.strict,
        }


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name
