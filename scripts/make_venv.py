"""Brings a clone's `.venv` up to a lock file: `make_venv.py requirements.lock`."""

import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"


def run(failure: str, *command: object) -> None:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode:
        said = (done.stderr.strip() or done.stdout.strip() or "no output").splitlines()[-1]
        sys.exit(f"tokenbooth: {failure} ({said})")


def install(lock: Path) -> None:
    place = VENV / "made-for"
    # A virtual environment holds absolute paths, so a moved clone needs a new one.
    if not (PYTHON.exists() and place.exists() and place.read_text() == f"{ROOT}\n"):
        shutil.rmtree(VENV, ignore_errors=True)
        failure = "could not make .venv; on Debian or Ubuntu, install python3-venv"
        run(failure, sys.executable, "-I", "-m", "venv", VENV)
        place.write_text(f"{ROOT}\n")
    pip = (PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps")
    failure = "could not install packages; check the network, the package index and free disk space"
    run(failure, *pip, "--requirement", lock)
    run(failure, *pip, "--editable", ROOT)
    # That has compiled it. A change to it brings us here again.
    shutil.copy(ROOT / "appliance/gateway/_beat.c", VENV)


def main() -> None:
    lock = ROOT / sys.argv[1]
    stamp = VENV / lock.name
    with (ROOT / ".venv.lock").open("w") as guard:
        fcntl.flock(guard, fcntl.LOCK_EX)
        print(f"Installing {lock.name} into .venv (about a minute, once)", file=sys.stderr)
        install(lock)
        shutil.copyfile(lock, stamp)


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"tokenbooth: could not set up .venv: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
