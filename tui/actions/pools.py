"""Sizing and restarting a pool, moving its rollout, and reading an engine's log."""

from appliance.client import fleet, rollouts
from appliance.client.connection import Connection
from appliance.client.shapes import (
    Abort,
    EngineView,
    Invalid,
    Move,
    PoolChange,
    PoolView,
    Restart,
    RolloutView,
)
from tui import words
from tui.commands import Answers, Field, Form, Layout, Page
from tui.drawing import wrapped

_LOG_LINES = 200


def scale(pool: PoolView) -> Form:
    def submit(box: Connection, answers: Answers) -> str:
        least, most = _engines(answers["least"]), _engines(answers["most"])
        fleet.change_pool(box, pool.name, PoolChange(min_replicas=least, max_replicas=most))
        return f"{pool.name} now has from {least} to {most} engines."

    return Form(
        f"Scale {pool.name}",
        f"The scaler keeps its engines between these. {pool.ready} are ready now.",
        submit,
        [
            Field("least", "Least", str(pool.min_replicas)),
            Field("most", "Most", str(pool.max_replicas)),
        ],
    )


def restart(pool: PoolView) -> Form:
    def submit(box: Connection, _: Answers) -> str:
        fleet.restart_pool(box, pool.name, Restart())
        return f"{pool.name} is restarting."

    consequence = "Its engines are replaced one by one, and its last ready one is never taken down."
    return Form(f"Restart {pool.name}", consequence, submit)


def advance(rollout: RolloutView) -> Form | None:
    def submit(box: Connection, answers: Answers) -> str:
        move = Move(model=rollout.model, force=answers["force"] or None, from_step=rollout.step)
        moved = rollouts.advance(box, move)
        return moved.note or f"The rollout of {rollout.model} goes on."

    if rollout.state != "running":
        return None
    later = [step for step in rollout.steps if step > rollout.percent]
    then = f"goes from {rollout.percent:g}% to {later[0]:g}%" if later else "is promoted"
    return Form(
        f"Advance the rollout of {rollout.model}",
        f"Version {rollout.challenger} {then}. {rollout.verdict.reason if rollout.verdict else ''}",
        submit,
        [Field("force", "Force", hint="why it should go on without a pass; else leave empty")],
    )


def abort(rollout: RolloutView) -> Form | None:
    def submit(box: Connection, answers: Answers) -> str:
        rollouts.abort(box, Abort(model=rollout.model, reason=answers["reason"] or None))
        return f"{rollout.model} is back on {rollout.champion}."

    if rollout.state != "running" and rollout.rollback_until is None:
        return None
    return Form(
        f"Abort the rollout of {rollout.model}",
        f"All traffic leaves {rollout.challenger} and goes back to {rollout.champion}.",
        submit,
        [Field("reason", "Reason", hint="optional")],
    )


def log(engine: EngineView) -> Page:
    def load(box: Connection) -> Layout:
        logs = fleet.pool_logs(box, engine.pool, engine.id, _LOG_LINES)
        lines = [line for each in logs for line in each.lines] or ["It has logged nothing."]
        return lambda width: [part for line in lines for part in wrapped(words.styled(line), width)]

    return Page(f"Log of engine {engine.id} ({engine.pool})", load, follow=True)


def _engines(typed: str) -> int:
    if not (typed.isascii() and typed.isdigit() and len(typed) < 5):
        raise Invalid(f"{typed!r} is not a number of engines. Write a whole number, such as 2.")
    return int(typed)
