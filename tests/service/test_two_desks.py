"""During a restart, the new desk counts what the old one has open."""

from contextlib import closing

import pytest

from appliance.gateway import messages
from appliance.gateway.desk.elsewhere import OtherDesks
from appliance.protocol.meter import Counts
from bench.desk_rig import Rig


@pytest.fixture
def rig(tmp_path):
    with closing(Rig(tmp_path, slots=2)) as rig:
        yield rig


def hand_over(rig):
    """Gives a function that has the old desk settle a request."""
    old = rig.desk
    rig.start_desk()

    def finish_at_the_old_desk(request):
        new, rig.desk = rig.desk, old
        rig.finish(request.id, Counts(100, 0, 10))
        rig.desk = new

    return finish_at_the_old_desk


def test_a_stream_at_the_old_desk_takes_up_the_cap_until_the_moment_it_ends(rig):
    key = rig.tenant("acme", "100", streams=1)
    first = rig.admit(key)
    finish = hand_over(rig)
    assert rig.admit(key).fault.status == 429
    finish(first)
    assert isinstance(rig.admit(key), messages.Dispatched)


def test_a_request_waits_for_a_slot_that_the_old_desk_holds(rig):
    key = rig.tenant("acme", "100")
    first, _ = rig.admit(key), rig.admit(key)
    finish = hand_over(rig)
    assert isinstance(waiting := rig.admit(key), str)
    finish(first)
    rig.pass_time(0.3)
    assert [message.id for message in rig.step().to_worker[1]] == [waiting]


def test_without_the_count_both_would_be_exceeded(rig, monkeypatch):
    monkeypatch.setattr(OtherDesks, "recount", lambda *_, **__: None)
    key = rig.tenant("acme", "100", streams=2)
    rig.admit(key), rig.admit(key)
    hand_over(rig)
    assert isinstance(rig.admit(key), messages.Dispatched)
