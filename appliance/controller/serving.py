"""Serves the admin API: always on its unix socket, and on TCP where the operator has opened it."""

import asyncio
from pathlib import Path

from granian.constants import Interfaces
from granian.log import LogLevels
from granian.server.embed import Server
from litestar import Litestar

from appliance.host.certificates import WATCH_SECONDS, Certificate, CertificateFiles
from appliance.host.home import Home
from appliance.host.lingering import lingering
from appliance.host.network_tuning import NetworkSettings
from appliance.host.ports import check_admin_port

_CALLS_END_SECONDS = 5.0


class AdminServers:
    def __init__(self, app: Litestar, home: Home, network: NetworkSettings) -> None:
        """Raises if the port or the certificate cannot be used."""
        self._app = lingering(app)
        self._socket = home.admin_socket
        self._network = network
        self._files = CertificateFiles.of(home, network) if network.admin_port else None
        self._certificate = self._files.load() if self._files else None
        self._serving: dict[Server, asyncio.Task[None]] = {}
        check_admin_port(network)

    async def run(self) -> None:
        """Until cancelled, or until a server fails."""
        try:
            on_port = self._start(None, self._certificate) if self._network.admin_port else None
            needed = [self._start(self._socket, None)]
            while True:
                tasks = [self._serving[server] for server in (*needed, on_port) if server]
                ended, _ = await asyncio.wait(
                    tasks, timeout=WATCH_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                if ended:
                    return ended.pop().result()
                if on_port and self._files and (renewed := self._files.renewed()):
                    earlier, on_port = on_port, self._start(None, renewed)
                    await asyncio.sleep(WATCH_SECONDS)
                    earlier.stop()  # type: ignore[no-untyped-call]
                    self._certificate = renewed
        finally:
            for server in self._serving:
                server.stop()  # type: ignore[no-untyped-call]
            await asyncio.wait(self._serving.values(), timeout=_CALLS_END_SECONDS)

    def _start(self, socket: Path | None, certificate: Certificate | None) -> Server:
        server = Server(
            self._app,
            uds=socket,
            address=self._network.admin_address,
            port=self._network.admin_port or 0,
            interface=Interfaces.ASGINL,
            websockets=False,
            backlog=1024,
            log_level=LogLevels.error,
            log_dictconfig={"handlers": {}, "formatters": {}, "loggers": {}},
        )
        # The embedded server takes no argument for it.
        server.uds_permissions = 0o600
        if certificate:
            server.ssl_ctx = certificate.for_granian  # type: ignore[assignment]
        self._serving[server] = asyncio.create_task(server.serve())
        return server
