"""Runs one engine: filters its output into a log, and ends its process group when it exits.

    python -S -m appliance.fleet.wrapper RECORD_FD LOG STARTING_FILE < {"command", "environment"}

The wrapper leads a session of its own, so it outlives the controller. It inherits a locked record
file, whose lock says that it lives, and appends what it learns to that file. It imports nothing
outside the standard library, because one of it stays in memory for every engine.
"""

import contextlib
import ctypes
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

from appliance.fleet.log_filter import BoundedLog
from appliance.fleet.wrapping import note, start_copying, start_engine

_PR_SET_CHILD_SUBREAPER = 36
_CLEAN_UP_SECONDS = 2.0
# Its input ends when the wrapper does, however that happens, and it then ends its own group.
_DEAD_MANS_SWITCH = ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0"]


def main(record: int, log: BoundedLog, starting_file: Path) -> None:
    launch = json.load(sys.stdin)
    # Without this line nobody could find the engine again, so a failure here starts nothing.
    os.write(record, b"wrapper %d\n" % os.getpid())
    os.umask(0o077)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would hold prompts.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if (started := start_engine(launch, log)) is None:
        return
    engine, output = started
    switch = subprocess.Popen(
        _DEAD_MANS_SWITCH, env={}, stdin=subprocess.PIPE, process_group=engine.pid
    )
    note(record, "engine", engine.pid)
    copier = start_copying(output, log, starting_file)
    note(record, "exit", _wait_without_reaping(engine.pid))
    _end_group(engine.pid, copier)
    del switch  # Held until here, since dropping it closes its input.


def _wait_without_reaping(pid: int) -> int:
    """As long as it is not reaped, no other process can come to lead a group of its number."""
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert ended is not None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _end_group(group: int, copier: threading.Thread) -> None:
    # SIGTERM first lets Python's resource tracker unlink the engine's shared memory.
    os.killpg(group, signal.SIGTERM)
    copier.join(_CLEAN_UP_SECONDS)
    os.killpg(group, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-group, 0)
    copier.join(_CLEAN_UP_SECONDS)


if __name__ == "__main__":
    main(int(sys.argv[1]), BoundedLog(Path(sys.argv[2])), Path(sys.argv[3]))
