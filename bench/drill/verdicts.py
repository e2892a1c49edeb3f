"""The drill's verdicts on money, streams and caches. Each is a pure function of what was seen."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bench.drill.books import Record, Rotation, Seen, Usage
from bench.drill.ledgers import Ledger, StoredLedger

# Nano-units a thousand tokens, as docs/simulator.md gives them: input, cached input, output.
_CHAT_PRICE = (1_400_000, 260_000, 4_400_000)
_PRICES = {"sim-chat": _CHAT_PRICE, "sim-vision": _CHAT_PRICE, "sim-embed": (20_000, 20_000, 0)}
# What the faults, and the tenants' own limits, are a reason for.
_EXCUSED = {
    *("engine_failed", "engine_stalled", "first_token_timeout", "gateway_restarting"),
    *("pool_busy", "pool_cold", "pool_saturated", "store_unavailable", "stored_item_not_found"),
    *("funds_held", "insufficient_balance", "key_revoked", "rpm_limit"),
}
# A request whose client has gone may still wait in a socket, and reach an engine later.
_LINGERING_SECONDS = 60
# An engine's cache holds more than this much of the drill's traffic.
_STILL_CACHED_SECONDS = 5


class Verdict(NamedTuple):
    claim: str
    # What it rests on.
    figures: str
    findings: list[str]


def ledger_is_exact(
    credit_nano: Mapping[str, int], records: Sequence[Record], stored: StoredLedger
) -> Verdict:
    """The credits are the drill's own count, and the charges are summed record by record."""
    charges = Counter[str]()
    for record in records:
        charges[record.tenant] += record.usage.cost_nano
    findings = [stored.mismatch] if stored.mismatch else []
    if stored.open_requests:
        findings.append(f"{stored.open_requests} requests are still open")
    for tenant, credit in credit_nano.items():
        account = stored.accounts[tenant]
        if credit - charges[tenant] != account.balance_nano - account.arrears_nano:
            findings.append(f"{tenant} paid {credit}, was charged {charges[tenant]}, has {account}")
        if account.held_nano or account.balance_nano < 0:
            findings.append(f"{tenant} is left with {account}")
    figures = f"{len(credit_nano)} tenants were charged {charges.total():,} nano"
    return Verdict("The ledger equation is exact", figures, findings)


def duckdb_equals_ledger(duckdb: Ledger, store: Ledger) -> Verdict:
    findings = _differences(store.totals, duckdb.totals)
    findings += _differences(store.worth_nano, duckdb.worth_nano)
    findings += [f"DuckDB lacks {record}" for record in set(store.records) - set(duckdb.records)]
    figures = (
        f"{len(duckdb.records):,} records, {len(store.totals):,} totals; "
        f"{len(store.records):,} records are still in the store"
    )
    return Verdict("DuckDB equals the ledger", figures, findings)


def _differences(ledger: Mapping[Any, object], duckdb: Mapping[Any, object]) -> list[str]:
    return [
        f"{name}: the ledger has {ledger.get(name)}, and DuckDB {duckdb.get(name)}"
        for name in ledger.keys() | duckdb.keys()
        if ledger.get(name) != duckdb.get(name)
    ]


def billed_once_as_seen(requests: Sequence[Seen], records: Sequence[Record]) -> Verdict:
    """Both ways: each answer has its charge, and each charge has its request."""
    times = Counter(record.request_id for record in records)
    findings = [f"{name} is billed {count} times" for name, count in times.items() if count > 1]
    unclaimed = {record.request_id: record for record in records}
    nameless = Counter[tuple[str, str]]()
    for seen in requests:
        record = unclaimed.pop(seen.request_id, None)
        # A replaced worker that passed a request on, and heard nothing, answers under its own id.
        if not seen.request_id or (record is None and seen.code == "gateway_restarting"):
            nameless[seen.tenant, seen.route] += 1
        if wrong := _wrong_charge(seen, record):
            findings.append(f"{wrong}: {seen}, {record}")
    for record in unclaimed.values():
        if record.batch_id is None:
            nameless[record.tenant, record.endpoint] -= 1
        elif record.usage.cost_nano:
            findings.append(f"a batch was charged for a line that it lacks: {record}")
    findings += [
        f"{tenant} has {-left} records of {route} that it never asked for"
        for (tenant, route), left in nameless.items()
        if left < 0
    ]
    whole = [seen for seen in requests if seen.ending == "whole"]
    figures = (
        f"{len(whole):,} completed, {sum(seen.batch_id is not None for seen in whole):,} of them "
        f"lines of batches; {sum(seen.usage is None for seen in whole):,} streams asked for no "
        f"usage, so only their output is compared; {len(requests) - len(whole):,} ended otherwise"
    )
    return Verdict("Each completed request is billed once, as its client saw", figures, findings)


