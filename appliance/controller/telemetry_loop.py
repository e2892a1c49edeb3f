"""Serves `/metrics` and sends spans, for as long as the controller lives."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from typing import NoReturn

from appliance.controller.backend import Backend
from appliance.controller.kept_store import KeptStore
from appliance.controller.rounds import surviving
from appliance.observe.telemetry import address
from appliance.observe.telemetry.exposition import listen

log = logging.getLogger(__name__)

_SPAN_SECONDS = 1.0


async def run_telemetry(backend: Backend) -> NoReturn:
    with _serving_metrics(backend):
        if backend.settings.telemetry.traces_url:
            await _send_spans(backend)
        while True:
            await asyncio.Event().wait()


@contextlib.contextmanager
def _serving_metrics(backend: Backend) -> Iterator[None]:
    home, chosen, loop = backend.home, backend.settings.telemetry, asyncio.get_running_loop()
    with contextlib.suppress(OSError):
        address.address_file(home).unlink()
    if not (listener := chosen.metrics and listen(home, backend.settings)):
        yield
        return
    if chosen.metrics_port not in (0, listener.port):
        log.info("Port %d is taken, so /metrics is on %d.", chosen.metrics_port, listener.port)
    with contextlib.suppress(OSError):
        address.publish(home, chosen.metrics_host, listener.port)
    # The loop only accepts. Each scrape is answered on a thread of its own.
    listener.timeout = 0
    listener.socket.setblocking(False)
    loop.add_reader(listener, listener.handle_request)
    try:
        yield
    finally:
        loop.remove_reader(listener)
        listener.server_close()
        with contextlib.suppress(OSError):
            address.address_file(home).unlink()


async def _send_spans(backend: Backend) -> None:
    try:
        from appliance.observe.telemetry.tracing import Tracer
    except ImportError:
        log.warning("No spans are sent: `traces_url` needs `pip install 'tokenbooth[otel]'`.")
        return
    kept, tracer = KeptStore(backend.home, "spans"), Tracer(backend.settings.telemetry)
    while True:
        is_behind = False
        with surviving("spans"):
            is_behind = await kept.run(tracer.send)
        await asyncio.sleep(0 if is_behind else _SPAN_SECONDS)
