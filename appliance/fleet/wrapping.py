"""What the two wrappers of an engine share. Like them, it needs only the standard library."""

import contextlib
import os
import subprocess
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from appliance.fleet.log_filter import BoundedLog, copy_output


def start_engine(
    launch: Mapping[str, Any], log: BoundedLog, folder: Path | None = None
) -> tuple[subprocess.Popen[bytes], int] | None:
    """The engine, which leads a process group, and its output. With None, the log says why."""
    output, engine_output = os.pipe()
    try:
        engine = subprocess.Popen(
            launch["command"],
            env=launch["environment"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=engine_output,
            stderr=engine_output,
            process_group=0,
        )
    except OSError as error:
        log.write(f"tokenbooth: cannot run {launch['command'][0]}: {error.strerror}".encode())
        os.close(output)
        return None
    finally:
        os.close(engine_output)
    return engine, output


def start_copying(output: int, log: BoundedLog, starting_file: Path) -> threading.Thread:
    copier = threading.Thread(target=copy_output, args=(output, log, starting_file), daemon=True)
    copier.start()
    return copier


def note(record: int, name: str, value: int) -> None:
    """A full disk must not end the wrapper, which would take its engine with it."""
    with contextlib.suppress(OSError):
        os.write(record, f"{name} {value}\n".encode())
