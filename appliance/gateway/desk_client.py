"""A worker's line to the desk. A commit costs as much as three requests, so messages go in
batches.
"""

import asyncio
from collections.abc import Callable
from pathlib import Path

import msgspec

from appliance.billing.charges import Charge
from appliance.gateway import messages
from appliance.gateway.catalog import CatalogUpdate
from appliance.gateway.link import Link
from appliance.protocol.errors import GATEWAY_RESTARTING, ApiError

Notice = messages.Cut | messages.Barred | messages.Unbarred | messages.Retiring | CatalogUpdate
Verdict = messages.Dispatched | messages.Refused

# Of the event loop. A request takes two from its socket to its message.
_QUIET_TURNS, _MOST_TURNS = 3, 12
_ENOUGH = 16
_decode = msgspec.msgpack.Decoder(list[messages.ToWorker]).decode


class DeskClient:
    def __init__(self, on_notice: Callable[[Notice], None], on_lost: Callable[[], None]) -> None:
        self._on_notice = on_notice
        self._on_lost = on_lost
        self._link: Link[messages.ToWorker] = Link(_decode, self._received, self._lost)
        self._outgoing: list[messages.ToDesk] = []
        self._verdicts: dict[str, asyncio.Future[Verdict]] = {}
        self._charges: dict[str, asyncio.Future[Charge | None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._is_due = self.lost = False

    async def connect(self, socket: Path) -> None:
        self._loop = asyncio.get_running_loop()
        await self._loop.create_unix_connection(lambda: self._link, str(socket))

    async def ask(self, message: messages.Admit | messages.Retry) -> Verdict:
        if self.lost:
            raise ApiError(GATEWAY_RESTARTING)
        self._verdicts[message.id] = self._loop.create_future()
        self.send(message)
        try:
            return await self._verdicts[message.id]
        finally:
            del self._verdicts[message.id]

    async def finish(self, message: messages.Finish, patience: float = 0) -> Charge | None:
        """None when the desk died first. The next one settles the request, if it is still open."""
        if self.lost:
            return None
        self._charges[message.id] = self._loop.create_future()
        self.send(message, patience)
        return await self._charges[message.id]

    def send(self, message: messages.ToDesk, patience: float = 0) -> None:
        """For up to `patience` seconds it waits for another message, to share its commit."""
        self._outgoing.append(message)
        if patience:
            self._timer = self._timer or self._loop.call_later(patience, self._flush)
        elif not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._flush_once_quiet, 1, _QUIET_TURNS, _MOST_TURNS)

    def _flush_once_quiet(self, seen: int, quiet_turns: int, turns: int) -> None:
        """Requests that have come already join the batch. None is waited for."""
        if len(self._outgoing) != seen:
            seen, quiet_turns = len(self._outgoing), _QUIET_TURNS
        if quiet_turns and turns and seen < _ENOUGH:
            self._loop.call_soon(self._flush_once_quiet, seen, quiet_turns - 1, turns - 1)
        else:
            self._flush()

    def _flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        batch, self._outgoing, self._timer, self._is_due = self._outgoing, [], None, False
        if batch:
            self._link.send(batch)

    def _received(self, batch: list[messages.ToWorker]) -> None:
        for message in batch:
            if isinstance(message, messages.Settled):
                if not (charge := self._charges.pop(message.id)).done():
                    charge.set_result(message.charge)
            elif isinstance(message, Verdict):
                # A client may have left while its request waited.
                if (verdict := self._verdicts.get(message.id)) and not verdict.done():
                    verdict.set_result(message)
            else:
                self._on_notice(message)

    def _lost(self) -> None:
        self.lost = True
        for charge in self._charges.values():
            if not charge.done():
                charge.set_result(None)
        self._on_lost()
