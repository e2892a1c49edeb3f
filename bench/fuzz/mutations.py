"""Changes JSON as a tree. Changed bytes alone would seldom get past the decoder."""

import json
from collections.abc import Iterator
from random import Random
from typing import Any

_ODD_VALUES: list[Any] = [
    *(None, True, False, 0, -1, 1, 2, 2**31, 2**63, -(2**64), 10**30, 0.5, -0.0, 1e308),
    *("", " ", "\x00", "\ud800", "é" * 300, "\n\ndata: ", "data:image/png;base64,AA", "a" * 5000),
    *([], {}, [[]], [{}], [None], [""], [0], {"": None}, {"type": "text"}, {"Cache-Salt": 1}),
]


def mutate_json(data: bytes, donor: bytes, random: Random) -> bytes | None:
    """None when `data` is not JSON. Pieces of `donor` may be grafted in."""
    try:
        root, grafts = [json.loads(data)], [*_places([json.loads(donor)])]
    except (ValueError, RecursionError):
        return None
    for _ in range(random.randint(1, 3)):
        places = [*_places(root)]
        outer, key = random.choice(places[1:] or places)
        source, source_key = random.choice(grafts)
        graft = json.loads(json.dumps(source[source_key]))
        move = random.randrange(6)
        if move == 0 and outer is not root:
            del outer[key]
        elif move == 1:
            outer[key] = json.loads(json.dumps(random.choice(_ODD_VALUES)))
        elif move == 2:
            outer[key] = [outer[key]] * random.choice([1, 2, 3])
        elif move == 3:
            outer[key] = graft
        elif isinstance(outer, dict):
            outer[str(source_key)] = graft
        elif outer is not root:
            outer.insert(key, graft)
    return json.dumps(root[0], separators=(",", ":")).encode()


def _places(outer: Any) -> Iterator[tuple[Any, Any]]:
    for key, inner in [*(outer.items() if isinstance(outer, dict) else enumerate(outer))]:
        yield outer, key
        if isinstance(inner, dict | list):
            yield from _places(inner)
