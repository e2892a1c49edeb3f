"""Runs one engine as the main process of its systemd unit, and filters its output.

    python -m appliance.fleet.unit_wrapper HOME NAME

It keeps the same record as `fleet.wrapper`. When it exits, systemd ends whatever is left.
"""

import contextlib
import fcntl
import json
import os
import signal
import sys
from pathlib import Path

from appliance.fleet.log_filter import BoundedLog
from appliance.fleet.wrapping import note, start_copying, start_engine

LAUNCH_FILE = "launch.json"
# While it exists, a stop gives the engine no time.
AT_ONCE_FILE = "at-once"
_LAST_WORDS_SECONDS = 2.0


class _MountedLog(BoundedLog):
    """Also goes to the journal. The file cannot be renamed, so a full one drops its first half."""

    def write(self, line: bytes) -> None:
        with contextlib.suppress(OSError):
            os.write(sys.stderr.fileno(), line + b"\n")
        with contextlib.suppress(OSError), self._path.open("a+b") as file:
            file.write(line + b"\n")
            if file.tell() > self._limit:
                file.seek(self._limit // 2)
                kept = file.read().partition(b"\n")[2]
                file.truncate(0)
                file.write(kept)


def main(home: Path, name: str) -> int:
    folder, records = home / "run/sockets" / name, home / "run/engines"
    log = _MountedLog(records / f"{name}.log")
    record = os.open(records / name, os.O_WRONLY | os.O_APPEND)
    if os.fstat(record).st_size:
        print("tokenbooth: this engine has run before. The controller starts a new one.")
        return 0
    fcntl.flock(record, fcntl.LOCK_EX)
    os.write(record, b"wrapper %d\n" % os.getpid())
    launch = json.loads((folder / LAUNCH_FILE).read_bytes())
    if (started := start_engine(launch, log, folder)) is None:
        return 1
    engine, output = started

    def stop(*_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            if (folder / AT_ONCE_FILE).exists():
                os.killpg(engine.pid, signal.SIGKILL)
            else:
                os.kill(engine.pid, signal.SIGTERM)

    signal.signal(signal.SIGTERM, stop)
    note(record, "engine", engine.pid)
    copier = start_copying(output, log, folder / "starting")
    note(record, "exit", engine.wait())
    copier.join(_LAST_WORDS_SECONDS)
    return 0 if engine.returncode in (0, -signal.SIGTERM) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2]))
