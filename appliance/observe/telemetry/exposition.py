"""`/metrics`, on a listener of its own. Nothing is computed until somebody asks."""

import logging
import socket
import socketserver
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from appliance import clock
from appliance.errors import TokenboothError
from appliance.host.home import Home
from appliance.host.settings import Settings
from appliance.observe.alerts.degraded import degraded_alert
from appliance.observe.desks import is_alive
from appliance.observe.telemetry import engine_series, series
from appliance.observe.telemetry.engine_series import Engine
from appliance.store.database import Store

log = logging.getLogger(__name__)

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class _Made(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def render(home: Home, settings: Settings, now: clock.Micros) -> bytes:
    """A store that cannot be read still gives the one series that says so."""
    families, engines, degraded = [], [], degraded_alert(home) is not None
    try:
        with Store(home.store) as store, store.read():
            families = series.families(
                series.Scrape(store, home, settings, partial(is_alive, home), now)
            )
            pools = series.pool_labels(store)
            serving = store.execute(
                "SELECT id, pool_id, address FROM engines WHERE state IN ('ready', 'draining')"
            )
            engines = [
                Engine(id_, pools[pool], address) for id_, pool, address in serving if address
            ]
    except TokenboothError:
        degraded = True
    with ThreadPoolExecutor(8, "engine-metrics") as threads:
        texts = dict(zip(engines, threads.map(engine_series.fetch, engines), strict=True))
    answered: series.Samples = {(e.pool, str(e.id)): text is not None for e, text in texts.items()}
    families += [
        series.gauge("engine_up", "1 when its series could be fetched.", "pool engine", answered),
        series.gauge("store_degraded", "1 while the store takes no writes.", "", {(): degraded}),
    ]
    theirs = engine_series.merge((engine, text) for engine, text in texts.items() if text)
    return generate_latest(_Made(families)) + theirs.encode()


class Listener(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, home: Home, settings: Settings, port: int) -> None:
        self._render = partial(render, home, settings)
        self._one_at_a_time = threading.Lock()
        host = settings.telemetry.metrics_host
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)

    @property
    def port(self) -> int:
        return int(self.server_address[1])

    def metrics(self) -> bytes:
        with self._one_at_a_time:
            return self._render(clock.now())

    def handle_error(self, request: object, client_address: object) -> None:
        log.warning("A scrape of /metrics failed.", exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    server: Listener
    timeout = 10

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/metrics":
            self.send_error(HTTPStatus.NOT_FOUND, "Only /metrics is here")
            return
        body = self.server.metrics()
        self.send_response(HTTPStatus.OK)
        self.send_header("content-type", _CONTENT_TYPE)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


def listen(home: Home, settings: Settings) -> Listener | None:
    """Metrics are never a reason for a box not to serve."""
    chosen = settings.telemetry
    for port in dict.fromkeys((chosen.metrics_port, 0)):
        try:
            return Listener(home, settings, port)
        except (OSError, TypeError, ValueError) as error:
            cause = getattr(error, "strerror", None) or "that is not an address"
    log.warning("There is no /metrics: cannot listen on %r (%s).", chosen.metrics_host, cause)
    return None
