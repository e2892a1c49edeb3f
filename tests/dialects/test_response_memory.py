"""One worker's memory of responses, without a box."""

import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from appliance.protocol.responses.ids import Address, item_address, response_address
from appliance.protocol.responses.memory import Memory, chained

SCOPE, MB = b"scope", 2**20


def keep(memory, stem, asked, outputs, *, now=0, tenant=1, scope=SCOPE):
    begun = memory.begin(now, tenant, scope, stem, chained(scope, asked))
    return begun and memory.finish(now, tenant, stem, outputs)


def recall(memory, stem, item=None, *, now=0, tenant=1, scope=SCOPE):
    return memory.recall(now, tenant, scope, Address(stem, item))


def test_a_conversation_and_each_output_item_are_recalled_only_in_their_scope():
    memory = Memory(MB, MB, 60)
    keep(memory, "r", [b"a", b"b"], [b"c", b"d"])
    assert recall(memory, "r") == [b"a", b"b", b"c", b"d"]
    assert [recall(memory, "r", item) for item in range(3)] == [[b"c"], [b"d"], None]
    assert recall(memory, "r", scope=b"other") is recall(memory, "r", tenant=2) is None


def test_an_unfinished_response_is_not_recalled():
    memory = Memory(MB, MB, 60)
    memory.begin(0, 1, SCOPE, "r", chained(SCOPE, [b"a"]))
    assert recall(memory, "r") is None


def test_a_response_expires_unless_it_is_named():
    memory = Memory(MB, MB, 60)
    for stem in ("named", "idle"):
        keep(memory, stem, [stem.encode()], [b"x"])
    assert recall(memory, "named", now=59)
    assert recall(memory, "idle", now=60) is None
    memory.sweep(60, lambda _: True)
    assert recall(memory, "named", now=118)
    memory.sweep(178, lambda _: True)
    assert memory.size == 0


def test_a_tenant_that_opts_out_is_forgotten_at_the_next_sweep():
    memory = Memory(MB, MB, 60)
    for tenant in (1, 2):
        keep(memory, "r", [b"a"], [b"b"], tenant=tenant)
    memory.sweep(0, lambda tenant: tenant == 2)
    assert [bool(recall(memory, "r", tenant=tenant)) for tenant in (1, 2)] == [False, True]


def test_a_long_conversation_costs_no_more_than_its_length_and_is_counted_in_full():
    memory, turns, history = Memory(100 * MB, 100 * MB, 60), 300, []
    tracemalloc.start()
    for turn in range(turns):
        # As from a client that sends it all again: equal, and not the same objects.
        asked = [bytes(bytearray(step)) for step in history] + [b"%1000d" % turn]
        keep(memory, f"{turn:040}", asked, [b"%1000d" % -turn])
        history = [*asked, b"%1000d" % -turn]
    assert recall(memory, f"{turns - 1:040}") == history
    del history, asked
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used <= memory.size <= 2 * turns * 2000


def test_a_busy_tenant_pushes_out_its_own_and_not_a_modest_one_s():
    memory = Memory(100_000, 90_000, 60)
    keep(memory, "modest", [b"m" * 20_000], [b"x"], tenant=2)
    for turn in range(50):
        assert keep(memory, str(turn), [b"%10000d" % turn], [b"x"])
    assert recall(memory, "modest", tenant=2)
    assert (recall(memory, "0"), bool(recall(memory, "49"))) == (None, True)
    assert not keep(memory, "huge", [b"h" * 90_000], [b"x"])
    assert recall(memory, "49")


STEPS = st.lists(st.sampled_from([b"a", b"b", b"c" * 700]), max_size=5)


@given(st.lists(st.tuples(st.integers(1, 3), STEPS, STEPS.filter(bool), st.booleans())))
def test_in_any_order_it_keeps_its_bounds_recalls_truly_and_leaks_nothing(responses):
    memory, made = Memory(9000, 6000, 60), {}
    for place, (tenant, asked, outputs, fails) in enumerate(responses):
        if fails:
            memory.begin(0, tenant, SCOPE, str(place), chained(SCOPE, asked))
            memory.forget(tenant, str(place))
        else:
            made[str(place), tenant] = asked + outputs
            kept = keep(memory, str(place), asked, outputs, tenant=tenant)
            assert kept == bool(recall(memory, str(place), tenant=tenant))
        assert memory.size <= 9000
    for (stem, tenant), steps in made.items():
        assert recall(memory, stem, tenant=tenant) in (None, steps)
    memory.sweep(60, lambda _: True)
    assert memory.size == 0


def test_an_id_that_is_not_ours_names_no_socket():
    stem = "0" * 32
    assert response_address(f"resp_{stem}1234abcd").worker == "1234abcd"
    for odd in ("resp_1", f"resp_{stem}../admin", f"resp_{stem}1234abcd\n", f"msg_{stem}/../desk0"):
        assert response_address(odd) is item_address(odd) is None
