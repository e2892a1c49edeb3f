"""A report as its two signed files, and back."""

import re
import statistics
from pathlib import Path

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from appliance.errors import Invalid
from appliance.isolation import plot, signing, timing
from appliance.isolation.report import Report

_EMBEDDED = re.compile(rb'<script type="application/json" id="report">(.*?)</script>', re.DOTALL)


class _Document(msgspec.Struct):
    report: Report


def as_json(report: Report, key: Ed25519PrivateKey) -> bytes:
    whole = msgspec.json.format(msgspec.json.encode(_Document(report)), indent=2)
    return signing.signed(whole.removesuffix(b"\n}") + b",\n", "json", key)


def as_html(report: Report, key: Ed25519PrivateKey) -> bytes:
    pages = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    page = pages.get_template("report.html.jinja").render(
        report=report,
        # With no `<`, nothing in it can end its element.
        data=msgspec.json.encode(_Document(report)).decode().replace("<", "\\u003c"),
        public_key=signing.public_hex(key),
        plot=plot,
        limits=timing,
        median=statistics.median,
    )
    return signing.signed(page.encode(), "html", key)


def read_signed(content: bytes, name: str) -> tuple[Report, str]:
    """With the public key that signed it."""
    form, public_key = signing.checked(content, name)
    if form == "html":
        content = found[1] if (found := _EMBEDDED.search(content)) else b""
    try:
        return msgspec.json.decode(content, type=_Document).report, public_key
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise Invalid(
            f"{name} is signed, but holds no report that this release can read. Upgrade Tokenbooth."
        ) from error
