"""The hardware as it really is, whatever the store says: GPUs, and the engines' processes."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from appliance.errors import Unavailable
from appliance.fleet.engine_client import Choice, Metrics, NoAnswer
from appliance.fleet.gpu_facts import Gpu, Reading
from appliance.fleet.pool_rows import Pool
from bench.whole_box.world import World

_ENGINE_BYTES = 70 * 2**30


class Stream(Protocol):
    def engine_died(self) -> None: ...

    def engine_paused(self, paused: bool) -> None: ...


@dataclass(eq=False)
class Card:
    gpu: Gpu
    # Something was done to it, so the controller may have a reason to kill its engine.
    is_suspect: bool = False
    lost: bool = False
    # Its memory stays in use with no process to show for it.
    leaks: bool = False
    silent: bool = False
    # Engines on it give wrong answers.
    garbles: bool = False
    # Until it is repaired, no process on it can be killed.
    hangs: bool = False


class Process:
    """An engine: both the launcher's handle on it and the controller's client."""

    def __init__(self, machine: "Machine", address: str, pool: Pool, cards: list[Card]) -> None:
        world = self._world = machine.world
        self._machine = machine
        self.address, self.pool, self.cards = address, pool, cards
        self.pid: int | None = 1000 + len(machine.processes)
        self.exit_status: int | None = None
        self.listens_from = world.now + world.dice.uniform(0.1, 1.5)
        self.streams: dict[str, Stream] = {}
        self.is_alive, self.is_frozen, self.is_cleared = True, False, False
        self.was_frozen = False
        self.garbles = any(card.garbles for card in cards)
        self.golden_answer: str | None = None
        self._tokens = 0

    @property
    def is_listening(self) -> bool:
        return self.is_alive and self._world.now >= self.listens_from

    def die(self, status: int = -9) -> None:
        if self.is_alive:
            self.is_alive, self.exit_status = False, status
            for stream in [*self.streams.values()]:
                stream.engine_died()

    def freeze(self, frozen: bool = True) -> None:
        if self.is_alive and frozen != self.is_frozen:
            self.is_frozen, self.was_frozen = frozen, True
            for stream in [*self.streams.values()]:
                stream.engine_paused(frozen)

    def is_running(self) -> bool:
        return self.is_alive

    def is_computing(self) -> bool:
        return not self.is_frozen

    def log_tail(self) -> list[str]:
        return []

    def withhold_output(self) -> None:
        """It has no log."""

    def end(self, grace_seconds: float) -> bool:
        self._machine.checker.ending(self, gracefully=grace_seconds > 0)
        if self.is_alive and any(card.hangs for card in self.cards):
            self._world.note("engine: would not die", self.address)
            self.freeze()
            return False
        self.die(-15)
        self.is_cleared = True
        return True

    async def metrics(self, seconds: float) -> Metrics:
        if not self.is_listening:
            raise NoAnswer("it did not answer")
        self._tokens += 0 if self.is_frozen else len(self.streams)
        return Metrics(
            running=len(self.streams),
            waiting=0,
            kv_use=0.1,
            preemptions=0,
            tokens=self._tokens,
            kv_tokens=100_000,
        )

    async def check_core(self, seconds: int) -> None:
        if self.is_frozen or not self.is_listening:
            raise NoAnswer("it did not answer")

    async def generate(self, prompt: object, tokens: int, **fields: Any) -> Choice:
        while self.is_frozen and self.is_alive:  # noqa: ASYNC110
            await asyncio.sleep(1)
        if not self.is_listening:
            raise NoAnswer("it did not answer")
        self._tokens += tokens
        answer = "noise" if self.garbles else "Thursday"
        if "logprobs" in fields:
            self.golden_answer = answer
        return Choice(answer)

    async def close(self) -> None:
        """It has no connection."""


class _NeverLaunched(Process):
    """The controller died between writing the row and starting the process."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.pid = self.exit_status = None
        self.is_alive = self.is_frozen = False

    def end(self, grace_seconds: float) -> bool:
        return True


class Witness(Protocol):
    def launching(self, process: Process) -> None: ...

    def ending(self, process: Process, *, gracefully: bool) -> None: ...


class _Client:
    """The controller makes an engine's client before it launches the engine."""

    def __init__(self, machine: "Machine", address: str) -> None:
        self._machine, self._address = machine, address

    def __getattr__(self, name: str) -> Any:
        return getattr(self._machine.find(self._address), name)


class Machine:
    """The fleet's `Launcher` and the watch's `GpuSource`."""

    name = "simulated"
    checker: Witness

    def __init__(self, world: World, gpus: Sequence[Gpu]) -> None:
        self.world = world
        self.cards = {gpu.uuid: Card(gpu) for gpu in gpus}
        self.processes: dict[str, Process] = {}
        self.versions_that_crash: set[int] = set()
        self.versions_that_err: set[int] = set()
        self._xids: list[tuple[str, int]] = []
        self._nothing = _NeverLaunched(world)

    def alive(self) -> list[Process]:
        return [process for process in self.processes.values() if process.is_alive]

    def on(self, card: Card) -> list[Process]:
        return [p for p in self.processes.values() if p.is_alive and card in p.cards]

    def raise_xid(self, card: Card, xid: int) -> None:
        self._xids.append((card.gpu.uuid, xid))

    def repair(self) -> None:
        """As resetting each faulty GPU, which ends what is on it."""
        self.versions_that_crash.clear()
        self.versions_that_err.clear()
        for card in self.cards.values():
            for process in self.on(card) if card.hangs or card.lost or card.garbles else ():
                process.die()
            card.lost = card.leaks = card.silent = card.garbles = card.hangs = False

    def client_for(self, address: str, pool: Pool) -> _Client:
        return _Client(self, address)

    def new_address(self, engine_id: int) -> str:
        return f"engine-{engine_id}"

    def launch(self, address: str, pool: Pool, gpus: Sequence[str]) -> Process:
        process = Process(self, address, pool, [self.cards[uuid] for uuid in gpus])
        self.checker.launching(process)
        self.processes[address] = process
        self.world.note("engine: launched", (address, pool.name, *gpus))
        unusable = any(card.lost or card.leaks for card in process.cards)
        if unusable or pool.model_id in self.versions_that_crash:
            self.world.after(0.05, lambda: process.die(1))
        return process

    def find(self, address: str) -> Process:
        return self.processes.get(address, self._nothing)

    def addresses(self) -> list[str]:
        return [address for address, process in self.processes.items() if not process.is_cleared]

    def inventory(self) -> list[Gpu]:
        return [card.gpu for card in self.cards.values()]

    def read(self, uuid: str, engine_group: int | None) -> Reading:
        card = self.cards[uuid]
        if card.silent:
            raise Unavailable("The simulated GPU gave no reading.")
        if card.lost:
            return Reading(lost=True)
        pids = [process.pid or 0 for process in self.on(card)]
        return Reading(
            recovery="none",
            used_bytes=_ENGINE_BYTES * bool(pids or card.leaks),
            celsius=50,
            slowdown_celsius=89,
            throttles=(),
            uncorrected_ecc=0,
            remap_pending=False,
            remap_failed=False,
            foreign_pids=tuple(pid for pid in pids if pid != engine_group),
        )

    def take_xids(self) -> list[tuple[str, int]]:
        xids, self._xids = self._xids, []
        return xids

    def let_go(self) -> None:
        """There is no driver to hold."""
