"""The loop with real engine processes: starting, draining, failing, rolling and adoption."""

import os
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from appliance import clock
from appliance.controller import fleet_loop
from appliance.errors import Conflict
from appliance.fleet import backoff, reconciler
from appliance.fleet.gpu_orders import (
    HoldTerms,
    ReleaseTerms,
    hold_gpu,
    release_driver,
    uncordon_gpu,
)
from appliance.fleet.gpu_watch import GpuWatch
from appliance.fleet.local_launcher import LocalLauncher
from appliance.fleet.pool_changes import add_pool
from appliance.fleet.pool_orders import NewPool
from appliance.fleet.pool_rows import pool_named
from appliance.simulator import faults
from appliance.simulator.gpus import inject_faults, inject_xid, set_simulated_gpus
from appliance.tenants.audit import Act
from appliance.tenants.standing import Stop, close_tenant
from appliance.tenants.tenants import NewTenant, add_tenant
from tests.support.fleet_rig import ACT, POOL, group_members
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def test_an_engine_is_warmed_with_salted_prompts_and_then_idles_without_a_revision(rig):
    faults.set_start_faults(rig.prepare().folder, record_requests=True)
    rig.change(profile={"context_length": 1024, "max_sequences": 7})
    [engine] = rig.start().wait_for("ready")
    bodies = [request.body for request in faults.received(Path(engine.socket))]
    assert [len(body["prompt"]) for body in bodies[:3]] == [16, 512, 1020]
    assert len({body["cache_salt"] for body in bodies[:4]}) == 4
    assert (engine.slots, engine.kv_tokens) == (7, 524_288)
    wait_for(lambda: rig.pool().cold_start_seconds, "the cold start to be recorded")
    revision = rig.store.revision()
    rig.scrapes(engine, 2)
    assert rig.store.revision() == revision


def test_draining_waits_for_the_gateway_across_a_new_controller_but_not_for_ever(rig):
    rig.prepare(gpus=2).change(min_replicas=2)
    first, second = rig.start().wait_for("ready", 2)
    rig.report()
    rig.change(min_replicas=0, max_replicas=0)
    rig.wait_for("draining", 2)
    rig.scrapes(first, 1)
    assert len(rig.engines("draining")) == 2, "the desk has not seen the revision yet"
    rig.report(open_on=[second])
    wait_for(lambda: rig.state_of(first) == "stopped", "the idle engine to stop")
    assert not group_members(first.pid)
    rig.stop()
    rig.start().scrapes(second, 1)
    assert rig.state_of(second) == "draining"
    rig.stop()
    rig.prepare(gpus=2, drain_seconds=0.1).start()
    wait_for(lambda: rig.state_of(second) == "stopped", "the drain to time out")
    assert len(rig.events("engine_drain_timeout")) == 1


def test_a_crash_loop_ends_failed_with_its_cause_until_the_pool_is_restarted(rig):
    rig.prepare(backoff_seconds=0.1, crash_loop_failures=3)
    faults.set_start_faults(rig.folder, exit_with="out_of_memory")
    rig.start()
    wait_for(lambda: rig.pool().failed, "the pool to give up")
    assert "3 failures in a row: out of memory on its GPU" in rig.pool().trouble
    assert [event.severity for event in rig.events("pool_failed")] == ["alert"]
    wait_for(lambda: not pool_named(rig.store, POOL).can_grow, "the gateway to be told")
    rig.stop()
    faults.set_start_faults(rig.folder)
    rig.store.execute("UPDATE pool_status SET wanted = 99")
    rig.start()
    wait_for(lambda: rig.pool().wanted == 1, "the new controller to look")
    assert rig.pool().failed
    assert len(rig.events("engine_starting")) == 3
    rig.restart()
    rig.wait_for("ready")
    assert not rig.pool().failed


