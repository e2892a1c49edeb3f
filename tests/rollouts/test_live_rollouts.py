"""Rollouts on one simulated box, under load from three tenants."""

import itertools
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from appliance import clock
from appliance.errors import Unavailable
from appliance.registry.simulated_versions import simulated_version
from appliance.registry.versions import add_version, go_live
from appliance.simulator.faults import inject, set_start_faults
from appliance.store.database import Store
from appliance.tenants.audit import Act
from tests.support.box import Box, events
from tests.support.steady_load import SteadyLoad
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# Latency is judged in test_verdicts.py. Here it is that of a machine with other work to do.
SETTINGS = """
[gateway]
workers = 1
[engines]
stall_seconds = 600
crash_loop_failures = 1
[deadlines]
silence_seconds = 600
[rollouts]
hold_seconds = 0
latency_floor_ms = 600000
"""
_numbers = itertools.count()


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with Box(
        tmp_path_factory.mktemp("rollouts"), "sim-chat", "--simulate", 3, settings=SETTINGS
    ) as box:
        yield box
        box.assert_books_balance()
        assert box.run("ledger", "verify").returncode == 0


@pytest.fixture(autouse=True)
def _one_rollout_at_a_time(box):
    box.inject(tokens_per_second=2000)
    yield
    if box.query("SELECT 1 FROM splits"):
        box.admin("POST", "/rollout/abort", {"model": box.model})
    wait_for(lambda: not box.query("SELECT 1 FROM rollouts WHERE spare_id"), "the loser to close")
    closed = """SELECT 1 FROM engines JOIN pools ON pools.id = pool_id
                WHERE ended_at IS NULL AND NOT enabled"""
    wait_for(lambda: not box.query(closed), "the loser's engines to end")


def live_version(box, name, profile=None, **faults):
    new = simulated_version(box.home, box.model, name, profile)
    with Store(box.home.store, wait=30) as store:
        added = add_version(store, Act("test", clock.now()), new)
        go_live(store, Act("test", clock.now()), added.id, override_reason="a test")
    set_start_faults(added.folder, tokens_per_second=2000, **faults)
    return added.label


def status(box):
    [view] = box.admin("GET", "/rollouts")
    return view


def until(box, condition):
    """Waits on the store, since asking the controller fifty times a second would slow it down."""
    latest = f"SELECT 1 FROM rollouts WHERE id = (SELECT max(id) FROM rollouts) AND {condition}"
    wait_for(lambda: box.query(latest), condition, 240)
    box.wait_until_applied()
    return status(box)


def champion(box):
    return box.query("SELECT version FROM offers JOIN models ON id = model_id")[0]["version"]


def served(response):
    assert response.status_code == 200, response.text
    return response.headers["x-model-version"], response.headers["x-rollout-arm"]


@contextmanager
def load(box):
    outcomes = Counter()
    with ExitStack() as stack:
        loads = [
            stack.enter_context(
                SteadyLoad(box.tenant(rpm=10**6), 2, 4, lambda: f"Story {next(_numbers)}")
            )
            for _ in range(3)
        ]
        yield outcomes
    outcomes.update(outcome for each in loads for outcome in each.outcomes)


