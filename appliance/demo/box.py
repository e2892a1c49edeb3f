"""Starts and stops the demo box."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Self

from appliance import clock
from appliance.analytics.export import export_all
from appliance.benchmark.servers import free_port
from appliance.client.connection import Connection, read_token
from appliance.demo import story
from appliance.demo.furnishing import furnish
from appliance.errors import Conflict, Unavailable
from appliance.host.home import Home
from appliance.host.locks import Lock, is_held
from appliance.host.private_files import write_private
from appliance.host.settings import load_settings

_PR_SET_PDEATHSIG = 1
_TEMPORARY = "tokenbooth-demo-"
_START_SECONDS = 600
_STOP_SECONDS = 90
# The invented tenants' keys. It also marks the home as a demo's.


class DemoBox:
    """Serves from when it is made until `stop`, the end of its `with` block, or Python's exit.

    Without `home` it lives in a temporary folder. A `home` must be empty, or an earlier demo's,
    which is started as it is. `settings` is the text of its `settings.toml`.
    """

    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        *,
        settings: str = "",
        port: int | None = None,
        seed: int = 0,
        progress: Callable[[str], None] = lambda _: None,
        before_start: Callable[[Home], None] = lambda _: None,
    ) -> None:
        with ExitStack() as undo:
            is_temporary = home is None
            if home is None:
                remove_abandoned_homes()
                home = tempfile.mkdtemp(prefix=_TEMPORARY)
                undo.callback(shutil.rmtree, home, ignore_errors=True)
            self.home = Home.find(home)
            progress(f"Generating {story.DAYS} days of history")
            # By the tenant's name.
            self.keys = _prepare(self.home, settings, seed)
            if is_temporary:
                undo.enter_context(Lock.wait(self.home.lock("temporary")))
            before_start(self.home)
            port = port or free_port()
            # Of the gateway, without `/v1`.
            self.url = load_settings(self.home).network.local_url(port)
            progress(f"Starting {story.GPUS} simulated GPUs")
            self.process = _launch(self.home, port)
            undo.callback(_stop, self.process)
            export_all(self.home)
            _wait_until_serving(self.home, self.process)
            self._finalizer = weakref.finalize(self, undo.pop_all().close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def connect(self) -> Connection:
        """As its admin, whichever box's token is in the environment."""
        return Connection(self.home, read_token(self.home.admin_token))

    def stop(self) -> None:
        self._finalizer()


def remove_abandoned_homes() -> None:
    """Jupyter kills a kernel that is slow to exit, before it has deleted its demo's home."""
    for root in Path(tempfile.gettempdir()).glob(f"{_TEMPORARY}*"):
        home = Home(root)
        with suppress(OSError):
            is_ours = root.lstat().st_uid == os.geteuid() and home.lock("temporary").exists()
            if is_ours and not any(is_held(home.lock(name)) for name in ("temporary", "up")):
                shutil.rmtree(root)


def _prepare(home: Home, settings: str, seed: int) -> dict[str, str]:
    keys_file = home.demo_keys
    is_new = not keys_file.exists()
    existed = home.root.is_dir()
    if is_new and existed and any(home.root.iterdir()):
        raise Conflict(
            f"{home.root} is not empty, and a demo would put invented records in it. "
            "Name a new folder, or none for a temporary one."
        )
    home.prepare()
    if not (lock := Lock.take(home.lock("up"))):
        raise Conflict(f"A demo is already running in {home.root}. Stop it, or connect to it.")
    with lock:
        try:
            if settings:
                write_private(home.settings, settings.encode())
            if is_new:
                write_private(keys_file, json.dumps(furnish(home, seed, clock.now())).encode())
        except BaseException:
            if is_new:
                for made in [*home.root.iterdir()] if existed else [home.root]:
                    shutil.rmtree(made) if made.is_dir() else made.unlink()
            raise
    keys: dict[str, str] = json.loads(keys_file.read_bytes())
    return keys


def _launch(home: Home, port: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", "appliance", "--home", str(home.root), "--json", "up"]
    launched = Future[subprocess.Popen[bytes]]()

    def parent() -> None:
        # The kernel signals a child when the thread that made it ends, so this one stays.
        try:
            with _welcome(home).open("wb") as welcome, _log(home).open("wb") as log:
                process = subprocess.Popen(
                    [*command, "--simulate", str(story.GPUS), "--port", str(port)],
                    stdin=subprocess.DEVNULL,
                    stdout=welcome,
                    stderr=log,
                    # Interrupting a cell must not stop the box, and a killed kernel must.
                    start_new_session=True,
                    preexec_fn=partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGTERM),
                )
        except OSError as error:
            launched.set_exception(error)
        else:
            launched.set_result(process)
            process.wait()

    threading.Thread(target=parent, name="demo box", daemon=True).start()
    return launched.result()


def _welcome(home: Home) -> Path:
    return home.run / "welcome.json"


def _log(home: Home) -> Path:
    return home.logs / "up.log"


def _wait_until_serving(home: Home, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not _welcome(home).stat().st_size:
        if process.poll() is not None or time.monotonic() > deadline:
            lines = _log(home).read_text(errors="replace").strip().splitlines() or ["No word why."]
            raise Unavailable(f"The demo did not start. {lines[-1].removeprefix('tokenbooth: ')}")
        time.sleep(0.05)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
