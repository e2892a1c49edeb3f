"""Runs venv and pip: with a status line, a one-line failure, and no process left behind."""

import contextlib
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Self

from appliance.errors import Unavailable
from appliance.host.cache_work import TICK_SECONDS, DiskFull, Progress

_PR_SET_PDEATHSIG = 1
# Below this, the disk has no room even for the log that would say so.
_NO_ROOM = 2**20
_FULL_DISK = re.compile(r"No space left on device|Disk quota exceeded")
_NO_NETWORK = re.compile(
    r"ConnectionError|ConnectTimeout|ReadTimeout|ProxyError|ProtocolError|SSLError|"
    r"IncompleteRead|incomplete-download|connection broken|too many 5\d\d error"
)
_COLLECTING = re.compile(r"^Collecting ([\w.-]+)", re.MULTILINE)
# These would send pip's work somewhere other than the new environment.
_REDIRECTING = ("PIP_USER", "PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_PYTHON", "PIP_QUIET")


class Installer:
    """Builds one virtual environment. The user's pip settings (index, proxy) apply."""

    def __init__(self, folder: Path, packages: Path, job: str, progress: Progress) -> None:
        self._folder = folder
        self._packages = packages
        self._job = job
        self._progress = progress
        self._python = folder / "bin" / "python"
        # Beside the environment: the log outlasts a failure, and /tmp is often too small.
        self._log = folder.with_name(f"{folder.name}.log")
        self._scratch = folder.with_name(f"{folder.name}.tmp")
        self._began = time.monotonic()

    def __enter__(self) -> Self:
        # Made anew, so that a link in its place is not written through.
        self._log.unlink(missing_ok=True)
        self._log.touch(exist_ok=False)
        self._scratch.mkdir(exist_ok=True)
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def make_environment(self) -> None:
        self._run(
            [sys.executable, "-I", "-m", "venv", self._folder],
            "making its environment",
            "On Debian or Ubuntu, install python3-venv.",
        )

    def pip(self, *arguments: str | Path) -> None:
        options = ["--no-input", "--no-compile", "--disable-pip-version-check"]
        options += ["--only-binary=:all:", "--progress-bar=off", "--retries=3"]
        self._run(
            [self._python, "-I", "-u", "-m", "pip", "install", *options, *arguments],
            "fetching packages",
            "Check pip's index and constraints, and that this is 64-bit Linux.",
        )

    def remove(self, package: str) -> None:
        """It is no failure if the package is absent."""
        self._run(
            [self._python, "-I", "-m", "pip", "uninstall", "--yes", package],
            f"removing {package}",
            "Try again.",
        )

    def check_imports(self, modules: str) -> None:
        self._run(
            [self._python, "-I", "-c", f"import {modules}"],
            "checking that it loads",
            "A system library may be missing.",
        )

    def _run(self, command: list[str | Path], doing: str, advice: str) -> None:
        start = self._log.stat().st_size
        with self._log.open("ab") as log:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._variables(),
                cwd=self._scratch,
                start_new_session=True,
                # Ends it even if this process is killed outright.
                preexec_fn=partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        try:
            while process.returncode is None:
                self._report(doing, self._output_from(start))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(TICK_SECONDS)
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if process.returncode:
            raise self._failure(self._output_from(start), doing, advice)

    def _variables(self) -> dict[str, str]:
        kept = {name: value for name, value in os.environ.items() if name not in _REDIRECTING}
        return kept | {"TMPDIR": str(self._scratch), "VLLM_NO_USAGE_STATS": "1"}

    def _output_from(self, start: int) -> str:
        return self._log.read_bytes()[start:].decode(errors="replace")

    def _report(self, doing: str, output: str) -> None:
        if "Installing collected packages" in output:
            doing = f"unpacking, {len(list(self._packages.glob('*.dist-info')))} packages are in"
        elif collected := _COLLECTING.findall(output):
            doing = f"fetching {collected[-1]}"
        seconds = time.monotonic() - self._began
        self._progress(f"{self._job[0].upper()}{self._job[1:]}: {doing} ({seconds:.0f} s)")

    def _failure(self, output: str, doing: str, advice: str) -> Unavailable:
        if _FULL_DISK.search(output) or shutil.disk_usage(self._scratch).free < _NO_ROOM:
            return DiskFull(self._folder.parent, self._job)
        lines = [line.strip() for line in output.splitlines() if line.strip()] or ["no output"]
        # pip reports a package that it could not look up as missing, or even as a conflict.
        # A retry that came good, before the last package, is not the cause.
        if _NO_NETWORK.search(output.rpartition("\nCollecting ")[2]):
            return Unavailable(
                f"Cannot reach the package index while {self._job}. Check the network, and "
                f"pip's index and proxy settings. The log is {self._log}."
            )
        cause = next((line for line in lines if line.startswith("ERROR: ")), lines[-1])
        return Unavailable(
            f"Failed while {self._job}, {doing} ({cause.removeprefix('ERROR: ')[:200]}). "
            f"{advice} The log is {self._log}."
        )
