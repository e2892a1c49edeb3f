"""A full disk holds a pool's starts back only for as long as it lasts."""

import shutil
from unittest.mock import Mock

import pytest

from appliance.fleet.diagnosis import EngineFault
from appliance.fleet.pool_keeper import PoolKeeper
from appliance.fleet.tuning import EngineSettings


@pytest.mark.parametrize(("free", "gives_up"), [(0, False), (2**30, True)])
def test_starts_that_fail_on_a_full_disk_do_not_end_a_pool(monkeypatch, free, gives_up):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Mock(free=free))
    keeper = PoolKeeper(Mock(generation=1), None, Mock(settings=EngineSettings()))
    row, fault = Mock(generation=1, ready_at=None), EngineFault("it ended")
    for now in range(10, 90, 10):
        engine = Mock(row=row, fault=fault, was_aborted=False, launched_at=now - 1)
        keeper.note_failure(now, engine, others_serve=False)
    assert bool(keeper.backoff.gave_up) == gives_up
    assert keeper.backoff.hold(81) == (None if gives_up else "the home folder's disk is full")
    assert keeper.backoff.hold(85) is None
