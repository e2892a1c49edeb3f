from array import array
from collections import Counter

from appliance.admission.prefixes import BLOCK_TOKENS, HASH_BYTES, MAX_BLOCKS, prefix_hashes
from appliance.admission.routing import PrefixIndex
from tests.support.scheduling import Driver


def prompt(*blocks, key=b"secret"):
    tokens = [block for block in blocks for _ in range(BLOCK_TOKENS)]
    return {"prefix": prefix_hashes(tokens, key), "prompt_tokens": len(tokens)}


def test_hashes_cover_whole_blocks_and_all_that_came_before():
    tokens = list(range(3 * BLOCK_TOKENS))
    hashes = prefix_hashes(tokens, b"k")
    assert len(hashes) == 3 * HASH_BYTES
    assert prefix_hashes(tokens[:-1], b"k") == hashes[: 2 * HASH_BYTES]
    assert {prefix_hashes(array(kind, tokens), b"k") for kind in "qI"} == {hashes}
    assert prefix_hashes(tokens[: BLOCK_TOKENS - 1], b"k") == b""
    for other in (prefix_hashes([7, *tokens[1:]], b"k"), prefix_hashes(tokens, b"k" * 100)):
        assert not set(array("Q", other)) & set(array("Q", hashes))
    assert len(prefix_hashes([1] * 200_000, b"k")) == MAX_BLOCKS * HASH_BYTES


def test_the_index_is_bounded_and_forgets_a_prompt_from_its_end():
    index = PrefixIndex(kv_tokens=6 * BLOCK_TOKENS)
    old, new = [1, 2, 3, 4], [5, 6, 7, 8]
    index.record(old, 0)
    index.record(new, 0)
    assert (index.match(old), index.match(new), index.match([9])) == (2, 4, 0)
    index.record(old, 2)
    assert (index.match(old), index.match(new)) == (4, 2)


def test_conversations_under_one_key_are_spread_and_each_stays_on_its_engine():
    pool = Driver(engines=4, slots=64)
    homes = {n: pool.running[pool.submit(**prompt(n, n))] for n in range(16)}
    assert set(Counter(homes.values()).values()) == {4}
    for n in (5, 15, 2, 8, 9, 0):
        assert pool.running[pool.submit(**prompt(n, n, 99))] == homes[n]


def test_the_opening_that_every_request_shares_draws_nothing_to_its_engine():
    pool = Driver(engines=1, slots=64)
    for n in range(1, 11):
        pool.submit(**prompt(0, n))
    pool.configure([1, 2])
    for _ in range(8):
        assert pool.running[pool.submit(tenant=1)] == 2
    assert pool.running[pool.submit(**prompt(0, 50))] == 2
    assert pool.running[pool.submit(**prompt(0, 3, 51))] == 1


def test_a_hot_prefix_spills_over_at_the_load_bound():
    pool = Driver(engines=4, slots=64)
    for n in range(40):
        pool.submit(**prompt(1, 1))
        pool.submit(2, **prompt(n, key=b"other"))
        pool.submit(**prompt(1, 1))
        pool.submit(**prompt(100 + n))
        loads = Counter(pool.running.values()).values()
        assert max(loads) <= max(1.5 * sum(loads) / 4, sum(loads) / 4 + 2) + 1


def test_a_quiet_group_keeps_its_engine_as_others_come_and_go():
    def homes(engine_ids):
        pool = Driver(engines=0)
        pool.configure(engine_ids)
        for tenant in range(200):
            pool.finish(pool.submit(tenant))
        return [dispatch.engine_id for dispatch in pool.dispatches]

    before, after = homes([1, 2, 3, 4]), homes([4, 2, 1])
    assert all(30 <= groups <= 70 for groups in Counter(before).values())
    assert all(old in (new, 3) for old, new in zip(before, after, strict=True))
