"""One request in a worker. It follows `gateway/exchange.py`, with no bytes and no sockets."""

from collections.abc import Callable
from typing import Protocol

from appliance.admission.scheduler import Failure
from appliance.billing.charges import Ending, Outcome
from appliance.gateway import messages
from appliance.gateway.resolving import Target
from appliance.protocol.meter import Counts
from bench.whole_box.calls import Call, Usage
from bench.whole_box.machine import Machine, Process
from bench.whole_box.world import World

_TOKENS_A_SECOND = 60
_SILENCE_SECONDS = 6.0


class Post(Protocol):
    world: World
    machine: Machine
    exchanges: dict[str, "Exchange"]

    def send(self, message: messages.ToDesk) -> None: ...

    def reached(self, call: Call, engine: Process) -> None: ...


class Exchange:
    def __init__(self, post: Post, call: Call, target: Target) -> None:
        self.call = call
        self._post, self._world = post, post.world
        self._engine: Process | None = None
        self._began = self._world.now
        # Raised to forget the timers that are set.
        self._turn = 0
        self._first_token_at = self._worked_until = 0.0
        self._length = self._reported = 0
        self._code = ""
        call.version_id = target.version.id
        post.exchanges[call.id] = self
        admit = messages.Admit(
            id=call.id,
            key_id=call.key_id,
            model_id=target.version.id,
            arm=target.arm,
            rollout_id=target.rollout_id,
            endpoint="/v1/chat/completions",
            streamed=not call.is_batch,
            prompt_tokens=call.prompt,
            sequences=call.sequences,
            max_tokens=call.max_tokens,
            prefix=call.conversation,
            fingerprint=b"poison" if call.is_poison else call.id.encode(),
            seconds_left=20,
            batch_id="batch" if call.is_batch else None,
        )
        post.send(admit)

    def hear(self, message: messages.ToWorker) -> None:
        if isinstance(message, messages.Settled):
            self.close(self._code)
        elif self.call.outcome is not None:
            return
        elif isinstance(message, messages.Dispatched):
            self._connect(message)
        elif isinstance(message, messages.Refused):
            self.close(f"refused, {message.fault.code}")
        elif isinstance(message, messages.Cut):
            self.finish("cut", message.fault.code)

    def progress(self) -> Counts | None:
        usage = self._count()
        if self._engine is None or usage is None or usage.output == self._reported:
            return None
        self._reported = usage.output
        return Counts(usage.prompt, usage.cached, usage.output)

    def finish(self, outcome: Outcome, code: str = "", failure: Failure | None = None) -> None:
        call = self.call
        if call.outcome is not None or call.ending is not None:
            return
        usage, reached = self._count(), self._engine is not None
        self._leave_engine()
        call.outcome, call.owed = outcome, _owed(call, outcome, reached=reached)
        self._code = f"{outcome}, {code}" if code and code != outcome else outcome
        first = round((self._first_token_at - self._began) * 1e6) if usage else None
        ending = Ending(
            outcome,
            status={"completed": 200, "client_left": 499, "refused": 400}.get(outcome, 502),
            error_code=None if outcome == "completed" else code or outcome,
            finish_reason="stop" if outcome == "completed" else None,
            first_token_us=first,
            duration_us=round((self._world.now - self._began) * 1e6),
        )
        counts = Counts(usage.prompt, usage.cached, usage.output) if usage else Counts()
        self._post.send(messages.Finish(call.id, ending, counts if reached else None, failure))

    def close(self, ending: str) -> None:
        self._count()
        self._leave_engine()
        del self._post.exchanges[self.call.id]
        self.call.ending = ending
        self._world.note(f"ending: {ending}", self.call.id)

    def engine_died(self) -> None:
        self._fail("crashed")

    def engine_paused(self, paused: bool) -> None:
        now = self._world.now
        self._turn += 1
        if paused:
            self._worked_until = min(self._worked_until, now)
            self._at(now + _SILENCE_SECONDS, lambda: self.finish("deadline", "", "crashed"))
        else:
            self._first_token_at += max(0.0, now - self._worked_until)
            self._generate()

    def _connect(self, dispatched: messages.Dispatched) -> None:
        world, call, machine = self._world, self.call, self._post.machine
        engine = machine.find(dispatched.address)
        if not engine.is_listening:
            self._fail("unreachable")
            return
        self._engine, engine.streams[call.id] = engine, self
        self._post.reached(call, engine)
        self._first_token_at, self._worked_until = world.now + world.dice.uniform(0.05, 0.4), 0
        per_choice = min(dispatched.max_tokens, world.dice.randint(1, 2 * call.max_tokens))
        self._length = per_choice * call.sequences
        if engine.is_frozen:
            self._worked_until = world.now
            self.engine_paused(True)
        elif call.is_poison:
            self._at(world.now + 0.02, engine.die)
        elif engine.pool.model_id in machine.versions_that_err:
            self._at(world.now + 0.02, lambda: self._fail("busy"))
        elif world.chance(0.01):
            self._at(world.now + 0.02, lambda: self.finish("refused", "engine_refused"))
        else:
            self._generate()

    def _generate(self) -> None:
        self._worked_until = float("inf")
        ends = self._first_token_at + self._length / self.call.sequences / _TOKENS_A_SECOND
        self._at(ends, lambda: self.finish("completed"))

    def _count(self) -> Usage | None:
        call, seconds = self.call, min(self._world.now, self._worked_until) - self._first_token_at
        if self._engine is not None and seconds >= 0:
            output = min(self._length, (1 + int(seconds * _TOKENS_A_SECOND)) * call.sequences)
            call.usage = Usage(call.prompt, call.prompt // 32 % 3 * 16, output)
        return call.usage

    def _fail(self, failure: Failure) -> None:
        if self._count():
            self.finish("engine_failed", failure=failure)
        else:
            self._leave_engine()
            self._world.note("request: retried", (self.call.id, failure))
            self._post.send(messages.Retry(self.call.id, failure))

    def _leave_engine(self) -> None:
        self._turn += 1
        if self._engine is not None:
            del self._engine.streams[self.call.id]
            self._engine = None

    def _at(self, moment: float, action: Callable[[], object]) -> None:
        turn = self._turn
        self._world.at(moment, lambda: turn == self._turn and action())


def _owed(call: Call, outcome: str, *, reached: bool) -> Usage:
    """The table of charges in docs/billing.md, written a second time."""
    if not reached or outcome == "refused" or (call.is_batch and outcome != "completed"):
        return Usage()
    if call.usage:
        return call.usage
    return Usage(call.prompt) if outcome == "client_left" else Usage()
