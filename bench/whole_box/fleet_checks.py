"""The fleet's invariants: the machine as it really is, beside what raw SQL says of it."""

import json

from appliance.host.settings import Settings
from bench.whole_box.calls import Call
from bench.whole_box.disk import Disk
from bench.whole_box.layouts import Layout
from bench.whole_box.machine import Machine, Process
from bench.whole_box.world import World

_LIVE = """SELECT address, state, gpus FROM engines
           WHERE state IN ('starting', 'warming', 'ready', 'draining')"""
_POOLS = """
    SELECT pools.name, min_replicas, max_replicas, tenant_id,
        model_id IN (SELECT model_id FROM offers),
        (SELECT count(*) FROM engines e
         WHERE pool_id = pools.id AND state = 'ready' AND e.generation = pools.generation)
    FROM pools WHERE enabled"""
_CORDONED_AT = """
    SELECT max(at) FROM gpus, events
    WHERE uuid = ? AND standing IN ('cordoned', 'evacuate')
        AND subject = ? AND kind IN ('gpu_cordoned', 'gpu_drained')"""
# For the watch to learn of an operator's cordon.
_NOTICE_SECONDS = 5.0
_LEFTOVERS = {
    "a rollout goes on": "SELECT 1 FROM rollouts WHERE state = 'running' OR spare_id",
    "traffic is still split": "SELECT 1 FROM splits",
    "a GPU is still out of use": "SELECT 1 FROM gpus WHERE standing IN ('cordoned', 'evacuate')",
    "a dead desk is still listed": "SELECT 1 FROM desks LIMIT 1 OFFSET 1",
    "an engine is of an old generation": """
        SELECT 1 FROM engines e JOIN pools p ON p.id = pool_id
        WHERE state = 'ready' AND (e.generation != p.generation OR NOT enabled)""",
}


