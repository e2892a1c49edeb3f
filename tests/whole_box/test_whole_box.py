"""A few seeds of the whole box, and proof that its checker sees what it is there to see."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from msgspec import structs

from appliance.billing import journal
from appliance.billing.books import Books
from appliance.fleet.planner import Planner
from appliance.fleet.reconciler import Reconciler
from bench.whole_box.__main__ import run_seeds
from bench.whole_box.layouts import empty_home
from bench.whole_box.run import simulate


@pytest.fixture(scope="module")
def run():
    with empty_home() as home:
        yield lambda seed: simulate(seed, home)


def first_violation(run):
    return next(filter(None, (run(seed).violation for seed in range(2, 12))), "none")


def test_seeds_pass_and_meet_every_family_of_event(run):
    met = Counter()
    # Seed 1 is a long one.
    for seed in range(16):
        world = run(seed)
        assert world.violation is None, f"python -m bench.whole_box --replay {seed}"
        met.update(world.tally)
    families = [
        *("ending: completed", "ending: client_left", "ending: engine_failed", "ending: refused"),
        *("record: gateway_died", "request: dispatched in an outage", "event: engine_adopted"),
        *("order: top up", "order: change price", "order: revoke key", "event: rollout_step"),
        *("fault: worker", "fault: desk", "fault: controller", "fault: engine", "fault: GPU"),
    ]
    assert [name for name in families if not any(kind.startswith(name) for kind in met)] == []


def test_a_replay_is_exact_in_another_process_with_other_hashes(run):
    seed = 3
    run(0)
    story = run(seed).told()
    assert story != run(2).told()
    for hash_seed in ("1", "2"):
        replayed = subprocess.run(
            [sys.executable, "-m", "bench.whole_box", "--replay", str(seed)],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            check=True,
        )
        assert replayed.stdout == f"{story}\nSeed {seed} passed.\n"


def leak_holds(monkeypatch):
    settle = Books.settle

    def forgetful(self, request, ending, *rest):
        if ending.outcome != "client_left":
            settle(self, request, ending, *rest)

    monkeypatch.setattr(Books, "settle", forgetful)


def test_a_leaked_hold_is_caught(run, monkeypatch):
    leak_holds(monkeypatch)
    assert "an ended request holds nothing" in first_violation(run)


def test_a_double_settlement_is_caught(run, monkeypatch):
    write_batch = journal.write_batch

    def twice(db, holds=(), checkpoints=(), settlements=()):
        """It leaves one record, and sums that agree with each other."""
        write_batch(db, holds, checkpoints, settlements)
        for again in settlements:
            db.execute("DELETE FROM requests WHERE id = ?", [again[0].id])
            write_batch(db, [again[0]], (), [again])

    monkeypatch.setattr(journal, "write_batch", twice)
    assert "credits - charges = balance - arrears" in first_violation(run)


def test_a_gpu_given_twice_is_caught(run, monkeypatch):
    plan = Planner.plan

    def careless(self, now, view):
        made = plan(self, now, view)
        taken = [engine.gpus for engine in view.engines if engine.state == "ready"]
        starts = [structs.replace(each, gpus=taken[0]) if taken else each for each in made.starts]
        return structs.replace(made, starts=tuple(starts))

    monkeypatch.setattr(Planner, "plan", careless)
    # Or the reconciler's own assertion would stop it first.
    monkeypatch.setattr(Reconciler, "_held_gpus", lambda _: {})
    assert "a GPU holds one engine: [" in first_violation(run)


def test_a_failure_says_how_to_replay_it(monkeypatch, capsys):
    leak_holds(monkeypatch)
    assert not run_seeds(range(2, 6))
    assert "Replay it: python -m bench.whole_box --replay " in capsys.readouterr().out
