"""Calls systemd."""

import subprocess

from appliance.errors import Unavailable


def systemctl(*arguments: str, seconds: float | None = None) -> str:
    command = ["systemctl", "--no-ask-password", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds, cwd="/")
    except subprocess.TimeoutExpired as error:
        raise Unavailable(f"`systemctl {' '.join(arguments)}` did not return.") from error
    if done.returncode:
        said = done.stderr.strip().partition("\n")[0]
        raise Unavailable(f"`systemctl {' '.join(arguments)}` failed: {said}")
    return done.stdout


def unit_property(unit: str, name: str, seconds: float | None = None) -> str:
    return systemctl("show", "--value", f"--property={name}", unit, seconds=seconds).strip()


def main_pid(unit: str) -> int | None:
    return int(unit_property(unit, "MainPID") or 0) or None


def last_words(unit: str) -> str:
    """Why a unit of ours stopped, as far as it said so, and where to read on."""
    command = ["journalctl", f"--unit={unit}", "--since=-5min", "--lines=40", "--output=cat"]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    ours = [line.removeprefix("tokenbooth: ") for line in lines if line.startswith("tokenbooth: ")]
    return " ".join([*ours[-1:], f"See `journalctl -u {unit}`."])