def test_who_gets_which_version(box):
    old, tenant, eager, careful = champion(box), box.tenant(), box.tenant(), box.tenant()
    challenger = live_version(box, "short", {"context_length": 256})
    box.cli("rollout", "pin", f"{box.model}@{old}", careful.name)
    plan = ["--steps", "0,30,70", "--shadow", "100%", "--manual", "--allow", eager.name]
    box.cli("rollout", "start", challenger, *plan)
    until(box, "step = 1")
    wait_for(lambda: served(eager.chat()) == ("short", "challenger"), "the allowed tenant's turn")

    assert served(tenant.chat()) == (old, "champion")
    [shadow] = wait_for(lambda: box.query("SELECT * FROM requests WHERE arm = 'shadow'"), "one")
    assert (shadow["tenant_id"], shadow["cost_nano"], shadow["outcome"]) == (0, 0, "completed")
    [paid] = tenant.records()
    assert tenant.account()["balance_nano"] == 100 * 10**9 - paid["cost_nano"]

    def on_challenger_at(step):
        box.admin("POST", "/rollout/advance", {"model": box.model, "force": "a test"})
        until(box, f"step = {step}")
        arms = {n: served(tenant.chat(f"Talk {n}"))[1] for n in range(60)}
        return {n for n, arm in arms.items() if arm == "challenger"}

    early, late = on_challenger_at(2), on_challenger_at(3)
    assert set() < early < late < set(range(60))
    inside, outside = min(late), min(set(range(60)) - late)
    for number, arm in ((inside, "challenger"), (outside, "champion")):
        turns = [("user", f"Talk {number}"), ("assistant", "Yes."), ("user", "More.")]
        assert served(tenant.chat(messages=[{"role": r, "content": c} for r, c in turns]))[1] == arm
    named = {served(tenant.chat(f"Talk {n}", {"x-conversation-id": "c"})) for n in range(12)}
    assert len(named) == 1
    assert {served(careful.chat(f"Talk {n}")) for n in range(8)} == {(old, "pinned")}
    assert served(eager.chat("word " * 400)) == (old, "champion")

    answer = tenant.chat(f"Talk {inside}")
    record, view = tenant.records()[-1], status(box)
    [version] = box.query("SELECT version FROM models WHERE id = ?", record["model_id"])
    assert (version["version"], record["arm"]) == served(answer) == ("short", "challenger")
    assert record["rollout_id"] == view["id"]
    assert {each["rollout_id"] for each in eager.records() + careful.records()} == {None}

    score = {"id": answer.json()["id"], "score": 0.5}
    for other in (eager, tenant.another_key()):
        assert other.post("/v1/feedback", score).status_code == 404
    assert box.http.post("/v1/feedback", json=score).status_code == 401
    for bad in ({"score": 2}, {"score": "good"}, {"comment": "x"}, {"id": None}):
        assert tenant.post("/v1/feedback", score | bad).status_code == 400
    assert tenant.post("/v1/feedback", score | {"id": "x" * 5000}).status_code == 413
    assert tenant.post("/v1/feedback", score).json()["data"]["counted"] is True
    uncompared = {"id": careful.chat().json()["id"], "score": 1}
    assert careful.post("/v1/feedback", uncompared).json()["data"]["counted"] is False
    until(box, "json_extract(verdict, '$.comparisons[6].challenger') = 0.5")
    text = box.run("rollout", "status").stdout
    assert f"{old} -> short" in text
    assert "50.00%" in text
    assert [pin["tenant"] for pin in box.cli("rollout", "pins")] == [careful.name]
    box.cli("rollout", "unpin", box.model, careful.name)
    assert box.cli("rollout", "allow", box.model, eager.name, "--remove")["allowed_tenants"] == []
    early = box.run("rollout", "promote", box.model)
    assert (early.returncode, early.stderr.count("\n")) == (1, 1)
    assert "--force REASON" in early.stderr


def test_a_good_challenger_is_promoted_and_taken_back_with_no_stream_cut(box):
    old, tenant = champion(box), box.tenant()
    box.inject(tokens_per_second=400)
    with load(box) as outcomes, tenant.stream(max_tokens=2000) as long_answer:
        # Holds this answer, and no other, part of the way until the flip is over.
        box.inject(pause_after_tokens=50)
        order = {"model": live_version(box, "good"), "steps": [20, 50], "samples": 30}
        box.admin("POST", "/rollouts", order)
        assert until(box, "state != 'running'")["state"] == "promoted"
        wait_for(lambda: served(tenant.chat()) == ("good", "champion"), "the new champion")
        for engine in box.engines() + box.engines("draining"):
            # One that the flip has left idle may stop meanwhile.
            with suppress(Unavailable):
                inject(Path(engine["address"]), pause_after_tokens=None, tokens_per_second=2000)
        assert list(events(long_answer))[-1] == "[DONE]"
        assert served(long_answer) == (old, "champion")
        assert box.cli("rollout", "abort", box.model)["state"] == "rolled_back"
        assert served(tenant.chat()) == (old, "champion")
    assert set(outcomes) == {"whole"}


def test_a_challenger_with_3_percent_errors_is_rolled_back_with_no_stream_cut(box):
    """On a full box, so the challenger's GPU is the champion's."""
    old = champion(box)
    with Store(box.home.store, wait=30) as store:
        store.execute("UPDATE pools SET min_replicas = 3 WHERE name = ?", [box.model])
    wait_for(lambda: len(box.engines()) == 3, "the champion to fill the box")
    box.inject(tokens_per_second=2000)
    box.admin("POST", "/rollouts", {"model": live_version(box, "flaky"), "steps": [33]})
    until(box, "step = 1")
    # Only now, or its warm-up might fail.
    inject(Path(box.engines()[-1]["address"]), fail_share=0.03)
    with load(box) as outcomes:
        ended = until(box, "state != 'running'")
    assert (ended["state"], champion(box)) == ("rolled_back", old)
    assert "errors" in ended["note"]
    assert set(outcomes) == {"whole", 502}
    assert not box.query("SELECT 1 FROM requests WHERE status = 502 AND arm != 'challenger'")
    assert box.query("SELECT 1 FROM events WHERE kind = 'rollout_borrows'")
    wait_for(lambda: status(box)["pools"][0]["ready"] == 3, "the champion to have its GPU back")


def test_a_replacement_that_cannot_start_is_reverted(box):
    old, tenant = champion(box), box.tenant()
    box.cli("rollout", "start", live_version(box, "huge", exit_with="out_of_memory"), "--replace")
    ended = until(box, "state != 'running'")
    assert ended["state"] == "rolled_back"
    assert "memory" in ended["note"]
    wait_for(lambda: tenant.chat().is_success, "the champion to be back")
    assert served(tenant.chat()) == (old, "champion")
