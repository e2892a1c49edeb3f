"""What the operator's screen costs, with 8 GPUs and 1,000 tenants: `python -m bench.tui`.

It runs the real command on a pseudo-terminal of 200 by 60, against a real simulated box.
"""

import fcntl
import os
import pty
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from appliance import clock
from appliance.client.controller_process import controller_pid
from appliance.store.database import Store
from appliance.tenants.audit import Act
from appliance.tenants.keys import KeyTerms, add_key
from appliance.tenants.tenants import NewTenant, add_tenant
from bench.fleet_idle import cpu_seconds, own_mib
from bench.live_box import MODEL, fixed_box

GPUS, TENANTS, DAYS = 8, 1000, 30
STARTS = 5
SECONDS = 20
# Each screen's key, and a word that shows that it has its data.
SCREENS = {
    "Overview": ("1", "TOK/MIN"),
    "Pools": ("2", "PROGRESS"),
    "Tenants": ("3", "Requests/min"),
    "SLO": ("4", "Settlement"),
    "GPUs": ("5", "Remapped"),
}


class Terminal:
    def __init__(self, pid: int, descriptor: int) -> None:
        self.pid, self._descriptor = pid, descriptor

    def press(self, key: str) -> None:
        os.write(self._descriptor, key.encode())

    def read(self, seconds: float, until: str | None = None) -> int:
        """Gives the number of bytes."""
        seen, deadline = b"", time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if select.select([self._descriptor], [], [], left)[0]:
                seen += os.read(self._descriptor, 2**16)
            if until and until.encode() in seen:
                return len(seen)
        assert until is None, f"{until!r} was never drawn"
        return len(seen)


@contextmanager
def screen(box: Any, bytecode: str) -> Iterator[Terminal]:
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 60, 200, 0, 0))
    # As in an installed copy, whose modules are compiled once.
    environment = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
    command = [sys.executable, "-m", "appliance", "tui", "--home", box.home.root]
    process = subprocess.Popen(
        command,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | environment | {"TERM": "xterm-256color", "COLUMNS": "200", "LINES": "60"},
    )
    try:
        yield Terminal(process.pid, ours)
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def add_tenants(box: Any) -> None:
    """Each with a key and a total for each of the last days. The books are not made to match."""
    now = clock.now()
    act, days = Act("bench", now), [clock.day_of(now - n * clock.DAY) for n in range(DAYS)]
    with Store(box.home.store, wait=30) as store:
        for first in range(0, TENANTS, 50):
            with store.write():
                for number in range(first, first + 50):
                    tenant = add_tenant(store, act, NewTenant(name=f"tenant-{number:04}"))
                    key = add_key(store, act, tenant.name, KeyTerms())
                    store.connection.executemany(
                        "INSERT INTO totals VALUES (?, ?, ?, ?, 1, 100, 90000, 0, 9000, ?)",
                        [(tenant.id, day, key.id, MODEL, number * 10**6) for day in days],
                    )


def main() -> None:
    with fixed_box(GPUS) as box, tempfile.TemporaryDirectory() as bytecode:
        add_tenants(box)
        box.tenant().chat().raise_for_status()
        controller = controller_pid(box.home)
        assert controller
        starts = []
        for _ in range(1 + STARTS):
            began = time.monotonic()
            with screen(box, bytecode) as terminal:
                terminal.read(120, until=SCREENS["Overview"][1])
                starts.append((time.monotonic() - began, cpu_seconds(terminal.pid)))
        wall, cpu = (statistics.median(figures) for figures in zip(*starts[1:], strict=True))
        print(f"first draw with data, median of {STARTS}: {wall:.2f} s, using {cpu:.2f} s of CPU")
        before = cpu_seconds(controller)
        time.sleep(SECONDS)
        print(f"controller with no screen: {(cpu_seconds(controller) - before) / SECONDS:.1%}")
        with screen(box, bytecode) as terminal:
            terminal.read(120, until=SCREENS["Overview"][1])
            for name, (key, word) in SCREENS.items():
                terminal.press(key)
                if key != "1":
                    terminal.read(120, until=word)
                terminal.read(2)
                pids = terminal.pid, controller
                used = [cpu_seconds(pid) for pid in pids]
                written = terminal.read(SECONDS)
                own, its = ((cpu_seconds(p) - u) / SECONDS for p, u in zip(pids, used, strict=True))
                print(
                    f"{name:<8}  screen {own:.1%}, {own_mib(terminal.pid):.0f} MiB, "
                    f"{written / SECONDS / 1000:.1f} kB/s   "
                    f"controller {its:.1%}, {own_mib(controller):.0f} MiB"
                )
    print(f"load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
