"""Runs every check. One that cannot be made is unknown, and stops no other."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from appliance.errors import TokenboothError
from appliance.host.cache_work import Progress
from appliance.host.doctor import box_checks, gpu_checks, server_checks
from appliance.host.doctor.findings import Finding, Verdict, failed_with, skipped, unknown
from appliance.host.doctor.patient import Patient
from appliance.host.home import Home

Check = Callable[[], Iterable[Verdict]]


def examine(home: Home, progress: Progress) -> list[Finding]:
    patient, findings = Patient(home), list[Finding]()
    progress("Asking the driver")
    others = server_checks.CHECKS | box_checks.CHECKS
    checks = _gpu_checks(patient) | {n: partial(check, patient) for n, check in others.items()}
    for name, check in checks.items():
        progress(f"Checking: {name}")
        findings += [Finding(name, v.result, v.detail, v.fix) for v in _attempt(check)]
    return findings


def _gpu_checks(patient: Patient) -> dict[str, Check]:
    checks = gpu_checks.CHECKS

    def all_say(verdict: Verdict) -> dict[str, Check]:
        return dict.fromkeys(checks, lambda: [verdict])

    try:
        seen = gpu_checks.survey(patient)
    except TokenboothError as error:
        broken = failed_with(error)
        return all_say(unknown("The driver cannot be asked.")) | {"driver": lambda: [broken]}
    except OSError as error:
        return all_say(_unreadable(error))
    if not seen.gpus:
        absent = all_say(skipped("No GPU was found."))
        return absent | {"gpus": lambda: [gpu_checks.without_gpus(patient)]}
    return {name: partial(check, patient, seen) for name, check in checks.items()}


def _attempt(check: Check) -> Iterator[Verdict]:
    try:
        yield from check()
    except OSError as error:
        yield _unreadable(error)
    except TokenboothError as error:
        yield unknown(str(error))


def _unreadable(error: OSError) -> Verdict:
    fix = "Run it as the box's user, or with sudo." if isinstance(error, PermissionError) else None
    return unknown(f"Cannot read {error.filename or 'it'} ({error.strerror}).", fix)
