"""Keeps secrets out of the support bundle: those the box knows, and any that look like one."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from appliance.errors import TokenboothError
from appliance.host.doctor.patient import Patient
from appliance.host.setting_changes import flattened
from appliance.host.settings import Settings

WITHHELD = "[withheld]"
# Any other text in the settings is withheld, so a new setting is safe until it is listed.
_HARMLESS_TEXT = {
    "billing.currency",
    "gateway.ignored_fields",
    "logs.level",
    "network.address",
    "network.admin_address",
    "network.trusted_proxies",
    "outage.grace_budget",
    "telemetry.metrics_host",
}
# Shorter words of a URL or a command would match everywhere.
_SHORTEST_SECRET = 8
_SHAPES = [
    (re.compile(r"\b(sk-|tbop-|whsec_|hf_)[\w+/=-]{20,}"), rf"\1{WITHHELD}"),
    (re.compile(r"(?i)\b(bearer) +[\w.~+/=-]{8,}"), rf"\1 {WITHHELD}"),
    # The secret and salts.
    (re.compile(r"(?i)[0-9a-f]{64,}"), WITHHELD),
    # A token can be in any part of a URL, even the host's name.
    (re.compile(r"\b(\w+://)(?!127\.0\.0\.1:\d+(?![^\s.,\"]|[.,]\S))\S+"), rf"\1{WITHHELD}"),
    # The report of a mistake can quote the line.
    (re.compile(r"(settings\.toml, line \d+): .*"), rf"\1: {WITHHELD}"),
]


def shareable_settings(settings: Settings) -> dict[str, object]:
    return flattened(settings) | dict.fromkeys(_private_settings(settings), WITHHELD)


def _private_settings(settings: Settings) -> dict[str, list[str]]:
    defaults = flattened(Settings())
    return {
        name: texts
        for name, value in flattened(settings).items()
        if name not in _HARMLESS_TEXT and value != defaults[name] and (texts := [*_texts(value)])
    }


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)


class Redactor:
    def __init__(self, patient: Patient) -> None:
        known: list[str] = []
        with contextlib.suppress(TokenboothError, OSError):
            known += [t for texts in _private_settings(patient.settings).values() for t in texts]
        with contextlib.suppress(TokenboothError, OSError):
            hooks = patient.ask(lambda s: s.execute("SELECT url, secret FROM webhooks").fetchall())
            known += [text for hook in hooks or () for text in hook]
        pieces = {piece for text in known for piece in _with_its_parts(text)}
        self._known = sorted((p for p in pieces if len(p) >= _SHORTEST_SECRET), key=len)[::-1]

    def __call__(self, value: Any) -> Any:
        """Of text, and of the text in lists and dicts."""
        if isinstance(value, dict):
            return {key: self(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self(inner) for inner in value]
        if isinstance(value, str):
            for secret in self._known:
                value = value.replace(secret, WITHHELD)
            for shape, replacement in _SHAPES:
                value = shape.sub(replacement, value)
        return value


def _with_its_parts(text: str) -> Iterator[str]:
    """An HTTP library's error can quote a URL's host or path alone."""
    yield text
    with contextlib.suppress(ValueError):
        url = urlsplit(text)
        if url.hostname:
            host = "" if url.hostname in ("127.0.0.1", "localhost") else url.hostname
            yield from (host, url.username or "", url.password or "", url.path)
            yield from (value for _, value in parse_qsl(url.query))
