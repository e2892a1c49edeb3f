"""What `tokenbooth bench` measures, with no peer beside it."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from appliance.benchmark import loads
from appliance.benchmark.figures import Figure
from appliance.benchmark.loads import Load, Subject
from appliance.benchmark.scratch import MODEL, Scratch, scratch_gateway
from appliance.benchmark.servers import allow_many_connections, mock_engine
from appliance.errors import Unavailable
from appliance.host.home import Home
from appliance.observe.desks import live_desks
from appliance.store.database import Store

FULL_BOX_TOKENS_A_SECOND = 150_000
AGENT_TOKENS = 100_000


def cores_for_a_full_box(cpu_us_a_token: float) -> float:
    return FULL_BOX_TOKENS_A_SECOND * cpu_us_a_token / 1e6


def whole_answers(name: str, subject: Subject) -> Figure:
    whole, sent = len(subject.whole), subject.sent
    return Figure(f"whole answers, {name}", f"{whole} of {sent}", "all", whole == sent)


def billed_once(name: str, gateway: Scratch, subject: Subject) -> Figure:
    billed = gateway.billed_tokens()
    right = len(billed.items() & set(subject.whole))
    value = f"{right} of {subject.sent}, in {len(billed)} charges"
    holds = right == subject.sent == len(billed)
    return Figure(f"billed token for token, {name}", value, "all, once", holds)


def survey_scratch(disk: Path | None, streams: int) -> Iterator[Figure]:
    """A gateway of its own, with its store under `disk`, in front of the mock engine."""
    allow_many_connections()
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as sockets,
        tempfile.TemporaryDirectory(prefix="bench-", dir=disk) as home,
        mock_engine(Path(sockets)) as engine,
        scratch_gateway(Path(home), engine.socket) as gateway,
    ):
        subject = Subject(gateway.port, gateway.pid, gateway.key, MODEL)
        yield from _costs(subject, streams)
        direct = Subject(engine.socket, engine.pid, "", MODEL).first_token_ms()
        yield Figure("added first-token ms, p50", f"{subject.first_token_ms() - direct:.2f}")
        refusal = subject.cpu_us_a_refusal(gateway.capped_key, 429)
        yield Figure("CPU µs a refusal", f"{refusal:.0f}")
        calm, beside = subject.gap_p99_ms(0), subject.gap_p99_ms(AGENT_TOKENS)
        yield Figure("p99 gap in ms, alone and beside agents", f"{calm:.1f}, {beside:.1f}")
        yield whole_answers("gateway", subject)
        yield billed_once("gateway", gateway, subject)


def survey_live(home: Home, model: str, key: str, streams: int) -> Iterator[Figure]:
    """The running gateway and its engines. The key's tenant pays."""
    allow_many_connections()
    with Store(home.store) as store:
        desks = live_desks(store, home)
    if not desks:
        raise Unavailable("No gateway is running. Start the box, or leave out --model.")
    url = urlsplit(desks[-1].url)
    if url.scheme != "http" or url.hostname not in ("127.0.0.1", "localhost", "0.0.0.0"):
        raise Unavailable("The load reaches only plain HTTP on loopback. Leave out --model.")
    subject = Subject(url.port or 80, desks[-1].gateway_pid, key, model, is_mocked=False)
    if not (first := subject.drive(Load(1, 1, tokens=1))[0]).whole:
        said = first.body[:300].decode(errors="replace")
        raise Unavailable(f"The first request failed with status {first.status}: {said}")
    yield from _costs(subject, streams)
    yield Figure("first-token ms, p50", f"{subject.first_token_ms():.1f}")
    yield whole_answers("gateway", subject)


def _costs(subject: Subject, streams: int) -> Iterator[Figure]:
    subject.drive(loads.WARM_UP)
    cost = subject.cpu_us_a_token(loads.CROWDED.of(streams))
    yield Figure(f"CPU µs a token, {streams:,} streams", f"{cost:.1f}")
    name = f"cores for {FULL_BOX_TOKENS_A_SECOND:,} tokens a second, extrapolated"
    yield Figure(name, f"{cores_for_a_full_box(cost):.1f}")
    folded = subject.cpu_us_a_token(loads.NOT_STREAMED.of(streams))
    yield Figure("CPU µs a token, not streamed", f"{folded:.1f}")
    yield Figure("CPU µs a short request", f"{subject.cpu_us_a_token(loads.SHORT):.0f}")
