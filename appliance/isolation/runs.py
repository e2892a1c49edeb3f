"""The measurement behind `prove`. An operator orders it, and the gateway makes it: the two meet
only in the store."""

import hashlib
import secrets
from datetime import datetime
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from appliance import clock
from appliance.clock import Micros
from appliance.errors import Conflict, NotFound
from appliance.store.database import Store
from appliance.tenants import audit
from appliance.tenants.audit import Act

WAITING = "Waiting for the gateway"


class Order(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    # Of each kind, for each engine.
    samples: Annotated[int, Meta(ge=5, le=1000)] = 100
    # Roughly. None: what suits the engine's device.
    prompt_tokens: Annotated[int, Meta(ge=32, le=32_768)] | None = None


class Series(Struct, kw_only=True):
    first_token_ms: list[float] = []
    cached_tokens: list[int] = []


class Errands(Struct, frozen=True, kw_only=True):
    """The requests that carried the markers."""

    # How each ended.
    statuses: dict[str, int]
    # Written backwards, so that the search does not find it here.
    answer_reversed: str


class Measured(Struct, kw_only=True):
    engine_id: int
    prompt_tokens: int = 0
    # A new prompt; the same again in its group; and the same in another group.
    fresh: Series = msgspec.field(default_factory=Series)
    same: Series = msgspec.field(default_factory=Series)
    cross: Series = msgspec.field(default_factory=Series)
    errands: Errands | None = None
    # Why it stopped short.
    trouble: str | None = None


class Run(Struct, frozen=True, kw_only=True):
    id: int
    order: Order
    seed: str
    progress: str
    started_at: datetime
    ended: bool
    # None until it ends, and for one that was cancelled.
    results: list[Measured] | None

    def marker(self, use: str) -> str:
        return "mark" + hashlib.sha256(f"{self.seed}|{use}".encode()).hexdigest()[:20]

    @property
    def marked_generation(self) -> int:
        """Of the canary's group, in the requests that carry the markers."""
        return int(self.seed[:12], 16)


def start(store: Store, act: Act, order: Order) -> Run:
    """It replaces an unfinished one, whose command may have been killed."""
    with store.write():
        if store.value("SELECT maintenance_at FROM box") is not None:
            raise Conflict("The box is in maintenance, and takes no requests. Resume it first.")
        store.execute("DELETE FROM proof_runs")
        run_id = store.insert(
            "proof_runs",
            asked=msgspec.json.encode(order).decode(),
            seed=secrets.token_hex(16),
            progress=WAITING,
            started_at=act.at,
        )
        audit.record(store, act, "isolation.prove", "box", None, order)
        return get(store, run_id)


def get(store: Store, run_id: int) -> Run:
    sql = "SELECT asked, seed, progress, started_at, ended_at, results FROM proof_runs WHERE id = ?"
    for asked, seed, progress, at, ended_at, results in store.execute(sql, [run_id]).fetchall():
        return Run(
            id=run_id,
            order=msgspec.json.decode(asked, type=Order),
            seed=seed,
            progress=progress,
            started_at=clock.to_datetime(at),
            ended=ended_at is not None,
            results=results and msgspec.json.decode(results, type=list[Measured]),
        )
    raise NotFound(f"Measurement {run_id} is gone: a later `tokenbooth prove` has replaced it.")


def unfinished(store: Store) -> Run | None:
    with store.read():
        run_id = store.value("SELECT id FROM proof_runs WHERE ended_at IS NULL")
        return None if run_id is None else get(store, run_id)


def tell(store: Store, run_id: int, progress: str) -> bool:
    """Whether the run is still wanted."""
    sql = "UPDATE proof_runs SET progress = ? WHERE id = ? AND ended_at IS NULL"
    return store.execute(sql, [progress, run_id]).rowcount > 0


def end(store: Store, run_id: int, results: list[Measured] | None, now: Micros) -> None:
    stored = None if results is None else msgspec.json.encode(results).decode()
    sql = "UPDATE proof_runs SET results = ?, ended_at = ? WHERE id = ? AND ended_at IS NULL"
    store.execute(sql, [stored, now, run_id])
