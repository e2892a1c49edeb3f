"""What the whole gateway costs beside nginx, vllm-router and LiteLLM, in turns, on one engine.

    python -m bench.relay [--rounds 3] [--only relays desk start-up] [--json]

Keys, counting, limits, the queue, salts, durable billing and logging are on. It installs the two
Python packages, and needs Linux and nginx.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median

from appliance.benchmark import loads, survey
from appliance.benchmark.client import TlsPort
from appliance.benchmark.figures import Figure, report
from appliance.benchmark.loads import Load, Subject
from appliance.benchmark.mock_engine import GAP_MS
from appliance.benchmark.scratch import MODEL, scratch_gateway
from appliance.benchmark.servers import allow_many_connections, mock_engine
from appliance.gateway.gathering import interval_for
from appliance.gateway.patterns import compiled
from appliance.host.settings import GatewaySettings
from bench import desk_cost, relay_peers, start_up
from bench.relay_nginx import nginx_version
from tests.support.certificates import TLS_SETTINGS, write_certificate

Measures = dict[str, Callable[[], float]]

# What LiteLLM can carry.
_FEW_STREAMS, _FEW_SHORT = Load(10, 10, tokens=200), loads.SHORT._replace(requests=100)
# What a busy gateway asks this engine for.
_INTERVAL = interval_for(GAP_MS / 1000, GatewaySettings().window_ms / 1000)


class Rounds:
    def __init__(self, count: int) -> None:
        self._count = count
        self._values: dict[str, list[float]] = {}

    def run(self, name: str, measures: Measures) -> Figure:
        """The order flips each round."""
        self._values = {who: [] for who in measures}
        for number in range(self._count):
            for who in [*measures][:: -1 if number % 2 else 1]:
                self._values[who].append(measures[who]())
        return Figure(name, "; ".join(f"{who} {_spread(v)}" for who, v in self._values.items()))

    def median(self, who: str) -> float:
        return median(self._values[who])

    def ratio(self, ours: str, theirs: str, most: float | None = None) -> Figure:
        ratios = [a / b for a, b in zip(self._values[ours], self._values[theirs], strict=True)]
        figure = Figure(f"  {ours} ÷ {theirs}", _spread(ratios))
        return (
            figure._replace(target=f"≤ {most:.3g}", holds=median(ratios) <= most)
            if most
            else figure
        )


def _spread(values: list[float]) -> str:
    low, middle, high = (
        f"{v:,.0f}" if v >= 100 else f"{v:#.3g}" for v in (min(values), median(values), max(values))
    )
    return f"{middle} ({low}–{high})"


def _cpu(load: Load, subjects: dict[str, Subject], *names: str) -> Measures:
    return {name: partial(subjects[name].cpu_us_a_token, load) for name in names}


def _tokens(rounds: Rounds, all_: dict[str, Subject]) -> Iterator[Figure]:
    steady = _cpu(loads.STEADY, all_, "gateway", "batching off", "nginx", "vllm-router")
    yield rounds.run("CPU µs a token, 200 streams", steady)
    yield rounds.ratio("batching off", "vllm-router", 1.6)
    peers = "nginx", "vllm-router", "nginx+interval", "vllm-router+interval"
    crowded = _cpu(loads.CROWDED, all_, "gateway", *peers, "with TLS")
    crowded |= _cpu(_FEW_STREAMS, all_, "LiteLLM")
    yield rounds.run("CPU µs a token, 1,000 streams (LiteLLM: 10)", crowded)
    yield rounds.ratio("gateway", "nginx", 1.0)
    yield rounds.ratio("gateway", "LiteLLM", 1 / 40)
    yield rounds.ratio("gateway", "vllm-router")
    yield rounds.ratio("gateway", "nginx+interval", 1.5)
    yield rounds.ratio("gateway", "vllm-router+interval", 1.0)
    cores = survey.cores_for_a_full_box(rounds.median("gateway"))
    yield Figure(
        "cores for 150,000 tokens a second, extrapolated", f"{cores:.1f}", "≤ 3", cores <= 3
    )
    folded = _cpu(loads.NOT_STREAMED, all_, "gateway", "nginx", "vllm-router")
    yield rounds.run("CPU µs a token, 200 requests that are not streamed", folded)


def _requests(rounds: Rounds, all_: dict[str, Subject], capped_key: str) -> Iterator[Figure]:
    ours, engine = all_["gateway"], all_["the engine"]
    short = _cpu(loads.SHORT, all_, "gateway", "vllm-router", "nginx", "with TLS")
    short |= _cpu(_FEW_SHORT, all_, "LiteLLM")
    short["refused"] = partial(ours.cpu_us_a_refusal, capped_key, 429)
    yield rounds.run("CPU µs a short request", short)
    yield rounds.ratio("gateway", "vllm-router", 5)
    yield rounds.ratio("gateway", "LiteLLM", 1 / 40)
    yield rounds.ratio("refused", "gateway", 1 / 4)

    def added(name: str) -> float:
        return all_[name].first_token_ms() - engine.first_token_ms()

    waits = {name: partial(added, name) for name in ("gateway", "nginx", "vllm-router", "LiteLLM")}
    yield rounds.run("added first-token ms, p50", {**waits})
    yield rounds.ratio("gateway", "LiteLLM", 1 / 12)
    for name in ("gateway", "batching off"):
        gap = all_[name].gap_p99_ms
        gaps: Measures = {"alone": partial(gap, 0), "agents": partial(gap, survey.AGENT_TOKENS)}
        yield rounds.run(f"p99 gap in ms of 100 streams, {name}", gaps)
        growth = rounds.median("agents") - rounds.median("alone")
        yield Figure("  growth", f"{growth:.1f} ms", "< 10 ms", growth < 10)


def _beside_peers(folder: Path, rounds: Rounds) -> Iterator[Figure]:
    with ExitStack() as stack:
        start = stack.enter_context
        engine, sparse = start(mock_engine(folder)), start(mock_engine(folder, _INTERVAL))
        (folder / "tls").mkdir(mode=0o700)
        write_certificate(folder / "tls")
        with_tls = f"[network]\n{TLS_SETTINGS}"
        gateways = {
            "with TLS": start(scratch_gateway(folder / "tls", engine.socket, with_tls)),
            "gateway": start(scratch_gateway(folder / "a", engine.socket)),
            "batching off": start(scratch_gateway(folder / "b", engine.socket, "window_ms = 0")),
        }
        subjects = {name: Subject(g.port, g.pid, g.key, MODEL) for name, g in gateways.items()}
        subjects["with TLS"].address = TlsPort(gateways["with TLS"].port)
        subjects["the engine"] = Subject(engine.socket, engine.pid, "", MODEL)
        subjects["nginx"] = start(relay_peers.nginx_peer(folder, engine))
        subjects["nginx+interval"] = start(relay_peers.nginx_peer(folder, sparse))
        subjects["vllm-router"] = start(relay_peers.router_peer(engine))
        subjects["vllm-router+interval"] = start(relay_peers.router_peer(sparse))
        subjects["LiteLLM"] = start(relay_peers.litellm_peer(folder, engine))
        for subject in subjects.values():
            subject.drive(loads.WARM_UP)
        yield from _tokens(rounds, subjects)
        yield from _requests(rounds, subjects, gateways["gateway"].capped_key)
        yield from (survey.whole_answers(name, each) for name, each in subjects.items())
        yield from (survey.billed_once(name, g, subjects[name]) for name, g in gateways.items())


def _open_streams(folder: Path) -> Iterator[Figure]:
    """A stream takes two files, so two workers halve the limit that this needs."""
    with (
        mock_engine(folder) as engine,
        scratch_gateway(folder / "d", engine.socket, workers=2) as gateway,
    ):
        subject = Subject(gateway.port, gateway.pid, gateway.key, MODEL)
        subject.drive(loads.WARM_UP)
        each, together = subject.kb_an_open_stream()
        holds = each <= 64 and together == loads.HELD_OPEN.at_once
        yield Figure("KB an open stream", f"{each:.1f}, of {together:,}", "≤ 64, of 10,000", holds)
        yield survey.whole_answers("open streams", subject)
        yield survey.billed_once("open streams", gateway, subject)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 21), metavar="1..20")
    parser.add_argument("--only", nargs="+", choices=["relays", "open", "desk", "start-up"])
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if allow_many_connections() < 2 * loads.HELD_OPEN.at_once:
        sys.exit("This needs 20,000 open files. Raise the hard limit: ulimit -Hn 65536")
    title = f"Beside {nginx_version()}: median (range) of {arguments.rounds} rounds"
    title += "" if compiled else ", WITHOUT the compiled loop"
    with tempfile.TemporaryDirectory(prefix="relay-") as name:
        folders = (Path(tempfile.mkdtemp(dir=name)) for _ in range(4))
        parts = {
            "relays": _beside_peers(next(folders), Rounds(arguments.rounds)),
            "open": _open_streams(next(folders)),
            "desk": desk_cost.measure(next(folders), 1_000_000),
            "start-up": start_up.measure(next(folders)),
        }
        figures = chain.from_iterable(parts[part] for part in arguments.only or parts)
        return report(title, figures, as_json=arguments.json)


if __name__ == "__main__":
    sys.exit(main())
