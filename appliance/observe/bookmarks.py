"""How far a reader of the records has come. Saved with what it made of them, it is exact."""

from typing import TypeVar

import msgspec

from appliance.store.database import Store

Place = TypeVar("Place")


def load(store: Store, reader: str, shape: type[Place]) -> Place | None:
    place = store.value("SELECT place FROM bookmarks WHERE reader = ?", [reader])
    return None if place is None else msgspec.json.decode(place, type=shape)


def save(store: Store, reader: str, place: object) -> None:
    text = msgspec.json.encode(place).decode()
    store.execute("REPLACE INTO bookmarks (reader, place) VALUES (?, ?)", [reader, text])