def _wrong_charge(seen: Seen, record: Record | None) -> str | None:
    if record is None:
        return "not billed" if seen.ending == "whole" else None
    billed = record.usage
    if (record.tenant, record.batch_id) != (seen.tenant, seen.batch_id):
        return "billed to another"
    if billed.cost_nano != _cost(seen, billed):
        return "not at the list price"
    if seen.ending == "whole":
        as_seen = seen.usage in (None, billed) and seen.tokens == billed.completion_tokens
        return None if as_seen and record.outcome == "completed" else "billed for other usage"
    if billed.completion_tokens > seen.max_tokens:
        return "billed for more than it asked"
    # A desk that dies can have charged a checkpoint, or the whole, without a word to the worker.
    if seen.ending == "error" and seen.code != "gateway_restarting":
        is_fair = billed.completion_tokens <= seen.tokens and (seen.tokens or not billed.cost_nano)
        return None if is_fair else "billed for what an error kept from it"
    return None


def _cost(seen: Seen, usage: Usage) -> int:
    counts = usage.prompt_tokens - usage.cached_tokens, usage.cached_tokens, usage.completion_tokens
    exact = sum(count * rate for count, rate in zip(counts, _PRICES[seen.model], strict=True))
    return ((exact // 2 if seen.batch_id else exact) + 500) // 1000


def clean_streams_are_whole(requests: Sequence[Seen]) -> Verdict:
    """The simulated model gives exactly `max_tokens`, so a client knows what it is owed."""
    findings = [
        f"ended with no terminal event or error: {seen}"
        if seen.ending == "silent"
        else f"has {seen.tokens} of {seen.max_tokens} tokens: {seen}"
        for seen in requests
        if seen.ending == "silent" or (seen.ending == "whole" and seen.tokens != seen.max_tokens)
    ]
    endings = Counter(seen.ending for seen in requests if seen.streamed)
    broken = Counter(s.ending for s in requests if s.streamed and s.tokens and s.ending != "whole")
    figures = (
        f"{endings['whole']:,} streams were whole; in mid-stream {broken['error']:,} got an error "
        f"event, {broken['cut']:,} lost their connection and {broken['left']:,} clients left"
    )
    return Verdict("No stream ends cleanly but incomplete", figures, findings)


def errors_have_causes(requests: Sequence[Seen], surprises: Sequence[str]) -> Verdict:
    findings = [*surprises]
    findings += [
        f"{seen.code or 'a hang'}: {seen}"
        for seen in requests
        if seen.ending == "hung" or (seen.ending == "error" and seen.code not in _EXCUSED)
    ]
    codes = Counter(seen.code or seen.ending for seen in requests if seen.ending != "whole")
    figures = ", ".join(f"{count:,} {code}" for code, count in codes.most_common())
    return Verdict("No hang, and no error that the faults do not explain", figures, findings)


def caches_are_private(
    requests: Sequence[Seen], records: Sequence[Record], rotations: Sequence[Rotation]
) -> Verdict:
    """A hit needs a request of the same group, with the same start, under the same salt."""
    billed = {record.request_id: record for record in records}
    topics, rotated = defaultdict(list), defaultdict(list)
    for seen in requests:
        if seen.topic is not None:
            topics[seen.topic].append(seen)
    for rotation in rotations:
        rotated[rotation.group].append(rotation)
    findings, hits, probes, after_rotation = [], 0, 0, 0
    for alike in topics.values():
        for seen in alike:
            if seen.ending != "whole" or not (record := billed.get(seen.request_id)):
                continue
            if any(_may_lend(other, seen, rotated[seen.group]) for other in alike):
                hits += record.usage.cached_tokens > 0
            elif record.usage.cached_tokens:
                findings.append(f"hit a cache that its group had not filled: {seen}, {record}")
            elif lenders := [*_cached_on(record.engine_id, seen.sent_at, alike, billed)]:
                probes += 1
                after_rotation += any(_same_group(other, seen) for other in lenders)
    if not (hits and probes):
        findings.append("nothing is shown without both hits and tries across groups")
    figures = (
        f"{hits:,} hits inside a group; {probes:,} misses of a prefix that the same engine had "
        f"just cached under another salt, {after_rotation:,} of them after a rotation"
    )
    return Verdict("No cache hit across trust groups", figures, findings)


def _same_group(one: Seen, other: Seen) -> bool:
    return (one.group, one.user) == (other.group, other.user)


def _may_lend(lender: Seen, seen: Seen, rotations: Sequence[Rotation]) -> bool:
    if lender is seen or not _same_group(lender, seen) or lender.sent_at > seen.ended_at:
        return False
    salted_by = lender.ended_at + _LINGERING_SECONDS * (lender.ending != "whole")
    return not any(salted_by < r.asked_at and r.confirmed_at < seen.sent_at for r in rotations)


def _cached_on(
    engine_id: int | None, at: float, alike: Sequence[Seen], billed: Mapping[str, Record]
) -> Iterator[Seen]:
    for other in alike:
        record, is_fresh = (
            billed.get(other.request_id),
            0 < at - other.ended_at < _STILL_CACHED_SECONDS,
        )
        if is_fresh and record and (record.outcome, record.engine_id) == ("completed", engine_id):
            yield other