class FleetChecker:
    def __init__(
        self, world: World, disk: Disk, machine: Machine, layout: Layout, settings: Settings
    ) -> None:
        self._world, self._disk, self._machine, self._settings = world, disk, machine, settings
        # What the operator last asked of each model's shared pool.
        self.minimums = dict(layout.minimums)
        self.controller_frozen_until = 0.0
        self._states: dict[str, str] = {}
        self._was_ready: set[str] = set()
        self._draining_since: dict[str, float] = {}
        self._calls_on: dict[str, Call] = {}

    def look(self) -> None:
        """After every commit that raised the revision."""
        rows = self._disk.raw.execute(_LIVE).fetchall()
        taken = [uuid for *_, gpus in rows for uuid in json.loads(gpus)]
        self._world.require(len(taken) == len({*taken}), "a GPU holds one engine", rows)
        self._states = {address: state for address, state, _ in rows}
        for address, state in self._states.items():
            if state == "ready" and address not in self._was_ready:
                self._was_ready.add(address)
                self._judge_new_engine(self._machine.find(address))
            elif state == "draining":
                self._draining_since.setdefault(address, self._world.now)

    def launching(self, process: Process) -> None:
        require, machine, address = self._world.require, self._machine, process.address
        others = [other.address for card in process.cards for other in machine.on(card)]
        require(not others, "a GPU holds one engine", address, others)
        require(address not in machine.processes, "an address is never reused", address)
        require(address in self._states, "an engine's row comes before its process", address)
        domains = {card.gpu.domain for card in process.cards}
        is_whole = len(process.cards) == process.pool.profile.tensor_parallel
        require(is_whole and len(domains) == 1, "an engine gets its GPUs in one domain", address)
        now, since = self._world.now, self._world.now - _NOTICE_SECONDS
        if self.controller_frozen_until < since and self._disk.worked(since, now):
            for gpu in (card.gpu for card in process.cards):
                [(at,)] = self._disk.raw.execute(_CORDONED_AT, [gpu.uuid, f"gpu {gpu.index}"])
                is_recent = at is None or self._world.wall() - at < _NOTICE_SECONDS * 10**6
                require(is_recent, "a cordoned GPU takes no engine", address, gpu.uuid)

    def ending(self, process: Process, *, gracefully: bool) -> None:
        world, address = self._world, process.address
        if not process.is_alive or process.was_frozen:
            return
        if not gracefully and any(card.is_suspect for card in process.cards):
            return
        if not gracefully and process.golden_answer not in (None, self._golden_for(process)):
            return
        world.require(gracefully, "a sound engine is not killed", address)
        drained_for = world.now - self._draining_since.get(address, world.now)
        if process.streams and drained_for < self._settings.engines.drain_seconds - 1:
            world.require(False, "an engine drains before it stops", address, [*process.streams])

    def reached(self, call: Call, engine: Process) -> None:
        require, pool, terms = self._world.require, engine.pool, call.customer.terms
        facts = engine.address, call
        require(pool.model_id == call.version_id, "a model is never swapped", *facts)
        require(pool.model == call.model, "a model is never swapped", *facts)
        require(engine.address in self._was_ready, "only an engine that was ready serves", *facts)
        owner = call.customer.id if terms.tier == "dedicated" else None
        require(pool.tenant_id == owner, "a dedicated pool is its tenant's alone", *facts)
        self._calls_on[call.id] = call
        live = self._live_on(engine)
        # Each of two desks may give the same free slot to a request from its own queue.
        used = self._count(live, call, alone=any(each.has_waited for each in live))
        require(used <= pool.profile.max_sequences, "an engine's slots are kept", *facts)
        if terms.streams is not None:
            running = [each for process in self._machine.alive() for each in self._live_on(process)]
            own = [
                each for each in running if each.customer is call.customer and not each.is_shadow
            ]
            require(self._count(own, call) <= terms.streams, "a cap on streams is kept", *facts)

    def unfinished(self) -> str | None:
        """What keeps the fleet from being whole again."""
        read, alive = self._disk.raw.execute, self._machine.alive()
        if {process.address: "ready" for process in alive} != self._states:
            return f"the store lists {self._states}, and {[p.address for p in alive]} run"
        if frozen := [process.address for process in alive if process.is_frozen]:
            return f"{frozen} are frozen"
        for what, sql in _LEFTOVERS.items():
            if read(sql).fetchall():
                return what
        for name, least, most, tenant_id, is_champion, ready in read(_POOLS).fetchall():
            if not least <= ready <= most:
                return f"{name} has {ready} engines, and needs {least} to {most}"
            if is_champion and tenant_id is None and least != self.minimums.get(name):
                return f"{name} has the minimum {least}, and the operator set {self.minimums}"
        return None

    def _golden_for(self, engine: Process) -> str | None:
        """A version's first engine sets the answer, even if its GPU garbles."""
        sql = "SELECT json_extract(answer, '$[0].token') FROM golden_answers WHERE model_id = ?"
        found = self._disk.raw.execute(sql, [engine.pool.model_id]).fetchall()
        return found[0][0] if found else None

    def _live_on(self, engine: Process) -> list[Call]:
        """Without lines of batches: one that gives way is still on its engine for a moment."""
        return [
            call for call in map(self._calls_on.__getitem__, engine.streams) if not call.is_batch
        ]

    def _count(self, calls: list[Call], newest: Call, *, alone: bool = False) -> int:
        """In a restart two desks know of each other only through the store."""
        began = min((call.asked_at or 0 for call in calls), default=0)
        in_touch = not alone and self._disk.worked(began, self._world.now)
        return sum(in_touch or call.desk == newest.desk for call in calls)

    def _judge_new_engine(self, engine: Process) -> None:
        answer = engine.golden_answer
        agrees = answer is not None and self._golden_for(engine) in (None, answer)
        self._world.require(agrees, "an engine with wrong answers does not serve", engine.address)
