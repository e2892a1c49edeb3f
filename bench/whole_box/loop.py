"""An event loop in simulated time, on which the controller's own coroutines run unchanged."""

import asyncio
import contextvars
import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from bench.whole_box.world import World

# Just after `clock.seconds_to_beat` would wake.
_PHASE = 0.005


class _Call:
    __slots__ = ("arguments", "callback", "context")

    def __init__(self, callback: Any, arguments: Any, context: contextvars.Context | None) -> None:
        self.callback, self.arguments = callback, arguments
        self.context = context or contextvars.copy_context()

    def cancel(self) -> None:
        self.callback = None


class SimulatedLoop:
    """One process's. Timers fire late, on multiples of `grain`, as on a busy host."""

    def __init__(self, world: World, grain: float) -> None:
        self._world = world
        self._grain = grain
        # It has only the methods that the controller and asyncio's own helpers call.
        self._as_loop = cast(asyncio.AbstractEventLoop, self)
        self._ready: deque[_Call] = deque()
        self._timers: dict[float, list[_Call]] = {}
        self._tasks: list[asyncio.Task[Any]] = []
        self._busy_until: dict[object, float] = {}
        self._is_woken = self._is_dead = False
        self.frozen_until = 0.0

    def kill(self) -> None:
        """As SIGKILL. Its tasks unwind, at no cost in time and with no effect on the world."""
        self._is_dead = self._world.is_killing = True
        while tasks := [task for task in self._tasks if not task.done()]:
            for task in tasks:
                task.cancel()
            self._run_ready()
        self._world.is_killing = False

    def time(self) -> float:
        return self._world.monotonic()

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> Any:
        self._ready.append(call := _Call(callback, args, context))
        if not self._is_woken:
            self._is_woken = True
            self._world.at(0, self._wake)
        return call

    call_soon_threadsafe = call_soon

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:
        due = math.ceil((self._world.now + delay - _PHASE) / self._grain) * self._grain + _PHASE
        if due not in self._timers:
            self._timers[due] = []
            self._world.at(due, partial(self._ring, due))
        self._timers[due].append(call := _Call(callback, args, context))
        return call

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        return self.call_later(when - self.time(), callback, *args, context=context)

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:
        """Other processes run before the job does, and again before its result is seen."""
        world, future = self._world, self.create_future()

        def deliver(give: Callable[[Any], None], outcome: object) -> None:
            if not (self._is_dead or future.done()):
                give(outcome)

        def work() -> None:
            if not (self._is_dead or future.cancelled()):
                try:
                    told = partial(deliver, future.set_result, func(*args))
                except Exception as error:
                    told = partial(deliver, future.set_exception, error)
                world.after(0.001, told)

        begins = max(world.now, self._busy_until.get(executor, 0.0)) + world.dice.random() / 50
        self._busy_until[executor] = begins
        world.at(begins, work)
        return future

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self._as_loop)

    def create_task(self, coro: Any, **options: Any) -> Any:
        self._tasks.append(task := asyncio.Task(coro, loop=self._as_loop, **options))
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """Only for a task's unread exception, told whenever the collector happens to run."""

    def get_debug(self) -> bool:
        return False

    def is_closed(self) -> bool:
        return False

    def is_running(self) -> bool:
        return not self._is_dead

    def _ring(self, due: float) -> None:
        self._ready += self._timers.pop(due)
        self._wake()

    def _wake(self) -> None:
        self._is_woken = True
        if self._world.now < self.frozen_until:
            self._world.at(self.frozen_until, self._wake)
        elif not self._is_dead:
            self._run_ready()
            self._is_woken = False

    def _run_ready(self) -> None:
        ready = self._ready
        asyncio.events._set_running_loop(self._as_loop)
        try:
            while ready:
                call = ready.popleft()
                if call.callback is not None:
                    call.context.run(call.callback, *call.arguments)
        finally:
            asyncio.events._set_running_loop(None)