def test_a_start_shows_progress_and_fails_when_its_budget_is_spent(rig):
    faults.set_start_faults(rig.prepare().folder, start_delay=600)
    rig.start()
    wait_for(lambda: [e.detail for e in rig.engines("starting")] == ["loading weights"], "progress")
    [engine] = rig.engines("starting")
    rig.stop()
    rig.prepare(start_seconds=0.5, crash_loop_failures=1).start()
    [failed] = rig.wait_for("failed")
    assert failed.detail.startswith("it was not ready after 0.5 s, and still loading weights")
    wait_for(lambda: not group_members(engine.pid), "its processes to end")


def test_a_wrong_golden_answer_keeps_new_engines_out_and_the_old_one_in(rig):
    [good] = rig.prepare(gpus=2, crash_loop_failures=2).start().wait_for("ready")
    faults.set_start_faults(rig.folder, wrong_answer=True)
    rig.restart(allow_downtime=True)
    wait_for(lambda: rig.pool().failed, "the pool to give up")
    assert "wrong answer to the golden prompt" in rig.pool().trouble
    assert len(rig.events("engine_ready")) == 1
    assert rig.state_of(good) == "ready"
    rig.restart(new_golden=True)
    rig.wait_for("ready", newer_than=good.id)


def test_a_gpu_on_which_a_sound_pool_fails_twice_is_set_aside(rig):
    rig.prepare(gpus=2).start().wait_for("ready")
    faults.set_start_faults(rig.folder, wrong_answer=True)
    rig.change(min_replicas=2)
    [alert] = wait_for(lambda: rig.events("gpu_cordoned"), "the GPU to be set aside")
    assert "failed to start on it" in alert.message
    assert not rig.pool().failed


def test_a_roll_without_a_free_gpu_spares_the_last_engine_unless_told(rig):
    [old] = rig.prepare().start().wait_for("ready")
    rig.change(profile={"max_sequences": 5})
    wait_for(lambda: "--allow-downtime" in (rig.pool().trouble or ""), "the roll to be blocked")
    assert rig.state_of(old) == "ready"
    rig.restart(allow_downtime=True)
    [new] = rig.wait_for("ready", newer_than=old.id)
    assert (new.slots, new.gpus, rig.state_of(old)) == (5, old.gpus, "stopped")


@pytest.mark.parametrize(("gpus", "fewest_ready"), [(3, 2), (2, 1)])
def test_a_roll_surges_where_it_can_and_otherwise_goes_one_by_one(rig, gpus, fewest_ready):
    rig.prepare(gpus).change(min_replicas=2, max_replicas=2)
    rig.start().wait_for("ready", 2)
    rig.restart()
    rig.wait_for("ready", 2, newer_than=2)
    wait_for(lambda: len(rig.events("engine_stopped")) == 2, "the old engines to stop")
    steps = "SELECT kind FROM events WHERE kind IN ('engine_ready', 'engine_draining') ORDER BY id"
    ready, counts = 0, []
    for (kind,) in rig.store.execute(steps):
        counts.append(ready := ready + (1 if kind == "engine_ready" else -1))
    assert min(counts[1:]) == fewest_ready
    assert len(rig.events("engine_starting")) == 4


def test_wider_engines_take_the_place_of_narrow_ones_but_only_where_nvlink_joins_them(rig):
    rig.prepare(gpus=4).change(min_replicas=3)
    set_simulated_gpus(rig.home, 4, domains=[2, 2])
    rig.start().wait_for("ready", 3)
    wait_for(lambda: rig.store.value("SELECT count(*) FROM gpus") == 4, "the inventory")
    with pytest.raises(Conflict, match="NVLink joins at most 2"):
        rig.change(profile={"tensor_parallel": 4})
    rig.change(min_replicas=2, profile={"tensor_parallel": 2})
    wide = rig.wait_for("ready", 2, newer_than=3)
    assert sorted(engine.gpu_indexes for engine in wide) == [(0, 1), (2, 3)]


def test_a_gpu_whose_memory_never_comes_back_is_set_aside_and_not_reused(rig):
    [first] = rig.prepare(gpu_release_seconds=1).start().wait_for("ready")
    inject_faults(rig.home, first.gpus[0], leak=True)
    os.kill(first.pid, signal.SIGKILL)
    [alert] = wait_for(lambda: rig.events("gpu_cordoned"), "the GPU to be set aside")
    assert "not free 1 s after its engine ended" in alert.message
    assert len(rig.events("engine_starting")) == 1
    assert "cordoned" in wait_for(lambda: rig.pool().trouble, "status to say why")


