"""The wheel, in an environment that has the libraries and cannot see the checkout."""

import os
import pty
import select
import subprocess
import sys
import sysconfig
import termios
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support import box as boxes
from tests.support.compiler import CAN_COMPILE
from tests.support.shared_data import ROOT
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """The new environment's `bin`. Meanwhile commands run from there, outside the checkout."""
    folder, pip = tmp_path_factory.mktemp("wheel"), [sys.executable, "-m", "pip"]
    run(*pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    venv.create(folder / "env", symlinks=True)
    scripts = folder / "env/bin"
    run(*pip, "--python", scripts / "python", "install", "--no-deps", *folder.glob("*.whl"))
    # Python reads no .pth file in a folder that is added so, and one of those names the checkout.
    [packages] = folder.glob("env/lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.delenv("PYTHONPATH", raising=False)
        patch.setenv("PATH", f"{scripts}:{os.defpath}")
        patch.setattr(boxes, "TOKENBOOTH", [scripts / "tokenbooth"])
        yield scripts


@pytest.fixture(scope="module")
def served(scripts):
    with boxes.Box(Path.cwd(), "--simulate", 1, start_seconds=240) as box:
        yield box


def test_it_carries_its_data_and_its_licence(scripts):
    [packages] = scripts.parent.glob("lib/*/site-packages")
    seen = run(
        scripts / "python", "-c", "import appliance, sys; print(appliance.__file__, sys.path)"
    )
    assert seen.startswith(str(packages))
    assert repr(str(ROOT)) not in seen
    for name in ("models", "state", "systemd", "notebooks"):
        shipped = {path.name for path in (packages / "appliance/_shipped" / name).glob("[!._]*")}
        assert shipped == {path.name for path in (ROOT / name).glob("[!._]*")} != set()
    [licence] = packages.glob("tokenbooth-*.dist-info/licenses/LICENSE")
    assert "Apache License" in licence.read_text()


@pytest.mark.skipif(not CAN_COMPILE, reason="needs a C compiler and Python's headers")
def test_it_carries_the_compiled_loop(scripts):
    assert "Pattern" in run(
        scripts / "python", "-c", "import appliance.gateway._beat as b; print(dir(b))"
    )


def test_without_a_compiler_it_is_built_all_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    [wheel] = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as files:
        assert not [name for name in files.namelist() if name.endswith(".so")]


def test_it_serves_a_request(served):
    assert served.tenant().chat().json()["usage"]["completion_tokens"] == 4
    served.assert_books_balance()


def test_it_opens_the_screen(scripts, served):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, 120))
    drawn = bytearray()

    def read():
        if select.select([ours], [], [], 0.1)[0]:
            drawn.extend(os.read(ours, 2**16))
        return drawn

    command = [scripts / "tokenbooth", "--home", served.home.root, "tui"]
    screen = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
    try:
        wait_for(lambda: served.model.encode() in read(), "the model on the screen", 120)
        os.write(ours, b"q")
        wait_for(lambda: read() and screen.poll() is not None, "the screen to close")
        assert screen.returncode == 0
    finally:
        screen.kill()
        screen.wait()
        os.close(ours)
        os.close(theirs)


def test_it_runs_a_notebook(scripts, served, monkeypatch):
    monkeypatch.setenv("TOKENBOOTH_HOME", str(served.home.root))
    served.tenant().chat()
    copied = served.cli("notebook", "--copy-only")
    execute = """import nbclient, nbformat, sys
book = nbclient.execute(nbformat.read(sys.argv[1], 4))
print(sum(len(cell.get("outputs", ())) for cell in book.cells))"""
    assert int(run(scripts / "python", "-c", execute, Path(copied["folder"], copied["new"][0]))) > 3
