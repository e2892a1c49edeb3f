"""Every change in a rollout's course, whether an operator or the controller's loop makes it."""

from appliance.clock import SECOND
from appliance.errors import Conflict
from appliance.observe.events import Severity
from appliance.registry.rollouts import guarantees, room, sizing, spares
from appliance.registry.rollouts.orders import Abort, Move
from appliance.registry.rollouts.rows import (
    Rollout,
    State,
    last_seq,
    latest_of,
    rollout_by_id,
    running,
    tell,
)
from appliance.registry.versions import make_champion, version_by_id
from appliance.store.database import Store
from appliance.tenants import audit
from appliance.tenants.audit import Act
from appliance.tenants.checks import check_text

# For a request that a worker resolved just before the flip to reach the loser's pool.
_LAST_CALL = 3 * SECOND


def advance(store: Store, act: Act, order: Move, *, to_the_end: bool = False) -> Rollout:
    """Asks for the next step, or for promotion. It is taken once the pool is large enough."""
    check_text("reason", order.force)
    with store.write():
        rollout = running(store, order.model)
        if order.from_step not in (None, rollout.step):
            raise Conflict("The rollout has moved on meanwhile. Look at it again.")
        goal = rollout.promotion_step if to_the_end else rollout.step + 1
        if (rollout.next_step or 0) >= goal:
            return rollout
        verdict = rollout.verdict
        if order.force is None and not (verdict and verdict.outcome in ("pass", "ask")):
            raise Conflict(
                f"There is no verdict yet. {verdict.reason if verdict else rollout.note} "
                "Wait, or give --force REASON."
            )
        aim_at(store, rollout, goal)
        store.update("rollouts", rollout.id, asked_step=rollout.step)
        after = {"step": goal, "verdict": verdict and verdict.reason, "forced": order.force}
        action = "rollout.promote" if to_the_end else "rollout.advance"
        audit.record(store, act, action, rollout.subject, {"step": rollout.step}, after)
        return rollout_by_id(store, rollout.id)


def abort(store: Store, act: Act, order: Abort) -> Rollout:
    """Also takes a promotion back, while the old version is kept."""
    check_text("reason", order.reason)
    why = f"Aborted by {act.operator}{f': {order.reason}' if order.reason else '.'}"
    with store.write():
        rollout = latest_of(store, order.model)
        if rollout.state != "promoted":
            end(store, act, running(store, order.model), "aborted", why)
        elif rollout.can_roll_back(act.at) and _is_as_promoted(store, rollout):
            _crown(store, act, rollout.challenger_id, rollout.champion_id)
            end(store, act, rollout, "rolled_back", why)
            guarantees.hold(store, rollout.name, act.at)
        else:
            raise Conflict(
                f"{rollout.name}@{rollout.champion} is no longer kept for a rollback. Go back "
                f"with `tokenbooth rollout start {rollout.name}@{rollout.champion}`."
            )
        return rollout_by_id(store, rollout.id)


def aim_at(store: Store, rollout: Rollout, step: int) -> None:
    note = f"The challenger's pool is being sized for {rollout.percent_at(step):g}%."
    store.update("rollouts", rollout.id, next_step=step, note=note)


def begin_step(store: Store, act: Act, rollout: Rollout, step: int) -> None:
    """Its comparison starts afresh: arms are compared over one period and one share."""
    percent = rollout.percent_at(step)
    store.execute("UPDATE splits SET share = ? WHERE name = ?", [percent / 100, rollout.name])
    found = sizing.pairs(store, rollout.champion_id, rollout.challenger_id)
    sizing.share_reservations(store, found, percent / 100)
    note = f"{rollout.name}@{rollout.challenger} has {percent:g}% of conversations."
    # A replacement is compared with the champion's past, which ends where the rollout began.
    began = {} if rollout.plan.replace else {"step_seq": last_seq(store)}
    store.update(
        "rollouts",
        rollout.id,
        step=step,
        next_step=None,
        step_at=act.at,
        verdict=None,
        note=note,
        **began,
    )
    tell(store, rollout, act.at, "info", "step", note)


def promote(store: Store, act: Act, rollout: Rollout) -> None:
    """In the caller's transaction, so the gateway sees the split go and the champion change.

    It raises Conflict, for the caller to undo it, if the pools could not hold their reservations.
    """
    was_warm = any(
        room.ready_engines(store, pool) for pool in room.shared_pools(store, rollout.champion_id)
    )
    store.execute("DELETE FROM splits WHERE name = ?", [rollout.name])
    store.update("rollouts", rollout.id, state="promoted", next_step=None, ended_at=act.at)
    _crown(store, act, rollout.champion_id, rollout.challenger_id)
    old, seconds = version_by_id(store, rollout.champion_id), rollout.plan.settings.warm_seconds
    needs = spares.needed_by(store, old)
    kept = spares.keep_engines(store, old, bool(needs or (was_warm and seconds)), act.at)
    guarantees.hold(store, rollout.name, act.at)
    how = "stays warm" if kept else "has no GPU to stay warm on, and is kept cold"
    note = f"{rollout.name}@{rollout.challenger} is the champion."
    if seconds:
        note += f" {old.label} {how} for {seconds:g} s, in which `rollout abort` goes back to it."
    until = act.at + max(round(seconds * SECOND), _LAST_CALL)
    store.update("rollouts", rollout.id, note=note, spare_id=old.id, spare_until=until)
    tell(store, rollout, act.at, "info", "promoted", note)
    if needs and not kept:
        message = f"{old.label} is needed by {needs}, and has no GPU. Lower a pool's minimum."
        tell(store, rollout, act.at, "alert", "version_kept", message)


def end(store: Store, act: Act, rollout: Rollout, state: State, why: str) -> None:
    """All traffic goes back to the champion, which gets back what it lent."""
    store.execute("DELETE FROM splits WHERE rollout_id = ?", [rollout.id])
    store.update(
        "rollouts",
        rollout.id,
        state=state,
        next_step=None,
        note=why,
        spare_id=rollout.challenger_id,
        spare_until=act.at + _LAST_CALL,
        ended_at=act.at,
    )
    loser = version_by_id(store, rollout.challenger_id)
    if not loser.is_champion:
        sizing.share_reservations(store, sizing.pairs(store, rollout.champion_id, loser.id), 0)
        # A champion that was stopped gets its size back first, so that room is left for it.
        spares.settle(store, rollout.name, act.at)
        spares.keep_engines(store, loser, bool(spares.needed_by(store, loser)), act.at)
    after = {"state": state, "reason": why}
    audit.record(store, act, "rollout.end", rollout.subject, {"state": rollout.state}, after)
    severity: Severity = "alert" if act.operator == audit.BOX else "warning"
    tell(store, rollout, act.at, severity, state, f"{loser.label} is out. {why}")


def _crown(store: Store, act: Act, old_id: int, new_id: int) -> None:
    found = sizing.pairs(store, old_id, new_id)
    # The whole of each unpinned tenant's reservation moves with the flip.
    sizing.share_reservations(store, found, 0)
    sizing.pass_terms_on(store, found)
    make_champion(store, act, new_id)


def _is_as_promoted(store: Store, rollout: Rollout) -> bool:
    has_pools = bool(room.shared_pools(store, rollout.champion_id))
    return has_pools and version_by_id(store, rollout.challenger_id).is_champion
