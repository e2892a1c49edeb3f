"""Whatever happens, in whatever order, each job ends once and nothing is left behind."""

import gc
from collections import Counter
from random import Random

import pytest

from appliance.admission.jobs import Ticket
from appliance.admission.ranking import Ranking
from appliance.admission.tuning import QueueSettings
from tests.support.scheduling import Driver

FAILURES = ["unreachable", "crashed", "busy"]


def act(pool, random, left):
    running = list(pool.running)
    job = random.choice(running) if running else None
    roll = random.random()
    if roll < 0.5:
        tier = random.choice(["shared", "shared", "reserved", "dedicated", "batch", "batch"])
        pool.submit(
            random.randrange(6),
            wait=random.choice([-1, 0, 0.5, 30]),
            decide=random.random() < 0.7,
            tier=tier,
            gives_way=tier == "batch" and random.random() < 0.7,
            weight=random.choice([0.1, 1, 7]),
            prompt_tokens=random.choice([0, 10, 5000, 60_000]),
            output_tokens=random.choice([0, 10, 10**6]),
            sequences=random.choice([1, 1, 1, 9]),
            prefix=bytes([random.randrange(3)]) * 8 * random.randrange(4),
            fingerprint=bytes([random.randrange(5)]),
            engines=random.choice([None, None, None, set(), {1}, {2, 3}]),
        )
    elif roll < 0.62 and job:
        pool.finish(job, random.choice([0, 0, 0, 900]), random.choice([None, None, *FAILURES]))
        left.add(job)
    elif roll < 0.72 and job and job not in pool.aborted:
        pool.retry(job, random.choice(FAILURES))
    elif roll < 0.8 and job:
        pool.progress(job, random.randrange(2000))
    elif roll < 0.84 and pool.jobs:
        job = random.choice(list(pool.jobs)[-20:])
        pool.finish(job, 0)
        left.add(job)
    elif roll < 0.88:
        pool.observe(random.randrange(1, 6), random.randrange(6), 0, random.random())
    elif roll < 0.92:
        pool.configure(
            random.sample(range(1, 6), random.randrange(4)),
            reservations={random.randrange(6): 2},
            can_grow=random.random() < 0.6,
            cold_start_seconds=random.choice([None, 5, 100]),
        )
    else:
        pool.wait(random.choice([0.1, 2, 7]))


@pytest.mark.parametrize("seed", range(12))
def test_the_books_stay_straight(seed):
    random, left = Random(seed), set()
    pool = Driver(engines=2, kv_tokens=50_000, settings=QueueSettings(max_waiting=12))
    for _ in range(1500):
        act(pool, random, left)
        assert pool.scheduler.open_by_engine() == Counter(pool.running.values())
    pool.wait(31)
    left.update(pool.running)
    pool.turn_over(len(pool.running))
    assert left | pool.shed.keys() == pool.jobs.keys()
    load = pool.scheduler.load(pool.now)
    assert (load.running, load.waiting, load.batch_running, load.batch_waiting) == (0, 0, 0, 0)

    # Had any slot, KV space or share leaked, the pool could not now be filled, and evenly.
    pool.wait(10)
    pool.configure([], reservations={}, can_grow=True, cold_start_seconds=None)
    pool.submit_many(6, tenant=100)
    pool.submit_many(6, tenant=101)
    pool.configure([6, 7])
    assert Counter(pool.jobs[job].tenant_id for job in pool.running) == {100: 4, 101: 4}


@pytest.mark.parametrize("seed", range(3))
def test_no_slot_is_free_while_something_waits(seed):
    random, pool = Random(seed), Driver(engines=3, slots=4, reservations={1: 4})
    for _ in range(1000):
        if pool.running and random.random() < 0.48:
            pool.finish(random.choice(list(pool.running)))
        else:
            tier = random.choice(["shared", "batch"])
            pool.submit(random.randrange(4), tier=tier, output_tokens=10**6)
        assert len(pool.running) == 12 or not pool.waiting
        assert max(Counter(pool.running.values()).values(), default=0) <= 4


def test_ended_jobs_are_not_kept():
    pool = Driver()
    pool.submit_many(100)
    pool.turn_over(68)
    assert not any(
        isinstance(each, Ticket) and each.job is pool.jobs.get(each.job.id)
        for each in gc.get_objects()
    )


def test_a_ranking_gives_the_lowest_and_stays_small():
    random, ranking, scores = Random(1), Ranking(), {}
    for _ in range(5000):
        name = random.randrange(20)
        if random.random() < 0.2:
            ranking.discard(name)
            scores.pop(name, None)
        else:
            scores[name] = random.random()
            ranking.put(name, scores[name])
        assert ranking.first() == min(((s, n) for n, s in scores.items()), default=None)
        assert len(ranking._heap) <= 110
