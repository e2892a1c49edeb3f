"""Decodes the JSON that a tenant sent, and says what is wrong with it."""

import re
from typing import TypeVar

import msgspec

from appliance.protocol.errors import ApiError, api_error

Shape = TypeVar("Shape")

# What decoding raises for bytes that are not JSON. msgspec's ValidationError is one of them.
NOT_JSON = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
HALF_A_PAIR = (
    "A string holds half of a UTF-16 surrogate pair, such as \\ud83d. "
    "Cut text between characters, and not inside an emoji."
)

_FRACTION_FOR_INTEGER = re.compile(r"Expected `[^`]*\bint\b[^`]*`, got `float`")
_FIRST_HALF = re.compile(rb"\\u[dD][89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F]|\\?u?[dD]?$)")
_PLACE = re.compile(r"\(byte (\d+)\)")
# Each number is looked at in Python, so a long list of them is refused as it is.
_LONGEST_REREAD = 64 * 1024


def _whole_if_it_is(text: str) -> int | msgspec.Raw:
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else msgspec.Raw(text)


_WITH_WHOLE_NUMBERS = msgspec.json.Decoder(float_hook=_whole_if_it_is)


def decode(decoder: msgspec.json.Decoder[Shape], text: bytes | msgspec.Raw) -> Shape:
    """Takes 10.0 for an integer, as JSON Schema does. Some languages write every number so."""
    try:
        return decoder.decode(text)
    except msgspec.ValidationError as error:
        if len(text) > _LONGEST_REREAD or not _FRACTION_FOR_INTEGER.match(str(error)):
            raise
    return decoder.decode(msgspec.json.encode(_WITH_WHOLE_NUMBERS.decode(text)))


def not_json(body: bytes, error: Exception) -> ApiError:
    if isinstance(error, RecursionError):
        message = "The body is nested too deeply."
    elif isinstance(error, UnicodeDecodeError):
        message = "The body is not valid UTF-8."
    elif is_half_a_pair(body, error):
        message = HALF_A_PAIR
    else:
        message = f"The body must be one JSON object: {error}."
    return api_error("invalid_json", message)


def is_half_a_pair(text: bytes, error: Exception) -> bool:
    """msgspec calls a lone first half a bad escape or, near the end, a truncated input."""
    if isinstance(error, msgspec.ValidationError):
        return False
    place = int(found[1]) if (found := _PLACE.search(str(error))) else len(text)
    return "surrogate" in str(error) or bool(_FIRST_HALF.search(text, place - 12, place + 8))
