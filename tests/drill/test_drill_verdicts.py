"""Each of the drill's verdicts holds on sound evidence, and fails on the fault that it names."""

import pytest
from msgspec.structs import replace

from appliance.isolation.traces import Trace
from bench.drill import box_verdicts, verdicts
from bench.drill.books import Account, FaultNote, Record, Rotation, Sample, Seen, Usage
from bench.drill.box_verdicts import MIB, PROCESS_KINDS
from bench.drill.ledgers import Ledger, StoredLedger

CHAT = "/v1/chat/completions"
# 84 * 1400 + 16 * 260 + 10 * 4400
USAGE = Usage(100, 16, 10, 165_760)
SEEN = Seen(
    route=CHAT,
    model="sim-chat",
    tenant="acme",
    group="acme",
    topic=1,
    streamed=True,
    max_tokens=10,
    request_id="one",
    ending="whole",
    tokens=10,
    usage=USAGE,
)
RECORD = Record("one", "acme", CHAT, 1, None, "completed", USAGE)
LEDGER = Ledger([RECORD], {("acme", "2031-01-01", "sim-chat"): (1, *USAGE)}, {"acme": 834_240})
STORED = StoredLedger(LEDGER, {"acme": Account(834_240, 0, 0)}, 0, None)


def said(verdict):
    return " ".join(verdict.findings)


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ({"accounts": {"acme": Account(834_241, 0, 0)}}, "paid 1000000, was charged 165760"),
        ({"accounts": {"acme": Account(834_240, 0, 1)}}, "held_nano=1"),
        ({"open_requests": 1}, "still open"),
        ({"mismatch": "a total differs"}, "a total differs"),
    ],
)
def test_the_ledger_equation(change, finding):
    credit = {"acme": 10**6}
    assert not said(verdicts.ledger_is_exact(credit, [RECORD], STORED))
    assert finding in said(verdicts.ledger_is_exact(credit, [RECORD], STORED._replace(**change)))


@pytest.mark.parametrize(
    "change",
    [
        {"records": [RECORD._replace(outcome="cut")]},
        {"totals": {}},
        {"totals": dict.fromkeys(LEDGER.totals, (2, *USAGE))},
        {"worth_nano": {"acme": 834_239}},
    ],
)
def test_duckdb_against_the_ledger(change):
    assert not said(verdicts.duckdb_equals_ledger(LEDGER, LEDGER._replace(records=[])))
    assert said(verdicts.duckdb_equals_ledger(LEDGER._replace(**change), LEDGER))


FAILED = replace(SEEN, ending="error", code="engine_failed", usage=None)
OTHER_USAGE = RECORD._replace(usage=Usage(100, 16, 11, 170_160))


@pytest.mark.parametrize(
    ("seen", "records", "finding"),
    [
        (SEEN, [], "not billed"),
        (SEEN, [RECORD, RECORD], "billed 2 times"),
        (SEEN, [RECORD, RECORD._replace(request_id="two")], "never asked for"),
        (SEEN, [RECORD, RECORD._replace(request_id="two", batch_id="b")], "a line that it lacks"),
        (SEEN, [RECORD._replace(tenant="other")], "billed to another"),
        (SEEN, [RECORD._replace(outcome="gateway_died")], "other usage"),
        (SEEN, [RECORD._replace(usage=Usage(100, 0, 10, 184_000))], "other usage"),
        (replace(SEEN, usage=None), [OTHER_USAGE], "other usage"),
        (replace(SEEN, batch_id="b"), [RECORD._replace(batch_id="b")], "list price"),
        (replace(SEEN, ending="left"), [OTHER_USAGE], "more than it asked"),
        (replace(FAILED, tokens=9), [RECORD], "an error kept from it"),
        (
            replace(FAILED, tokens=0),
            [RECORD._replace(usage=Usage(100, 0, 0, 140_000))],
            "an error kept from it",
        ),
    ],
)
def test_a_wrong_charge_is_found(seen, records, finding):
    assert finding in said(verdicts.billed_once_as_seen([seen], records))


@pytest.mark.parametrize(
    "seen",
    [
        SEEN,
        FAILED,
        replace(SEEN, ending="left", tokens=3, usage=None),
        replace(SEEN, ending="cut", request_id="", tokens=0, usage=None),
    ],
)
def test_a_right_charge_passes(seen):
    assert not said(verdicts.billed_once_as_seen([seen], [RECORD]))


def test_a_clean_but_incomplete_stream():
    assert not said(verdicts.clean_streams_are_whole([SEEN, replace(FAILED, tokens=3)]))
    assert "9 of 10" in said(verdicts.clean_streams_are_whole([replace(SEEN, tokens=9)]))
    assert "no terminal" in said(verdicts.clean_streams_are_whole([replace(SEEN, ending="silent")]))


def test_errors_without_a_cause():
    assert not said(verdicts.errors_have_causes([SEEN, FAILED], []))
    assert said(verdicts.errors_have_causes([replace(FAILED, code="internal_error")], []))
    assert said(verdicts.errors_have_causes([replace(SEEN, ending="hung")], []))
    assert said(verdicts.errors_have_causes([], ["a revoked key worked"]))


