"""The objectives of each pool and tier: the defaults, and what operators have set over them."""

from typing import get_args

from msgspec import structs

from appliance.errors import Invalid, did_you_mean
from appliance.fleet.pool_rows import pool_named
from appliance.observe.slo.tallies import Series
from appliance.observe.slo.views import ObjectiveList, Objectives, ObjectiveTerms, Sli
from appliance.store.database import Store
from appliance.tenants import audit
from appliance.tenants.audit import Act
from appliance.tenants.checks import check_text
from appliance.tenants.tenants import Tier

DEFAULTS = Objectives(
    first_token_seconds=1.0,
    prefill_seconds_per_1k=0.25,
    per_token_seconds=0.05,
    latency_target=0.99,
    availability_target=0.995,
)
TIERS = get_args(Tier)

_TERMS = Objectives.__struct_fields__
# The least and the most of each term, and what to say outside them.
_SECONDS = "from 0.001 to 3600 seconds"
_PERCENT = "from 50% to 99.999%, since 100% leaves no budget"
_RANGES = {
    "first_token_seconds": (0.001, 3600, f"The first-token time must be {_SECONDS}."),
    "prefill_seconds_per_1k": (0, 3600, "The prefill allowance must be from 0 to 3600 seconds."),
    "per_token_seconds": (0.001, 3600, f"The time per token must be {_SECONDS}."),
    "latency_target": (0.5, 0.99999, f"The latency target must be {_PERCENT}."),
    "availability_target": (0.5, 0.99999, f"The availability target must be {_PERCENT}."),
}


class InForce(dict[Series, Objectives]):
    """Works out a pool's and tier's objectives when they are first asked for."""

    def __init__(self, store: Store) -> None:
        self._set = _overrides(store)

    def __missing__(self, series: Series) -> Objectives:
        found = DEFAULTS
        for scope in ((0, ""), (0, series.tier), (series.pool_id, ""), series):
            found = structs.replace(found, **self._set.get(Series(*scope), {}))
        self[series] = found
        return found


def target_of(objectives: Objectives, sli: Sli) -> float:
    return objectives.availability_target if sli == "availability" else objectives.latency_target


def in_words(objectives: Objectives, sli: Sli) -> str:
    percent = f"{target_of(objectives, sli) * 100:g}%"
    if sli == "availability":
        return f"{percent} served"
    if sli == "first_token":
        return f"{percent} within {objectives.first_token_seconds:g} s"
    return f"{percent} within {objectives.per_token_seconds * 1000:g} ms"


def check_tier(tier: str | None) -> None:
    if tier is not None and tier not in TIERS:
        hint = did_you_mean(tier, TIERS) or " The tiers are shared, reserved and dedicated."
        raise Invalid(f"There is no such tier.{hint}")


def list_objectives(store: Store) -> ObjectiveList:
    names = dict(store.execute("SELECT id, name FROM pools WHERE removed_at IS NULL"))
    overrides = [
        ObjectiveTerms(pool=names.get(pool_id), tier=tier or None, reset=False, **terms)
        for (pool_id, tier), terms in _overrides(store).items()
        if not pool_id or pool_id in names
    ]
    return ObjectiveList(defaults=DEFAULTS, overrides=overrides)


def set_objectives(store: Store, act: Act, terms: ObjectiveTerms) -> ObjectiveList:
    check_tier(terms.tier)
    check_text("pool's name", terms.pool)
    given = {name: value for name in _TERMS if (value := getattr(terms, name)) is not None}
    if not given and not terms.reset:
        raise Invalid("Give at least one objective to change.")
    for name, value in given.items():
        least, most, complaint = _RANGES[name]
        if not least <= value <= most:
            raise Invalid(complaint)
    with store.write():
        scope = Series(pool_named(store, terms.pool).id if terms.pool else 0, terms.tier or "")
        before = _overrides(store).get(scope, {})
        after = given if terms.reset else before | given
        store.execute("DELETE FROM slo_objectives WHERE pool_id = ? AND tier = ?", scope)
        if after:
            store.insert("slo_objectives", **scope._asdict(), **after)
        subject = f"pool {terms.pool}" if terms.pool else "box"
        tier = {"tier": terms.tier}
        audit.record(store, act, "slo.set", subject, tier | before, tier | after)
        return list_objectives(store)


def _overrides(store: Store) -> dict[Series, dict[str, float]]:
    query = f"SELECT pool_id, tier, {', '.join(_TERMS)} FROM slo_objectives ORDER BY pool_id, tier"
    return {
        Series(pool_id, tier): {n: v for n, v in zip(_TERMS, values, strict=True) if v is not None}
        for pool_id, tier, *values in store.execute(query)
    }
