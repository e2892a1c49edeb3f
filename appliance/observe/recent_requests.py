"""Finds request records by time. They have no index on it, but lie in the order of settlement."""

from bisect import bisect_left

from appliance.clock import Micros
from appliance.store.database import Store


def seqs_between(store: Store, since: Micros, until: Micros) -> range:
    [(first, last)] = store.execute(
        "SELECT (SELECT min(seq) FROM requests), (SELECT max(seq) FROM requests)"
    )
    if first is None:
        return range(0)
    every = range(first, last + 1)

    def settled_at(seq: int) -> Micros:
        query = "SELECT settled_at FROM requests WHERE seq >= ? ORDER BY seq LIMIT 1"
        return int(store.value(query, [seq]))

    start, stop = (bisect_left(every, at, key=settled_at) for at in (since, until + 1))
    return every[start:stop]