def test_an_xid_of_the_application_restarts_the_engine_on_the_same_gpu(rig):
    [first] = rig.prepare(crash_loop_failures=2).start().wait_for("ready")
    inject_xid(rig.home, first.gpus[0], 31)
    [second] = rig.wait_for("ready", newer_than=first.id)
    assert second.gpus == first.gpus
    assert "Xid 31" in rig.engines("failed")[0].detail
    assert not group_members(first.pid)


def test_a_new_controller_adopts_the_living_buries_the_dead_and_ends_its_orphans(rig):
    rig.prepare(gpus=3).change(min_replicas=3)
    kept, dead, orphan = rig.start().wait_for("ready", 3)
    rig.stop()
    os.kill(os.getsid(dead.pid), signal.SIGKILL)
    wait_for(lambda: not group_members(dead.pid), "the engine to die")
    rig.store.update("engines", dead.id, pid=os.getpid())
    rig.store.update("engines", orphan.id, state="failed")
    rig.start().wait_for("ready", 2, newer_than=orphan.id)
    assert rig.engines("ready")[0].pid == kept.pid
    assert rig.state_of(dead) == "failed"
    assert not group_members(orphan.pid)
    assert len(rig.events("engine_adopted")) == len(rig.events("engine_orphan")) == 1
    assert len(LocalLauncher(rig.home).addresses()) == 3


def test_a_locked_store_delays_the_news_but_not_the_end_of_a_frozen_engine(rig):
    rig.prepare(gpus=2, stall_seconds=2).change(min_replicas=2)
    frozen, sound = rig.start().wait_for("ready", 2)
    with closing(sqlite3.connect(rig.home.store, isolation_level=None)) as intruder:
        intruder.execute("BEGIN IMMEDIATE")
        os.kill(frozen.pid, signal.SIGSTOP)
        wait_for(lambda: not group_members(frozen.pid), "the frozen engine to be ended")
        assert rig.state_of(frozen) == "ready"
    rig.wait_for("ready", newer_than=sound.id)
    assert "did not answer" in rig.engines("failed")[0].detail
    assert len(rig.events("engine_failed")) == 1
    assert len(LocalLauncher(rig.home).addresses()) == 2


def test_a_slow_reader_is_no_stall_but_a_core_that_hung_while_idle_is(rig):
    faults.set_start_faults(rig.prepare(stall_seconds=3).folder, record_requests=True)
    [engine] = rig.start().wait_for("ready")
    rig.report(open_on=[engine])
    wait_for(lambda: len(faults.received(Path(engine.socket))) >= 6, "two probes after warm-up")
    assert rig.state_of(engine) == "ready"
    faults.inject(Path(engine.socket), pause=True)
    [failed] = rig.wait_for("failed")
    assert "made no progress" in failed.detail


def test_a_dedicated_pool_gets_its_gpu_first_and_gives_it_back_when_its_tenant_is_closed(rig):
    add_tenant(rig.prepare().store, ACT, NewTenant(name="acme"))
    add_pool(rig.store, ACT, NewPool(model=POOL, tenant="acme"))
    [first] = rig.start().wait_for("ready")
    close_tenant(rig.store, ACT, "acme", Stop())
    [second] = rig.wait_for("ready", newer_than=first.id)
    assert (first.pool, second.pool) == (f"{POOL}:acme", POOL)


def test_a_smaller_box_ends_the_engines_that_were_left_on_gpus_it_no_longer_has(rig):
    rig.prepare(gpus=4).start().wait_for("ready", 2)
    kept, stranded = rig.engines("ready")
    rig.stop()
    rig.prepare(gpus=1).start()
    wait_for(lambda: rig.state_of(stranded) == "stopped", "the stranded engine to stop")
    assert not group_members(stranded.pid)
    assert [engine.pid for engine in rig.engines("ready")] == [kept.pid]


