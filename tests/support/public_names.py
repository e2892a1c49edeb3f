"""Lists what scripts are written against: commands, routes, settings, codes and Python names.

A listing has one line for each, `name: word word …`. A word is an argument, a flag or a field. One
that ends in `*` must be given, and `@2` is the position at which it can be.
"""

import importlib
import inspect
import pkgutil
import re
from functools import cached_property
from pathlib import Path

import click
import msgspec

import appliance.client
from appliance import errors
from appliance.cli.main import tokenbooth
from appliance.controller import app as admin
from appliance.gateway.app import create_app
from appliance.gateway.storefront.openapi.operations import OPERATIONS
from appliance.gateway.worker import Worker
from appliance.host.home import Home
from appliance.host.settings import Settings
from appliance.library import box, charts, hardware, replay, selling
from appliance.protocol.errors import KINDS
from appliance.protocol.fields import FieldReader

_MOST_DEPTH = 3
_NOWHERE = Path("nowhere")


def offered():
    parts = (_commands(), _gateway_routes(), _admin_routes(), _settings(), _codes(), _python())
    return {name: list(words) for part in parts for name, words in part}


def to_text(listing):
    return "".join(" ".join([f"{name}:", *words]) + "\n" for name, words in sorted(listing.items()))


def from_text(text):
    lines = (line.partition(":") for line in text.splitlines())
    return {name: words.split() for name, _, words in lines}


def broken_promises(promised, now):
    """What would break a script that was written against `promised`."""
    broken = []
    for name, words in promised.items():
        if name not in now:
            broken.append(f"{name} is gone")
            continue
        before, after = ({word.rstrip("*") for word in each} for each in (words, now[name]))
        # A keyword may gain a position.
        after |= {word.partition("@")[0] for word in after}
        broken += [f"{name} has lost {word}" for word in sorted(before - after)]
        broken += [f"{name} now needs {w}" for w in sorted(_needed(now[name]) - _needed(words))]
    return broken


def _needed(words):
    return {re.sub(r"(?<=\w)@\d+", "", word[:-1]) for word in words if word.endswith("*")}


def _commands(command=tokenbooth, path="tokenbooth"):
    # An argument's name shows only in help.
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    words = [f"@{n}" + "*" * each.required for n, each in enumerate(arguments, 1)]
    for each in command.params:
        if isinstance(each, click.Option):
            words += [flag + "*" * each.required for flag in each.opts + each.secondary_opts]
        if isinstance(each.type, click.Choice):
            name = f"@{arguments.index(each) + 1}" if each in arguments else each.opts[-1]
            words += [f"{name}={choice}" for choice in each.type.choices]
    yield path, words
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from _commands(command.get_command(context, name), f"{path} {name}")


def _gateway_routes():
    described = {route: each for group in OPERATIONS.values() for route, each in group.items()}
    for route in create_app(Worker(Home(_NOWHERE), Settings(), bytes(32), _NOWHERE)).routes:
        # A raw route states no method, and takes POST.
        for method in (route.methods or {"POST"}) - {"OPTIONS"}:
            name, words = f"{method} {_without_types(route.path)}", []
            if operation := described.get(name):
                words += [f"?{q}" + "*" * (q in operation.required_query) for q in operation.query]
                words += _body_fields(operation.body)
                if not isinstance(operation.answer, str):
                    words += _fields(operation.answer, "->")
            yield f"gateway {_without_names(name)}", words


def _admin_routes():
    for route in admin.create_app(admin.Backend(Home(_NOWHERE), Settings())).routes:
        for handler in route.route_handlers:
            signature, words = handler.parsed_fn_signature, []
            for name, parameter in signature.parameters.items():
                if name == "data":
                    words += _body_fields(parameter.annotation)
                elif name not in ("call", "request", "state", *route.path_parameters):
                    words.append(f"?{name}" + "*" * (not parameter.has_default))
            words += _fields(signature.return_type.annotation, "->")
            for method in handler.http_methods - {"OPTIONS"}:
                yield f"admin {method} {_without_names(_without_types(route.path))}", words


def _without_types(path):
    return re.sub(r":\w+}", "}", path)


def _without_names(path):
    return re.sub(r"{\w+}", "{}", path)


def _body_fields(body):
    if isinstance(body, FieldReader):
        names = [*body.types, *sorted(body.ignored)]
        return [name + "*" * (name in body.required) for name in names]
    found = _structs(msgspec.inspect.type_info(body))
    return [f.encode_name + "*" * f.required for struct in found for f in struct.fields]


def _fields(shape, prefix):
    return dict.fromkeys(_paths(msgspec.inspect.type_info(shape), prefix, _MOST_DEPTH))


def _paths(info, prefix, depth):
    for field in (field for struct in _structs(info) for field in struct.fields):
        yield prefix + field.encode_name
        if depth > 1:
            yield from _paths(field.type, f"{prefix}{field.encode_name}.", depth - 1)


def _structs(info):
    """Through lists, unions and the values of dicts."""
    if hasattr(info, "fields"):
        return [info]
    inner = [getattr(info, name, None) for name in ("type", "item_type", "value_type")]
    return [s for each in (*inner, *getattr(info, "types", ())) if each for s in _structs(each)]


def _settings():
    for section in msgspec.structs.fields(Settings):
        yield f"settings [{section.name}]", _fields(section.type, "")


def _codes():
    for code, kind in KINDS.items():
        yield f"error {code}", [str(kind.status)]


def _python():
    yield from _described("appliance.connect", appliance.connect)
    yield from _described("appliance.demo", box.start_demo)
    yield from _described("appliance.Box", appliance.Box)
    yield "python appliance.Box attributes", sorted(vars(appliance.Box(None, None)))
    yield from _described("box.replay", replay.replay)
    for part in (selling.Tenants, selling.Models, hardware.Pools, hardware.Gpus, charts.Charts):
        yield from _described(f"box.{part.__name__.lower()}", part)
    clients = pkgutil.iter_modules(appliance.client.__path__, "appliance.client.")
    for module in (errors, *(importlib.import_module(each.name) for each in clients)):
        for name, value in vars(module).items():
            if not name.startswith("_") and getattr(value, "__module__", "") == module.__name__:
                yield from _described(f"{module.__name__}.{name}", value)


def _described(name, value):
    if inspect.isfunction(value):
        yield f"python {name}", _arguments(value)
    elif inspect.isclass(value):
        own = [each for each in value.__mro__ if each.__module__.startswith("appliance")]
        members = {key: member for each in own[::-1] for key, member in vars(each).items()}
        yield f"python {name}", _arguments(members["__init__"]) if "__init__" in members else []
        for key, member in members.items():
            if not key.startswith("_"):
                yield from _described(f"{name}.{key}", member)
    elif isinstance(value, property | cached_property):
        yield f"python {name}", []


def _arguments(function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, each in enumerate(parameters, 1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield "..."
        else:
            place = "" if each.kind == each.KEYWORD_ONLY else f"@{position}"
            yield each.name + place + "*" * (each.default is each.empty)
