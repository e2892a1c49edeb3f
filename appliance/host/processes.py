"""What each of the box's long-lived processes does for its own safety, and for systemd."""

import contextlib
import os
import resource
import signal
import socket
from pathlib import Path


def forbid_core_dumps() -> None:
    """A dump would hold prompts, keys or the master secret. Children inherit this."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The kernel ignores that limit when it pipes dumps to a program. This leaves memory out.
    with contextlib.suppress(OSError):
        Path("/proc/self/coredump_filter").write_text("0", encoding="ascii")


def stop_signals() -> list[signal.Signals]:
    """A closed terminal stops it too, unless it was started under `nohup`."""
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (not is_under_nohup)]


def ignore_stop_signals() -> None:
    """Once stopping, another would leave that half done, or kill Python as it exits."""
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)


def allow_most_open_files() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def notify_systemd(*assignments: str) -> None:
    """As `sd_notify`. Without systemd it does nothing."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, kind) as line:
            abstract = address.startswith("@")
            line.sendto(
                "\n".join(assignments).encode(), f"\0{address[1:]}" if abstract else address
            )