def test_demand_wakes_a_pool_only_while_its_desk_lives(rig):
    rig.prepare(scaling={"scale_down_seconds": 0}).change(min_replicas=0)
    rig.report(waiting=5, arrivals=5)
    rig.kill_desk()
    rig.start()
    wait_for(lambda: pool_named(rig.store, POOL).can_grow, "the pool to be wakeable")
    assert rig.events("engine_starting") == []
    rig.report(waiting=5, arrivals=5)
    rig.wait_for("ready")


def test_a_scheduled_minimum_starts_engines_that_wait_their_turn_for_memory(rig, monkeypatch):
    monkeypatch.setattr(reconciler, "available_host_bytes", lambda: 0)
    rig.prepare(gpus=2).change(min_replicas=0, schedule=("daily 00:00-24:00 2",))
    faults.set_start_faults(rig.folder, start_delay=600)
    [first] = rig.start().wait_for("starting")
    assert "host memory" in wait_for(lambda: rig.pool().trouble, "status to say why")
    assert "scheduled minimum" in rig.events("engine_starting")[0].message
    faults.set_start_faults(rig.folder)
    rig.restart()
    rig.wait_for("ready", 2, newer_than=first.id)


def test_xids_of_the_application_are_a_crash_loop_from_which_the_pool_returns(rig, monkeypatch):
    [first] = rig.prepare(crash_loop_failures=1).start().wait_for("ready")
    inject_xid(rig.home, first.gpus[0], 31)
    [alert] = wait_for(lambda: rig.events("pool_failed"), "the pool to give up")
    assert "it tries again after 300 s" in alert.message
    monkeypatch.setattr(backoff, "_LONGEST_WAIT", 0)
    rig.wait_for("ready", newer_than=first.id)


def test_an_engine_does_not_serve_on_a_gpu_that_was_cordoned_before_its_check(rig, monkeypatch):
    faults.set_start_faults(rig.prepare().folder, pause=True)
    watch = GpuWatch(rig.home, rig.store, rig.settings)
    monkeypatch.setattr(fleet_loop, "GpuWatch", lambda *_: watch)
    [engine] = rig.start().wait_for("warming")
    wait_for(lambda: rig.store.value("SELECT count(*) FROM gpus"), "the inventory")
    hold_gpu(rig.store, ACT, rig.settings.gpus, "0", "cordoned", HoldTerms())
    wait_for(lambda: watch.standing(engine.gpus[0]) == "cordoned", "the watch to hear of it")
    faults.inject(Path(engine.socket), pause=False)
    [failed] = rig.wait_for("failed")
    assert "cordoned before it passed the check" in failed.detail
    assert rig.events("engine_ready") == []


def test_a_gpu_that_is_uncordoned_under_a_ready_engine_is_checked_again(rig):
    [engine] = rig.prepare().start().wait_for("ready")
    wait_for(lambda: rig.events("gpu_proven"), "the first check")
    hold_gpu(rig.store, ACT, rig.settings.gpus, "0", "cordoned", HoldTerms())
    uncordon_gpu(rig.store, ACT, rig.settings.gpus, "0")
    wait_for(lambda: len(rig.events("gpu_proven")) == 2, "the second check")
    assert rig.state_of(engine) == "ready"


def test_a_warm_up_that_ends_while_the_driver_is_released_waits_for_it(rig):
    faults.set_start_faults(rig.prepare().folder, pause=True)
    [engine] = rig.start().wait_for("warming")
    release_driver(rig.store, Act("tester", clock.now()), ReleaseTerms(3600))
    wait_for(lambda: rig.store.value("SELECT released FROM gpu_source"), "the release")
    faults.inject(Path(engine.socket), pause=False)
    wait_for(lambda: any("driver" in (e.detail or "") for e in rig.engines("warming")), "the wait")
    release_driver(rig.store, Act("tester", clock.now()), ReleaseTerms(0))
    assert [each.id for each in rig.wait_for("ready")] == [engine.id]
