"""A pool's indicators, step by step. Histograms are added up before a percentile is taken."""

from collections import defaultdict

from appliance.clock import DAY, HOUR, MINUTE, SECOND, Micros, to_datetime
from appliance.errors import Invalid, NotFound, did_you_mean
from appliance.observe.slo import tallies
from appliance.observe.slo.objectives import InForce, check_tier, target_of
from appliance.observe.slo.standing import pool_names
from appliance.observe.slo.tally import SLIS, Tally
from appliance.observe.slo.views import History, Point, Sli
from appliance.store.database import Store
from appliance.tenants.checks import check_text

_MOST_POINTS = 5000


def history(
    store: Store, pool: str | None, tier: str | None, span: Micros, step: Micros, now: Micros
) -> list[History]:
    check_tier(tier)
    points = -(-span // step)
    if points > _MOST_POINTS:
        raise Invalid(f"That is {points:,} steps. Take longer steps, for at most {_MOST_POINTS:,}.")
    start = tallies.floor(now, step) - (points - 1) * step
    stored = next(each for each in (DAY, HOUR, MINUTE) if step % each == 0)
    if start < now - tallies.KEPT[stored]:
        raise Invalid(
            "Minutes are kept for 4 days, hours for 92 and days for 800. "
            "Ask for less, or for steps of whole hours or days."
        )
    return [
        History(
            pool=name,
            tier=tier,
            step_seconds=step // SECOND,
            points=_points(store, pool_id, tier, range(start, now + 1, step), stored, now),
        )
        for pool_id, name in _chosen_pools(store, pool).items()
    ]


def pool_id_of(store: Store, name: str) -> int:
    """Also of a pool that has been closed."""
    check_text("pool's name", name)
    ids = {known: pool_id for pool_id, known in pool_names(store).items()}
    if name not in ids:
        hint = did_you_mean(name, ids) or " `tokenbooth pool list` shows the pools."
        raise NotFound(f"There is no pool '{name}'.{hint}")
    return ids[name]


def _chosen_pools(store: Store, name: str | None) -> dict[int, str]:
    if name is None:
        return dict(store.execute("SELECT id, name FROM pools WHERE enabled ORDER BY id"))
    return {pool_id_of(store, name): name}


def _points(
    store: Store, pool_id: int, tier: str | None, starts: range, stored: Micros, now: Micros
) -> list[Point]:
    in_force, sums = InForce(store), dict[Micros, Tally]()
    # Tiers can have different targets, so each brings its own budget to the step.
    budgets: defaultdict[Micros, dict[Sli, float]] = defaultdict(lambda: dict.fromkeys(SLIS, 0.0))
    for at, series, tally in tallies.read(store, stored, starts.start, now + 1, pool_id):
        if series.tier and tier in (None, series.tier):
            at = tallies.floor(at, starts.step)
            for sli in SLIS:
                budgets[at][sli] += tally.events(sli).total * (1 - target_of(in_force[series], sli))
            sums[at] = sums[at].add(tally) if at in sums else tally
    nothing = Tally().indicators(1)
    return [
        Point(
            at=to_datetime(at),
            # The last step is not over yet.
            indicators=sums[at].indicators(min(starts.step, max(now - at, tallies.SLICE)) / SECOND)
            if at in sums
            else nothing,
            burn={
                sli: round(sums[at].events(sli).bad / budget, 9)
                for sli, budget in budgets[at].items()
                if budget
            },
        )
        for at in starts
    ]
