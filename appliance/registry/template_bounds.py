"""Bounds on the time and memory of a chat template, which is its publisher's code.

Jinja's sandbox keeps a template from reaching Python, but not from looping or doubling a string.
"""

import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import wraps
from typing import Any

from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

CPU_SECONDS = 2.0
# Of one value: twice the largest body that the gateway takes by default.
MOST_CHARACTERS = 2**25
_MOST_CHARACTERS_IN_ALL = 2**30
_MOST_PADDING = 4096
_MOST_BITS = 4096
_STEPS_A_LOOK = 256
_LARGE = 2**16
# These take a width or a count, and make that much.
_PADDING = frozenset(
    {"batch", "center", "expandtabs", "indent", "ljust", "rjust", "round", "slice", "tojson"}
    | {"to_bytes", "wordwrap", "zfill"}
)
_WIDE_FORMAT = re.compile(r"%[^a-zA-Z%]*(\d{5}|\*)|\{[^{}]*:[^{}]*(\d{5}|\{)")


class OutOfBounds(Exception):
    """Its text completes a sentence about the template."""


class _Budget(threading.local):
    steps = 0
    characters = 0
    deadline: float | None = None


_budget = _Budget()


def begin() -> None:
    """Before each render. The clock is first read a few steps in, which short renders skip."""
    _budget.steps, _budget.characters, _budget.deadline = 0, 0, None


def _step() -> None:
    _budget.steps = steps = _budget.steps + 1
    if not steps % _STEPS_A_LOOK:
        _look_at_clock()


def _look_at_clock() -> None:
    # The thread's own time, so that a busy machine refuses nothing.
    now = time.thread_time()
    if _budget.deadline is None:
        _budget.deadline = now + CPU_SECONDS
    elif now > _budget.deadline:
        raise OutOfBounds(f"it ran for more than {CPU_SECONDS:g} s")


def _allow(size: int) -> None:
    if size > _LARGE:
        _budget.characters += size
        if size > MOST_CHARACTERS or _budget.characters > _MOST_CHARACTERS_IN_ALL:
            raise OutOfBounds("it makes too much text")
        _look_at_clock()


def _weight(value: object) -> int:
    """About its length as text. A value that is in it twice counts twice."""
    if isinstance(value, str | bytes):
        return len(value) + 1
    _step()
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if not isinstance(value, list | tuple):
        return 1
    total = 1
    for item in value:
        if (total := total + _weight(item)) > MOST_CHARACTERS:
            break
    return total


def _stepping(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _step()
        yield item


def _weighed(value: Any) -> Any:
    _allow(_weight(value))
    return value


def _joined(parts: Iterable[str]) -> str:
    kept, size = [], 0
    for part in parts:
        kept.append(part)
        if (size := size + len(part)) > MOST_CHARACTERS:
            break
    _allow(size)
    return "".join(kept)


def _concatenated(*parts: object) -> str:
    return _joined(map(str, parts))


def _check_use(name: str, subject: Any, arguments: list[Any]) -> None:
    """Of a filter or a string's method that could make far more than it is given."""
    if name in _PADDING:
        widths = [
            len(a) if isinstance(a, str) else a for a in arguments if isinstance(a, int | str)
        ]
        if (width := max(map(abs, widths), default=0)) > _MOST_PADDING:
            raise OutOfBounds("it pads text too widely")
        if isinstance(subject, str):
            _allow(width * (subject.count("\n") + subject.count("\t")))
    elif name == "replace" and len(arguments) > 1:
        text, old, new = map(str, (subject, *arguments[:2]))
        _allow(len(text) + text.count(old) * (len(new) - len(old)))
    elif name in ("format", "%") and isinstance(subject, str):
        if _WIDE_FORMAT.search(subject):
            raise OutOfBounds("it pads text too widely")
        _allow((subject.count("{") + subject.count("%")) * max(map(_weight, arguments), default=0))


def _bounded_join(separator: str, items: Iterable[Any]) -> list[Any]:
    listed = list(_stepping(items))
    _allow(_weight(listed) + len(separator) * len(listed))
    return listed


def _bounded_filter(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    # Jinja marks a filter that it passes a context before the value.
    at = int(hasattr(original, "jinja_pass_arg"))

    @wraps(original)
    def bounded(*given: Any, **named: Any) -> Any:
        subject, arguments = given[at], [*given[at + 1 :], *named.values()]
        _step()
        _check_use(name, subject, arguments)
        if name == "join":
            subject = _bounded_join(str(arguments[0]) if arguments else "", subject)
        result = original(*given[:at], subject, *given[at + 1 :], **named)
        if isinstance(result, str | list):
            _allow(len(result))
        return result

    return bounded


class _Instrumented(NodeTransformer):
    """Has loops, `~` and literal containers pass through the checks above."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node, *args, **kwargs)
        if isinstance(node, nodes.For):
            node.iter = _through("_stepping", node.iter)
        elif isinstance(node, nodes.Concat):
            return _through("_concatenated", *node.nodes)
        elif isinstance(node, nodes.List | nodes.Dict | nodes.Tuple):
            is_target = isinstance(node, nodes.Tuple) and node.ctx != "load"
            is_fixed = next(node.find_all(nodes.Name), None) is None
            return node if is_target or is_fixed else _through("_weighed", node)
        return node


def _through(name: str, value: nodes.Node, *more: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(value, name, list(more), [], None, None, lineno=value.lineno)


class BoundedSandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_joined)

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)
        del self.globals["lipsum"]
        self.filters = {n: _bounded_filter(n, f) for n, f in {**self.filters, **filters}.items()}
        self.filters |= {each.__name__: each for each in (_stepping, _concatenated, _weighed)}

    def bounded(self, tree: nodes.Template) -> nodes.Template:
        """Changes the tree."""
        _Instrumented().visit(tree)
        tree.set_environment(self)
        return tree

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":
            if isinstance(total := left + right, (str, list, tuple)) and len(total) > _LARGE:
                _allow(len(total))
            return total
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            if {"*": bits + right.bit_length(), "**": bits * right}.get(operator, 0) > _MOST_BITS:
                raise OutOfBounds("it makes too large a number")
        elif operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, Sized) and isinstance(times, int):
                    _allow(_weight(repeated) * times)
        elif operator == "%":
            _check_use("%", left, [right])
        return super().call_binop(context, operator, left, right)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (formatter := super().wrap_str_format(value)) is None:
            return None

        def bounded(*given: Any, **named: Any) -> str:
            _check_use("format", value.__self__, [*given, *named.values()])
            return formatter(*given, **named)

        return bounded

    def call(self, context: Context, callee: Any, /, *given: Any, **named: Any) -> Any:
        _step()
        if isinstance(subject := getattr(callee, "__self__", None), str | bytes | int):
            _check_use(callee.__name__, subject, [*given, *named.values()])
            if callee.__name__ == "join" and given:
                given = (_bounded_join(str(subject), given[0]),)
        result = super().call(context, callee, *given, **named)
        if isinstance(result, str | list):
            _allow(len(result))
        return result
