"""TCP ports: whether one is free, and listening on it."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from appliance.errors import Conflict

_BACKLOG = 4096


@contextmanager
def claim_port(port: int, address: str = "127.0.0.1") -> Iterator[None]:
    """Against another `up` that is not listening yet. The kernel frees the name when we end."""
    with socket.socket(socket.AF_UNIX) as claim:
        try:
            claim.bind(f"\0tokenbooth-port-{port}")
        except OSError as error:
            raise Conflict(f"Another box has port {port}. Choose another with --port.") from error
        check_port(port, address)
        yield


def check_port(port: int, address: str = "127.0.0.1", setting: str = "--port") -> None:
    """Workers share their port, so they would share it with another box too."""
    _bound(address, port, setting, shared=False).close()


def listen(address: str, port: int) -> socket.socket:
    """One of a group of sockets, among which the kernel spreads new connections."""
    listener = _bound(address, port, "`port` under [gateway]", shared=True)
    # Connections inherit it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.listen(_BACKLOG)
    listener.setblocking(False)
    return listener


def _bound(address: str, port: int, setting: str, *, shared: bool) -> socket.socket:
    made = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
    if made.family == socket.AF_INET6:
        made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    try:
        made.bind((address, port))
    except OSError as error:
        made.close()
        raise Conflict(
            f"Cannot listen on port {port} of {address} ({error.strerror}). "
            f"Stop what is using it, or choose another with {setting}."
        ) from error
    return made
