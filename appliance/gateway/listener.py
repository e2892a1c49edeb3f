"""What a worker does to Granian's listening socket, which Granian gives no way to reach."""

import contextlib
import os
import socket
from collections.abc import Container
from pathlib import Path


def drop_stuck_clients(seconds: float) -> bool:
    """Has the kernel close connections whose client takes no data, which would keep an unsent
    answer in our memory for ever. New connections inherit it. False until there is a listener."""
    found = False
    for descriptor in _socket_descriptors():
        with (
            contextlib.suppress(OSError),
            socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy,
        ):
            if copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                milliseconds = min(int(seconds * 1000), 2**31 - 1)
                copy.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
                found = True
    return found


def stop_accepting(inodes: Container[int]) -> None:
    """Puts a socket that nobody connects to in the place of each of these.

    Granian's own stop would also close the connections that have yet to send their request.
    """
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as nobody:
        nobody.bind("")
        nobody.listen()
        for descriptor in _socket_descriptors():
            with contextlib.suppress(OSError):
                if os.fstat(descriptor).st_ino in inodes:
                    os.dup2(nobody.fileno(), descriptor, inheritable=False)


def _socket_descriptors() -> list[int]:
    found = []
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if str(entry.readlink()).startswith("socket:"):
                found.append(int(entry.name))
    return found
