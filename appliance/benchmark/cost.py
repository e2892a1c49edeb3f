"""The CPU time and memory of a process and its live descendants, from Linux's /proc."""

import contextlib
import time
from pathlib import Path


def process_tree(root: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parent = int(stat.read_text(errors="replace").rpartition(")")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.parent.name))
    tree = [root]
    for pid in tree:
        tree.extend(children.get(pid, []))
    return tree


def cpu_seconds(root: int) -> float:
    # This is the id of a process's CPU clock: user and system time, with no 10 ms rounding.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in process_tree(root))


def memory_mib(root: int, line: str) -> float:
    """The sum of one line of each process's status, such as VmHWM."""
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in process_tree(root))
    return sum(int(status.split(f"{line}:")[1].split()[0]) for status in statuses) / 1024
