"""The long check: TOKENBOOTH_LONG=1 python -m pytest -s tests/installed"""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.installed.machine import Machine
from tests.support.shared_data import ROOT

pytestmark = [
    pytest.mark.skipif(not os.environ.get("TOKENBOOTH_LONG"), reason="set TOKENBOOTH_LONG=1"),
    pytest.mark.timeout(3600),
]

_SOURCE = (
    "appliance",
    "tui",
    "tests",
    "models",
    "state",
    "systemd",
    "notebooks",
    "docs",
    "scripts",
)
_FAULTS = {
    "no-gateway": ("gateway/worker.py", b"\nWorker.running = lambda self: 1 / 0\n"),
    "no-controller": ("controller/loops.py", b"\nstart_loops = lambda *_: 1 / 0\n"),
}


def copy_source(target):
    target.mkdir()
    for name in filter(lambda name: (ROOT / name).exists(), _SOURCE):
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in (ROOT / "pyproject.toml", ROOT / "README.md", *ROOT.glob("LICEN?E*")):
        shutil.copy(path, target)


def build_later_releases(source, scratch, shared):
    """A real wheel with a migration of its own, and copies of it that cannot start."""
    later = shutil.copytree(source, scratch / "later")
    about = later / "appliance/__init__.py"
    about.write_text(re.sub(r'__version__ = ".*"', '__version__ = "99.0.0"', about.read_text()))
    (later / "state/9999_later.sql").write_text("ALTER TABLE requests ADD COLUMN later TEXT;")
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", shared / "good", later]
    subprocess.run(build, check=True)
    [wheel] = (shared / "good").iterdir()
    for folder, (file, fault) in _FAULTS.items():
        (shared / folder).mkdir()
        with (
            zipfile.ZipFile(wheel) as good,
            zipfile.ZipFile(shared / folder / wheel.name, "w") as bad,
        ):
            for name in good.namelist():
                bad.writestr(name, good.read(name) + fault * name.endswith(file))


def test_install_serve_kill_upgrade_reboot_and_uninstall(tmp_path):
    machine = Machine(tmp_path)
    if reason := machine.why_not():
        pytest.skip(f"REAL SYSTEMD WAS NOT TESTED, since {reason}")
    copy_source(machine.shared / "source")
    build_later_releases(machine.shared / "source", tmp_path, machine.shared)
    done = machine.boot(seconds=3300)
    report = (machine.shared / "report.txt").read_text()
    print(report)
    assert done.returncode == 0, f"see {machine.shared}/journal.txt {done.stderr}"
    assert report.endswith("second_boot passed\n")
