"""Runs servers on loopback for the length of a block."""

import resource
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from appliance.benchmark.client import Address
from appliance.errors import Unavailable

_START_SECONDS = 180


class MockEngine(NamedTuple):
    socket: Path
    port: int
    pid: int


def allow_many_connections() -> int:
    """Gives how many files this process, and those that it starts, may now have open."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def listening(
    command: Sequence[str],
    address: Address,
    *,
    output: IO[bytes] | None = None,
    env: Mapping[str, str] | None = None,
) -> Iterator[int]:
    """Gives the server's pid."""
    deadline = time.monotonic() + _START_SECONDS
    with subprocess.Popen(command, stdout=output, stderr=output, env=env) as process:
        try:
            while not _accepts(address):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise Unavailable(f"`{' '.join(command)}` did not start. Try it by hand.")
                time.sleep(0.05)
            yield process.pid
        finally:
            process.terminate()


@contextmanager
def mock_engine(folder: Path, least_interval: int = 1) -> Iterator[MockEngine]:
    path, port = folder / f"engine-{least_interval}", free_port()
    command = [sys.executable, "-P", "-m", "appliance.benchmark.mock_engine"]
    with listening([*command, str(path), str(port), str(least_interval)], path) as pid:
        yield MockEngine(path, port, pid)


def _accepts(address: Address) -> bool:
    with socket.socket(socket.AF_UNIX if isinstance(address, Path) else socket.AF_INET) as probe:
        where = str(address) if isinstance(address, Path) else ("127.0.0.1", address)
        return probe.connect_ex(where) == 0
