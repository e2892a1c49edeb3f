"""Lines of batches take what is spare, and are no demand."""

from collections import Counter

import pytest

from appliance.admission.load import PoolLoad
from appliance.fleet.plan_types import EngineFacts, EngineReading, PoolFacts
from appliance.fleet.scaling_demand import Observer
from bench.batch_impact import in_virtual_time
from bench.batch_model import Work
from tests.support.planned_box import PlannedBox, gpus, pool
from tests.support.scheduling import Driver

LINE = {"tier": "batch", "gives_way": True, "wait": 1800}


@pytest.mark.parametrize(("slots", "taken"), [(64, 57), (20, 18), (4, 3), (1, 1)])
def test_a_tenth_of_each_engines_slots_stays_free(slots, taken):
    pool = Driver(engines=2, slots=slots)
    pool.submit_many(200, **LINE)
    assert Counter(pool.running.values()) == {1: taken, 2: taken}


def test_a_tenth_of_the_cache_stays_free_and_an_outsize_line_gets_an_idle_engine():
    pool = Driver(slots=20, kv_tokens=10_000)
    lines = pool.submit_many(10, prompt_tokens=1900, **LINE)
    assert len(pool.running) == 4
    outsize = pool.submit(sequences=30, **LINE)
    for job in lines:
        pool.finish(job)
    assert [*pool.running] == [outsize]


def test_the_newest_lines_give_way_and_live_work_is_neither_queued_nor_shed():
    pool = Driver(slots=20)
    lines = pool.submit_many(30, **LINE)
    pool.submit_many(2, tenant=2)
    assert pool.aborted == []
    live = [pool.submit(2, may_queue=False), pool.submit(2, sequences=3)]
    assert pool.aborted == lines[17:13:-1]
    assert set(live) <= set(pool.running)
    assert (pool.shed, pool.waiting) == ({}, 0)
    assert pool.scheduler.open_by_engine() == {1: len(pool.running)}


def test_a_job_that_needs_one_engine_makes_room_on_that_one():
    pool = Driver(engines=2, slots=10)
    pool.submit_many(18, **LINE)
    live = pool.submit_many(2, tenant=2, engines={2})
    assert [pool.running[job] for job in [*live, *pool.aborted]] == [2, 2, 2]


def test_tenants_share_the_spare_slots_by_weight():
    pool = Driver(slots=20)
    pool.submit_many(100, tenant=1, **LINE)
    pool.submit_many(100, tenant=2, weight=2, **LINE)
    pool.turn_over(30)
    assert Counter(pool.jobs[job].tenant_id for job in pool.running) == {1: 6, 2: 12}


def test_lines_are_paced_only_beside_live_work():
    pool = Driver(slots=64)
    pool.finish(pool.submit())
    pool.submit_many(20, prompt_tokens=1000, **LINE)
    assert pool.running == {}
    pool.wait(0.03)
    assert len(pool.running) == 1
    pool.wait(0.3)
    assert len(pool.running) == 2
    pool.wait(60)
    assert len(pool.running) == 20


def test_lines_are_in_no_figure_of_demand():
    pool = Driver(slots=10)
    pool.submit_many(20, **LINE | {"wait": 5})
    pool.turn_over()
    pool.wait(6)
    assert len(pool.shed) == 10
    load = pool.scheduler.load(pool.now)
    nothing = {"running": 0, "waiting": 0, "arrivals": 0, "shed": 0, "service_seconds": None}
    assert load == PoolLoad(
        **nothing, slots=10, kv_use=None, batch_running=9, batch_in_readings=True
    )

    facts = PoolFacts(
        id=1, name="chat", min_replicas=0, max_replicas=8, slots=10, loads={"d": load}
    )
    reading = EngineReading(running=8, waiting=1, kv_use=0.95)
    engine = EngineFacts(id=1, pool_id=1, state="ready", reading=reading)
    seen = Observer().observe(facts, [engine], 0)
    assert (seen.running, seen.waiting, seen.kv_use, seen.has_batch_work) == (0, 0, None, True)


def test_a_line_waits_out_a_cold_start_but_not_a_pool_that_cannot_start():
    pool = Driver(engines=0, can_grow=True, cold_start_seconds=3000)
    waiting = pool.submit(**LINE)
    assert pool.shed == {}
    pool.configure([], can_grow=False)
    assert pool.shed[waiting].reason == "cold"


def test_a_batch_wakes_one_engine_which_live_demand_may_take():
    box = PlannedBox(gpus(2), pool("night"), pool("day"))
    box.batch_lines["night"] = 5000
    assert box.run(1200).sizes() == {"night": 1, "day": 0}
    assert box.started == [("night", "a batch has work for it")]
    box.need(day=2)
    assert box.run(600).sizes() == {"night": 0, "day": 2}
    box.need(day=0)
    assert box.run(1800).sizes() == {"night": 1, "day": 0}
    box.batch_lines.clear()
    assert box.run(1800).sizes() == {"night": 0, "day": 0}


@pytest.mark.parametrize("live_prompt", [30, 800])
def test_a_full_batch_raises_live_p99_by_under_a_fifth(live_prompt):
    figures = [*in_virtual_time(Work(live_prompt=live_prompt), 2, 60)]
    assert [figure for figure in figures if figure.holds is False] == []