def caches(*turns, rotations=()):
    """Each is a group, an end user, and the cached tokens. They come a second apart."""
    requests = [
        replace(SEEN, request_id=f"{at}", group=group, user=user, sent_at=at, ended_at=at + 0.1)
        for at, (group, user, _) in enumerate(turns)
    ]
    records = [
        RECORD._replace(request_id=f"{at}", usage=USAGE._replace(cached_tokens=cached))
        for at, (_, _, cached) in enumerate(turns)
    ]
    return verdicts.caches_are_private(requests, records, rotations)


def test_a_hit_across_groups_users_or_a_rotation():
    sound = [("a", "", 0), ("a", "", 16), ("b", "x", 0)]
    assert not said(caches(*sound))
    assert "1 hits inside a group; 1 misses" in caches(*sound).figures
    assert "had not filled" in said(caches(*sound, ("c", "", 16)))
    assert "had not filled" in said(caches(*sound, ("b", "y", 16)))
    assert "had not filled" in said(
        caches(*sound, ("a", "", 16), rotations=[Rotation("a", 2, 2.5)])
    )
    assert not said(caches(*sound, ("a", "", 16), rotations=[Rotation("a", 2, 3.5)]))


def test_isolation_is_not_shown_without_hits_or_without_tries():
    assert "nothing is shown" in said(caches(("a", "", 0), ("a", "", 0), ("b", "", 0)))
    assert "nothing is shown" in said(caches(("a", "", 0), ("a", "", 16)))


def test_a_marker_on_disk():
    assert not said(box_verdicts.no_marker_on_disk([], [], 1))
    assert "a.log" in said(box_verdicts.no_marker_on_disk([Trace("the marker", "a.log")], [], 1))
    assert said(box_verdicts.no_marker_on_disk([], ["damaged.parquet"], 1))
    assert said(box_verdicts.no_marker_on_disk([], [], 0))


def test_a_stray_process():
    running = dict(enumerate(PROCESS_KINDS))
    engines = [PROCESS_KINDS.index("engine")]
    assert not said(box_verdicts.no_stray_process(running, 1, engines, {}))
    assert "2 of 'desk'" in said(
        box_verdicts.no_stray_process(running | {9: "desk"}, 1, engines, {})
    )
    assert "in no row" in said(box_verdicts.no_stray_process(running, 1, [9], {}))
    assert "outlived" in said(box_verdicts.no_stray_process(running, 1, engines, {3: "desk"}))


def samples(desk=lambda at: 0, desk_pid=lambda at: 0):
    """`desk` gives what the desk has added by then, in MiB and in descriptors."""
    return [
        Sample(at, kind, desk_pid(at) * is_desk, (50 + extra) * MIB, 20 + extra)
        for at in range(30)
        for kind in PROCESS_KINDS
        for is_desk in [kind == "desk"]
        for extra in [desk(at) * is_desk]
    ]


@pytest.mark.parametrize("judge", [box_verdicts.memory_is_flat, box_verdicts.descriptors_are_flat])
def test_growth_is_told_from_warming_up_and_a_restart_does_not_hide_it(judge):
    span = (0, 29)
    assert not said(judge(samples(lambda at: min(at, 10) + 99 * (at == 25)), span))
    assert "grew: desk" in said(judge(samples(lambda at: at // 3), span))
    sawtooth = samples(lambda at: at % 10, desk_pid=lambda at: at // 10)
    assert "no desk lived" in said(judge(sawtooth, span))
    assert said(judge([], span))


def test_a_growing_write_ahead_log():
    assert not said(box_verdicts.wal_is_flat([(at, min(at, 4) * MIB) for at in range(20)]))
    assert said(box_verdicts.wal_is_flat([(at, at * MIB) for at in range(20)]))
    assert said(box_verdicts.wal_is_flat([(at, 65 * MIB) for at in range(20)]))
    assert said(box_verdicts.wal_is_flat([]))


def test_a_box_that_does_not_recover():
    assert not said(box_verdicts.box_recovers([], []))
    assert "below its minimum" in said(box_verdicts.box_recovers(["sim-chat"], []))
    assert "does not answer" in said(box_verdicts.box_recovers([], ["sim-embed"]))


def test_a_drill_that_did_too_little():
    notes = [FaultNote(0, "kill", True, ""), FaultNote(1, "fill", False, "")]
    assert not said(box_verdicts.enough_faults(notes, ["kill"], 1))
    assert "only 1" in said(box_verdicts.enough_faults(notes, ["kill"], 2))
    assert "fill was never" in said(box_verdicts.enough_faults(notes, ["kill", "fill"], 1))
    answered, routes = {"GET /v1/files/{}": 5}, ["GET /v1/files/{file_id}"]
    assert not said(box_verdicts.enough_requests(5, 5, answered, routes))
    assert "only 5" in said(box_verdicts.enough_requests(5, 6, answered, routes))
    assert "never" in said(box_verdicts.enough_requests(5, 5, answered, [*routes, "GET /new"]))
