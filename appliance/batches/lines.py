"""Reads a batch's input, in pieces, as people's tools write it."""

import codecs
from collections.abc import Iterable, Iterator
from itertools import chain
from math import inf

import msgspec
from msgspec import Raw, Struct

from appliance.protocol import json_text
from appliance.protocol.errors import Fault, quoted

_LONGEST_CUSTOM_ID = 512
_FIELDS = ("custom_id", "method", "url", "body")
_SHAPE = "Each line must be one JSON object with 'custom_id', 'method', 'url' and 'body'."

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode

# A line's number in its file, from 1, and its text. That is None where it is too long.
Text = tuple[int, bytes | None]


class Line(Struct, frozen=True, gc=False):
    number: int
    custom_id: str | None = None
    body: bytes = b""
    fault: Fault | None = None


class _Named(Struct):
    model: str = ""


class TooManyLines(Exception):
    pass


def split_lines(pieces: Iterable[bytes], longest: int, most: float = inf) -> Iterator[list[Text]]:
    """The lines that end in each piece, less the blank ones. They end in LF, CRLF or CR."""
    number, size, after_return = 0, 0, False
    begun: list[bytes] = []
    for piece in chain(filter(None, _as_utf8(pieces)), [b"\n"]):
        found: list[Text] = []
        rest = piece.removeprefix(b"\n") if after_return else piece
        after_return = piece.endswith(b"\r")
        for part in rest.splitlines(keepends=True):
            size += len(part)
            if size <= longest:
                begun.append(part)
            if not part.endswith((b"\n", b"\r")):
                continue
            number += 1
            if size > longest:
                found.append((number, None))
            # Files that were joined have a mark at the start of each.
            elif text := b"".join(begun).removeprefix(codecs.BOM_UTF8).strip():
                found.append((number, text))
            begun, size = [], 0
        if number > most:
            raise TooManyLines
        yield found


def read_line(number: int, text: bytes | None, endpoint: str) -> Line:
    """Its body is left for the endpoint to judge."""
    if text is None:
        return Line(number, fault=Fault("body_too_large", "It is longer than a request may be."))
    try:
        text.decode()
        fields = _decode_fields(text)
        custom_id, method, url = (msgspec.json.decode(fields.get(f, b"null")) for f in _FIELDS[:3])
    except UnicodeDecodeError:
        return Line(number, fault=Fault("invalid_json", "It is not UTF-8. Save the file as that."))
    except msgspec.ValidationError:
        return Line(number, fault=Fault("invalid_json", _SHAPE))
    except (msgspec.DecodeError, RecursionError) as error:
        if json_text.is_half_a_pair(text, error):
            return Line(number, fault=Fault("invalid_json", json_text.HALF_A_PAIR))
        return Line(number, fault=Fault("invalid_json", f"It is not valid JSON. {_SHAPE}"))
    if not (isinstance(custom_id, str) and 0 < len(custom_id) <= _LONGEST_CUSTOM_ID):
        message = f"'custom_id' must be a string of 1 to {_LONGEST_CUSTOM_ID} characters."
        return Line(number, fault=Fault("invalid_value", message, "custom_id"))
    body, fault = bytes(fields.get("body", b"")), None
    if unknown := next((name for name in fields if name not in _FIELDS), None):
        fault = Fault("unknown_field", f"{quoted(unknown)} is not a field of a line. {_SHAPE}")
    elif method not in (None, "POST", "post"):
        fault = Fault("invalid_value", "'method' must be 'POST'.", "method")
    elif url not in (None, endpoint, endpoint.removeprefix("/v1")):
        fault = Fault("invalid_value", f"'url' must be the batch's endpoint, {endpoint}.", "url")
    elif not body.startswith(b"{"):
        fault = Fault("invalid_value", "'body' must be the request, as a JSON object.", "body")
    return Line(number, custom_id, body, fault)


def model_named(line: Line) -> str:
    try:
        return msgspec.json.decode(line.body, type=_Named).model
    except (msgspec.DecodeError, RecursionError):
        return ""


def _as_utf8(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Windows PowerShell writes UTF-16, with a byte-order mark."""
    rest, first = iter(pieces), b""
    while len(first) < 2 and (piece := next(rest, None)) is not None:
        first += piece
    if not first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        yield from chain([first], rest)
        return
    # Half a surrogate pair is passed on, and so spoils its own line alone.
    decoder = codecs.getincrementaldecoder("utf-16")("surrogatepass")
    for piece in chain([first], rest):
        yield decoder.decode(piece).encode(errors="surrogatepass")
