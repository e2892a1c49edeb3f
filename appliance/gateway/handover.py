"""How a gateway passes its listening sockets to the next, so that the port is never closed.

The newcomer connects to the `gateway` socket and is sent copies of them. Once its workers accept,
it says `retire`. If it hangs up instead, nothing has changed. Releases on both sides of an upgrade
speak this, so it must stay as it is.
"""

import contextlib
import ipaddress
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

from appliance.errors import Unavailable
from appliance.host.home import Home
from appliance.host.ports import shared_socket

_RETIRE = b"retire"
_MOST_SOCKETS = 253
_ANSWER_SECONDS = 30.0


def _path(home: Home) -> str:
    return str(home.sockets / "gateway")


def url_file(home: Home) -> Path:
    """Holds the URL of the newest gateway."""
    return home.run / "gateway.url"


class Predecessor:
    """The gateway that serves now, if there is one."""

    def __init__(self, home: Home) -> None:
        self._line = socket.socket(socket.AF_UNIX)
        self._line.settimeout(_ANSWER_SECONDS)
        self._offered: list[socket.socket] = []
        try:
            with contextlib.suppress(FileNotFoundError, ConnectionError):
                self._line.connect(_path(home))
                _, descriptors, _, _ = socket.recv_fds(self._line, 1, _MOST_SOCKETS)
                self._offered = [socket.socket(fileno=each) for each in descriptors]
        except TimeoutError as error:
            raise Unavailable("The running gateway does not answer. Stop it first.") from error

    def listeners(self, address: str, port: int, count: int) -> list[socket.socket]:
        """Its own where they fit. The others do not listen yet: nobody would accept."""
        wanted, kept = (ipaddress.ip_address(address), port), list[socket.socket]()
        for each in self._offered:
            host, its_port, *_ = each.getsockname()
            if (ipaddress.ip_address(host), its_port) == wanted and len(kept) < count:
                each.set_inheritable(False)
                kept.append(each)
            else:
                each.close()
        return kept + [shared_socket(address, port) for _ in range(count - len(kept))]

    def retire(self) -> None:
        with contextlib.suppress(OSError):
            self._line.sendall(_RETIRE)
        self.close()

    def close(self) -> None:
        self._line.close()


class Offer:
    def __init__(self, home: Home) -> None:
        Path(_path(home)).unlink(missing_ok=True)
        self._door = socket.socket(socket.AF_UNIX)
        self._door.bind(_path(home))
        self._door.listen()

    def wait(self, listeners: Sequence[socket.socket], taken: Callable[[], None]) -> None:
        """Blocks until a successor has taken over, or the offer is withdrawn."""
        with contextlib.suppress(OSError):
            while True:
                line, _ = self._door.accept()
                with line, contextlib.suppress(OSError):
                    socket.send_fds(line, [b"."], [each.fileno() for each in listeners])
                    if line.recv(len(_RETIRE)) == _RETIRE:
                        return taken()

    def withdraw(self) -> None:
        with contextlib.suppress(OSError):
            self._door.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._door.close()
