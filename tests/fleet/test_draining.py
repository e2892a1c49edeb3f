from appliance.host.locks import Lock
from appliance.observe.desks import desk_lock_name, is_drained


def test_no_engine_is_drained_while_a_live_desk_has_yet_to_report(home, store):
    """A desk that starts while the store fails serves before it can write its row."""
    with Lock.wait(home.lock(desk_lock_name("new"))):
        assert not is_drained(store, home, engine_id=1, draining_revision=5)
        times = {"started_at": 1, "seen_at": 1}
        store.insert("desks", id="new", pid=1, gateway_pid=1, url="", applied_revision=5, **times)
        assert is_drained(store, home, engine_id=1, draining_revision=5)


def test_the_lock_that_a_dead_desk_left_holds_no_drain_up(home, store):
    Lock.wait(home.lock(desk_lock_name("dead"))).release()
    assert is_drained(store, home, engine_id=1, draining_revision=5)
