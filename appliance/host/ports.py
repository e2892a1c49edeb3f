"""TCP ports: whether one is free, and listening on it."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from appliance.errors import Conflict
from appliance.host.network_tuning import NetworkSettings
from appliance.host.settings import Settings

BACKLOG = 4096


class Port:
    """The gateway's, as `up` holds it against another `up` that is not listening yet."""

    def __init__(self, chosen: int | None, settings: Settings) -> None:
        """`chosen` wins over the settings, also after a restart."""
        self._chosen = chosen
        self.number = chosen or settings.gateway.port
        self._claim = _claim(self.number, settings.network.address)

    @contextmanager
    def moving(self, settings: Settings) -> Iterator[int]:
        """Gives the port for these settings, which is ours from then on unless the block fails."""
        if (number := self._chosen or settings.gateway.port) == self.number:
            yield number
            return
        with _claim(number, settings.network.address) as claim:
            yield number
            self._claim.close()
            self.number, self._claim = number, claim.dup()

    def close(self) -> None:
        self._claim.close()


def _claim(port: int, address: str) -> socket.socket:
    """The kernel frees the name when we end."""
    with socket.socket(socket.AF_UNIX) as claim:
        try:
            claim.bind(f"\0tokenbooth-port-{port}")
        except OSError as error:
            raise Conflict(f"Another box has port {port}. Choose another with --port.") from error
        check_port(port, address)
        return claim.dup()


def check_admin_port(network: NetworkSettings) -> None:
    if network.admin_port:
        check_port(network.admin_port, network.admin_address, "`admin_port` under [network]")


def check_port(port: int, address: str = "127.0.0.1", setting: str = "--port") -> None:
    """Workers share their port, so they would share it with another box too."""
    _bound(address, port, setting, shared=False).close()


def shared_socket(address: str, port: int) -> socket.socket:
    """One of a group of sockets, among which the kernel spreads new connections."""
    listener = _bound(address, port, "`port` under [gateway]", shared=True)
    # Connections inherit it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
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
