"""Sorts a body's top-level fields: typed, ignored, reserved or unknown. Every route does so."""

import re
from collections.abc import Container, Mapping
from typing import Any

import msgspec

from appliance.errors import did_you_mean
from appliance.protocol import field_policy, json_text
from appliance.protocol.errors import ApiError, api_error, quoted
from appliance.protocol.nesting import OWN_DATA, check_inside, reserved_field

_TOP_LEVEL = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])
_ANYTHING = msgspec.json.Decoder(float_hook=len)
_MOST_VALUES = 50_000
_NULL = msgspec.Raw(b"null")
_BOUNDED = frozenset({*field_policy.MAX_BYTES, *field_policy.MAX_ITEMS})
_OPENS_CONTAINER = frozenset(b"[{")


class FieldRules(msgspec.Struct, frozen=True):
    """What the operator has added to the field policy."""

    also_ignored: Container[str] = ()
    # An unknown field is dropped and named, not refused.
    lenient: bool = False


class Fields(msgspec.Struct):
    """Without those that were null."""

    typed: dict[str, Any]
    ignored: dict[str, msgspec.Raw]
    # Unknown ones, of a lenient tenant.
    dropped: list[str]

    def ignored_text(self, name: str) -> str | None:
        """A value that is no valid string is given as it was written."""
        if (raw := self.ignored.get(name)) is None:
            return None
        try:
            return msgspec.json.decode(raw, type=str)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return str(raw, "latin-1")


class FieldReader:
    """One route's policy. `types` are msgspec's."""

    def __init__(
        self,
        types: Mapping[str, Any],
        required: tuple[str, ...],
        ignored: frozenset[str] = field_policy.IGNORED,
        own_data: Container[str] = OWN_DATA,
    ) -> None:
        self._decoders = {name: msgspec.json.Decoder(kind | None) for name, kind in types.items()}
        self.required = required
        self.types = types
        self.ignored = ignored
        self._own_data = own_data

    def read(self, body: bytes, rules: FieldRules) -> Fields:
        try:
            fields = self._sort(_top_level(body), rules)
        except json_text.NOT_JSON as error:
            raise json_text.not_json(body, error) from None
        for name in self.required:
            if name not in fields.typed:
                raise api_error("invalid_value", f"The field '{name}' is required.", name)
        return fields

    def _sort(self, raw_fields: dict[str, msgspec.Raw], rules: FieldRules) -> Fields:
        fields = Fields({}, {}, [])
        for name, raw in raw_fields.items():
            decoder = self._decoders.get(name)
            if decoder is None and field_policy.is_reserved(name):
                raise reserved_field(name)
            if raw == _NULL:
                continue
            try:
                if name in _BOUNDED:
                    _check_size(name, raw)
                if memoryview(raw)[0] in _OPENS_CONTAINER and _is_worth_a_look(name, raw):
                    check_inside(name, _ANYTHING.decode(raw), self._own_data)
                if decoder is not None:
                    fields.typed[name] = json_text.decode(decoder, raw)
            except msgspec.DecodeError as error:
                raise invalid_value(name[:80], error) from None
            if decoder is not None:
                continue
            if name in self.ignored or name in rules.also_ignored:
                fields.ignored[name] = raw
            elif rules.lenient:
                fields.dropped.append(name)
            else:
                hint = did_you_mean(name[:80], [*self._decoders, *self.ignored]) or " Remove it."
                raise api_error("unknown_field", f"Unknown field {quoted(name)}.{hint}", name[:80])
        return fields


def invalid_value(name: str, error: msgspec.DecodeError) -> ApiError:
    problem, found, path = str(error).rpartition(" - at `$")
    if not found:
        problem, path = str(error), ""
    # These two forms quote the value, which may be anything that the client wrote.
    if problem.startswith(("Invalid enum value", "Invalid value")):
        problem = "Not one of the allowed values"
    param = name + re.match(r"[\w.\[\]]*", path)[0]  # type: ignore[index]
    return api_error("invalid_value", f"Invalid '{param}': {problem}.", param)


def _top_level(body: bytes) -> dict[str, msgspec.Raw]:
    raw_fields = _TOP_LEVEL.decode(body)
    if len(raw_fields) > field_policy.MAX_FIELDS:
        raise api_error("invalid_json", f"The body has over {field_policy.MAX_FIELDS} fields.")
    return raw_fields


def _is_worth_a_look(name: str, raw: msgspec.Raw) -> bool:
    """Millions of tiny values would stop a worker for seconds. A reserved name among them is
    dropped all the same, and what is passed on unread has a size limit of its own."""
    if len(raw) <= _MOST_VALUES or name in field_policy.MAX_BYTES:
        return True
    return sum(map(bytes(raw).count, (b",", b"[", b"{"))) <= _MOST_VALUES


def _check_size(name: str, raw: msgspec.Raw) -> None:
    if len(raw) > (most := field_policy.MAX_BYTES.get(name, len(raw))):
        raise api_error("invalid_value", f"'{name}' is over {most} bytes. Send less.", name)
    most = field_policy.MAX_ITEMS.get(name, len(raw))
    if len(raw) > 2 * most and len(_ITEMS.decode(raw)) > most:
        raise api_error("invalid_value", f"'{name}' has over {most} items. Send fewer.", name)
