"""What a check says."""

from typing import Literal

from msgspec import Struct

# `unknown`: it could not be looked at. `skipped`: it does not apply to this box.
Result = Literal["ok", "warning", "failed", "unknown", "skipped"]


class Verdict(Struct, frozen=True):
    result: Result
    detail: str
    fix: str | None = None


class Finding(Struct, frozen=True):
    check: str
    result: Result
    detail: str
    fix: str | None


def ok(detail: str) -> Verdict:
    return Verdict("ok", detail)


def skipped(why: str) -> Verdict:
    return Verdict("skipped", why)


def unknown(why: str, fix: str | None = None) -> Verdict:
    return Verdict("unknown", why, fix)


def warning(detail: str, fix: str) -> Verdict:
    return Verdict("warning", detail, fix)


def failed(detail: str, fix: str) -> Verdict:
    return Verdict("failed", detail, fix)


def failed_with(error: Exception) -> Verdict:
    """Our errors give their cause in the first sentence, and then the fix."""
    cause, found, fix = str(error).partition(". ")
    return failed(f"{cause}.", fix) if found else failed(cause, "Correct that, and check again.")
