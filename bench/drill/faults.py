"""The faults. Each returns what it did, or raises if it could not be seen to take effect."""

import contextlib
import os
import signal
import time
from random import Random
from typing import Any

import httpx

from appliance.clock import SECOND
from appliance.errors import Conflict
from appliance.simulator.models import CHAT
from appliance.store.database import Store
from bench.drill.books import Rotation
from bench.drill.stage import CHALLENGERS, Stage

_MINUTE, _HOUR, _DAY = 60, 3600, 86_400
_CLOCK_STEPS = (90, -90, 2 * _HOUR, -2 * _HOUR, 26 * _HOUR, -26 * _HOUR, 10 * _DAY)
_WARM_SECONDS = 30
_WATCHDOG_SECONDS, _LONGEST_FILL_SECONDS = 90, 20


class Faults:
    """For one thread."""

    def __init__(self, stage: Stage, random: Random) -> None:
        self._stage, self._box, self._random = stage, stage.box, random
        self._steps: list[int] = []
        # Faults of engines keep to these models.
        self.models = "%"

    def kill_worker(self) -> str:
        return self._kill("worker")

    def kill_controller(self) -> str:
        # Not while it starts, or it would never get to run.
        self._stage.admin("GET", "/pools")
        self._hold(1, 4)
        return self._kill("controller")

    def kill_desk(self) -> str:
        return self._end_gateway("desk")

    def kill_gateway_root(self) -> str:
        return self._end_gateway("gateway")

    def restart_gateway(self) -> str:
        return f"the old one finished {self._box.cli('restart')['finishing']} requests"

    def kill_engine(self) -> str:
        engine = self._an_engine()
        self._signal(engine["pid"], "engine", signal.SIGKILL)
        self._wait_until_replaced(engine)
        return f"engine {engine['id']}"

    def freeze_engine(self) -> str:
        """For a moment, or until the box ends it."""
        engine, is_brief = self._an_engine(), self._random.random() < 0.5
        self._signal(engine["pid"], "engine", signal.SIGSTOP)
        try:
            if is_brief:
                self._hold(2, 5)
            else:
                self._wait_until_replaced(engine)
        finally:
            with contextlib.suppress(ProcessLookupError):
                self._signal(engine["pid"], "engine", signal.SIGCONT)
        return f"engine {engine['id']}, {'then thawed' if is_brief else 'until it was replaced'}"

    def lock_store(self) -> str:
        outages = self._outages()
        with Store(self._box.home.store, wait=10) as store, store.write():
            seconds = self._hold(2.5, 7)
        # Until then settlements are in the desk's memory alone, and its death may lose them.
        self._stage.wait_for(lambda: self._outages() > outages, "the desk to tell of an outage", 30)
        return f"for {seconds:.1f} s"

    def fill_disk(self) -> str:
        """Until the desk has been stuck for a while. At first it has room in the store's files."""
        outages, stuck_seconds = self._outages(), self._random.uniform(3, 6)
        with self._stage.disk.filled() as filler:
            filled_at = beat_at = now = time.monotonic()
            last_beats = self._beats()
            while now < min(beat_at + stuck_seconds, filled_at + _LONGEST_FILL_SECONDS):
                if self._stage.stopping.wait(0.1):
                    break
                filler.take_what_is_free()
                beats, now = self._beats(), time.monotonic()
                if beats != last_beats:
                    last_beats, beat_at = beats, now
        self._stage.wait_for(lambda: self._beats() != last_beats, "the desk to write again")
        met = "the desk ran out of room" if self._outages() > outages else "the store had room left"
        return f"for {now - filled_at:.1f} s; {met}"

    def step_clock(self) -> str:
        """And back, as when a wrong time is corrected."""
        self._steps = self._steps or self._random.sample(_CLOCK_STEPS, len(_CLOCK_STEPS))
        step = self._steps.pop()

        def desk_follows() -> bool:
            return any(abs(at - time.time() - step) < _MINUTE / 2 for at in self._beats())

        self._stage.clock.set_ahead(step)
        try:
            self._stage.wait_for(desk_follows, "the desk to show the stepped time")
            seconds = self._hold(3, 8)
        finally:
            self._stage.clock.set_ahead(0)
        return f"by {step:+} s, for {seconds:.1f} s"

    def revoke_key(self) -> str:
        tenant = self._random.choice(self._stage.tenants[:15])
        old, new = tenant.keys[1], self._stage.add_key(tenant, "inference")
        try:
            _, in_force = self._stage.admin_in_force("POST", f"/keys/{old.id}/revoke")
            with contextlib.suppress(httpx.TransportError):
                bearer = {"authorization": f"Bearer {old.secret}"}
                if in_force and self._box.http.get("/v1/models", headers=bearer).is_success:
                    self._stage.books.surprises.append(f"{old.id} worked after it was revoked")
            # Its tenant takes a moment to notice.
            self._hold(0.5, 1)
        finally:
            tenant.keys[1] = new
        return f"of {tenant.name}"

    def rotate_salt(self) -> str:
        tenant, asked_at = self._random.choice(self._stage.tenants[:5]), time.monotonic()
        groups = {key.group for key in tenant.keys}
        order = {"tenant": tenant.name}
        if self._stage.admin_in_force("POST", "/isolation/rotations", order)[1]:
            now = time.monotonic()
            self._stage.books.rotations += [Rotation(group, asked_at, now) for group in groups]
        return f"of {tenant.name}"

    def roll_out(self) -> str:
        """To a quarter of the traffic, then half, and two times in three to all of it."""
        champion = self._stage.admin("GET", "/model", name=CHAT)["champion"]
        challenger = next(version for version in CHALLENGERS if version != champion)
        order = {"steps": [25, 50], "hold_seconds": _HOUR, "warm_seconds": _WARM_SECONDS}
        self._stage.wait_for(
            lambda: (
                self._move("/rollouts", model=f"{CHAT}@{challenger}", **order)
                or self._rollout("state = 'running'")
            ),
            "a rollout to start",
        )
        self._wait_for_rollout("step = 1")
        self._move("/rollout/advance", model=CHAT, force="a drill")
        self._wait_for_rollout("step = 2")
        if self._rollout("id % 3 != 1 AND state = 'running'"):
            self._move("/rollout/promote", model=CHAT, force="a drill")
            self._wait_for_rollout("state = 'promoted'")
        return f"{challenger}: {self._rollout()['state']}"

    def roll_back(self) -> str:
        before = self._rollout()["state"]
        self._move("/rollout/abort", model=CHAT, reason="a drill")
        if not self._rollout("state IN ('aborted', 'rolled_back')"):
            raise Conflict(f"it stayed {before}, and can be taken back for only {_WARM_SECONDS} s")
        return f"it was {before}"

    def _kill(self, kind: str) -> str:
        def candidates() -> list[int]:
            return [pid for pid, its in self._stage.processes().items() if its == kind]

        pid = self._random.choice(self._stage.wait_for(candidates, f"a {kind} to kill"))
        self._signal(pid, kind, signal.SIGKILL)
        return f"pid {pid}"

    def _end_gateway(self, kind: str) -> str:
        desk = self._stage.wait_for(self._only_desk, "a single desk")
        pid = desk["pid" if kind == "desk" else "gateway_pid"]
        self._signal(pid, kind, signal.SIGKILL)
        killed_at = time.monotonic()
        self._stage.wait_for(
            lambda: (self._only_desk() or desk)["id"] != desk["id"], "the next desk to admit"
        )
        return f"pid {pid}; the next desk admitted after {time.monotonic() - killed_at:.1f} s"

    def _signal(self, pid: int, kind: str, number: signal.Signals) -> None:
        """Only ever to a process of this box: the handle keeps the pid from being reused."""
        handle = os.pidfd_open(pid)
        try:
            if self._stage.processes().get(pid) != kind:
                raise ProcessLookupError(f"process {pid} is no {kind} of this box")
            signal.pidfd_send_signal(handle, number)
        finally:
            os.close(handle)

    def _hold(self, least: float, most: float) -> float:
        seconds = self._random.uniform(least, most)
        self._stage.stopping.wait(seconds)
        return seconds

    def _beats(self) -> list[float]:
        """When each desk last wrote to the store, by its own clock."""
        return [desk["seen_at"] / SECOND for desk in self._box.query("SELECT seen_at FROM desks")]

    def _only_desk(self) -> Any:
        desks = self._box.query("SELECT * FROM desks")
        return desks[0] if len(desks) == 1 else None

    def _an_engine(self) -> Any:
        ready = self._stage.wait_for(lambda: self._box.engines(model=self.models), "an engine")
        return self._random.choice(ready)

    def _wait_until_replaced(self, engine: Any) -> None:
        ended = "SELECT 1 FROM engines WHERE id = ? AND state IN ('failed', 'stopped')"
        what = f"the box to give up engine {engine['id']}"
        try:
            self._stage.wait_for(
                lambda: self._box.query(ended, engine["id"]), what, _WATCHDOG_SECONDS
            )
        except TimeoutError as error:
            self._stage.books.surprises.append(f"The drill {error}.")

    def _outages(self) -> int:
        """That the desk has noticed, and has since committed after."""
        return len(self._box.query("SELECT 1 FROM events WHERE kind = 'store_returned'"))

    def _move(self, path: str, **order: object) -> bool:
        """A refusal can mean that an earlier try got through, or that the box decided first."""
        try:
            self._stage.admin("POST", path, order)
        except Conflict:
            return False
        return True

    def _rollout(self, condition: str = "TRUE") -> Any:
        latest = "SELECT * FROM rollouts WHERE id = (SELECT max(id) FROM rollouts)"
        return next(iter(self._box.query(f"{latest} AND ({condition})")), None)

    def _wait_for_rollout(self, condition: str) -> None:
        reached = f"{condition} OR state != 'running'"
        self._stage.wait_for(lambda: self._rollout(reached), f"the rollout's {condition}", 90)
        self._hold(2, 5)
