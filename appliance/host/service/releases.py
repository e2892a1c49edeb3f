"""Releases of the application: Python environments side by side, which belong to root.

A release counts once it has its stamp, which is written last.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from appliance import clock
from appliance.errors import Invalid, Unavailable
from appliance.host.cache_work import Progress
from appliance.host.install_steps import Installer
from appliance.host.service.layout import Layout
from appliance.host.service.own_copy import OWN_PACKAGES, copy_running_release

_STAMP = "release.json"
_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
_HIDDEN_FROM_SERVICES = ("/root", "/home", "/tmp", "/var/tmp", "/run/user")
_MUST_LOAD = "appliance.cli.service_step, appliance.gateway.__main__, appliance.controller.__main__"
_RUN = """#!/bin/sh
# Runs a module of this release. By its real path, since `current` moves while processes run.
release=$(dirname "$(dirname "$(readlink -f "$0")")")
unset PYTHONPATH PYTHONHOME
export PYTHONDONTWRITEBYTECODE=1 TOKENBOOTH_CACHE=/var/cache/tokenbooth
exec "$release/bin/python" -P -m "$@"
"""


class Release(msgspec.Struct, frozen=True):
    version: str
    folder: str

    @property
    def label(self) -> str:
        return f"{self.version} ({Path(self.folder).name})"

    def command(self, module: str, *arguments: str) -> list[str]:
        return ["/bin/sh", f"{self.folder}/bin/run", module, *arguments]


def release_at(link: Path) -> Release | None:
    folder = link.resolve()
    try:
        version = msgspec.json.decode((folder / _STAMP).read_bytes())["version"]
    except (OSError, msgspec.DecodeError):
        return None
    return Release(version, str(folder))


def service_python() -> Path:
    """One of this version that the service can reach, which rules out anybody's home folder."""
    own = Path(sys.base_prefix, "bin", _PYTHON)
    for python in (own, Path("/usr/local/bin", _PYTHON), Path("/usr/bin", _PYTHON)):
        if python.exists() and not any(map(python.resolve().is_relative_to, _HIDDEN_FROM_SERVICES)):
            return python
    raise Unavailable(
        f"This Python is in {sys.base_prefix}, which services cannot read. Install {_PYTHON} for "
        "the whole system, or run Tokenbooth with the system's Python."
    )


def copy_release(layout: Layout, extras: Sequence[str], progress: Progress) -> Release:
    """Of what is running now. It needs no network."""
    with _new_release(layout, service_python(), progress) as folder:
        copy_running_release(_packages(folder), extras, progress)
    return _stamp(folder, progress)


def fetch_release(layout: Layout, current: Release, source: str, progress: Progress) -> Release:
    """It starts from the current one's libraries, so that pip changes only those that it must."""
    python = (Path(current.folder) / "bin/python").resolve()
    with _new_release(layout, python, progress, with_pip=True) as folder:
        shutil.copytree(
            _packages(Path(current.folder)),
            _packages(folder),
            ignore=lambda parent, names: _not_inherited(Path(parent), names, _packages(folder)),
            copy_function=os.link,
            dirs_exist_ok=True,
        )
        with Installer(folder, _packages(folder), "installing the release", progress) as installer:
            installer.pip(source)
        if not (_packages(folder) / "appliance").is_dir():
            raise Invalid("That source is not Tokenbooth. Name its wheel, folder or git+ URL.")
    return _stamp(folder, progress)


def prune(layout: Layout) -> None:
    """Keeps the current release, the one before, and any that a process still runs from."""
    kept = {layout.current.resolve(), layout.previous.resolve()}
    running = b""
    for arguments in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            running += arguments.read_bytes()
    for path in layout.releases.resolve().iterdir():
        if path.suffix == ".log":
            path.unlink()
        elif path not in kept and bytes(path) + b"/" not in running:
            shutil.rmtree(path, ignore_errors=True)


def _not_inherited(parent: Path, names: list[str], new: Path) -> list[str]:
    if parent.name != "site-packages":
        return []
    # What the new environment has already is pip's own.
    ours = (*OWN_PACKAGES, "tokenbooth")
    return [name for name in names if name.partition("-")[0] in ours or (new / name).exists()]


def _packages(folder: Path) -> Path:
    return next(folder.glob("lib/python3.*/site-packages"))


@contextmanager
def _new_release(
    layout: Layout, python: Path, progress: Progress, *, with_pip: bool = False
) -> Iterator[Path]:
    folder = layout.releases / f"{clock.to_datetime(clock.now()):%Y%m%dT%H%M%S-%f}"[:-3]
    folder.mkdir(parents=True)
    try:
        progress("Making the application's environment")
        options = [] if with_pip else ["--without-pip"]
        _run(
            [python, "-I", "-m", "venv", *options, folder],
            "On Debian or Ubuntu, install python3-venv.",
        )
        (folder / "bin/run").write_text(_RUN, encoding="ascii")
        yield folder.resolve()
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _stamp(folder: Path, progress: Progress) -> Release:
    python = folder / "bin/python"
    # The service cannot write here. A file that does not compile is one that nothing imports.
    progress("Compiling the application")
    subprocess.run([python, "-I", "-m", "compileall", "-qq", "-j4", _packages(folder)], check=False)
    progress("Checking that the application loads")
    check = f"import appliance, {_MUST_LOAD}; print(appliance.__version__)"
    try:
        version = _run([python, "-I", "-c", check], "Use a release that has `tokenbooth install`.")
    except Unavailable:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    subprocess.run(["sync", "--file-system", folder], check=False)
    (folder / _STAMP).write_bytes(msgspec.json.encode({"version": version}))
    return Release(version, str(folder))


def _run(command: Sequence[str | Path], advice: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, cwd="/")
    if done.returncode:
        cause = (done.stderr or done.stdout).strip().rpartition("\n")[2][:200]
        raise Unavailable(f"The application's environment does not work ({cause}). {advice}")
    return done.stdout.strip()
