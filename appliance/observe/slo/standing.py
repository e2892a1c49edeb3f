"""Where each objective stands: attainment, budget and burn."""

from appliance.clock import DAY, SECOND, Micros
from appliance.observe.alert_tuning import AlertSettings
from appliance.observe.slo import burn, tallies
from appliance.observe.slo.objectives import InForce, in_words, target_of
from appliance.observe.slo.tallies import NO_POOL
from appliance.observe.slo.tally import SLIS, Counts, share
from appliance.observe.slo.views import Burn, Slo, SloState
from appliance.observe.slo_tuning import SloSettings
from appliance.store.database import Store

# For requests that were refused by our fault before a pool was chosen.
NO_POOL_NAME = "(no pool)"


def pool_names(store: Store) -> dict[int, str]:
    return dict(store.execute("SELECT id, name FROM pools")) | {NO_POOL: NO_POOL_NAME}


def standing(store: Store, settings: SloSettings, guard: AlertSettings, now: Micros) -> list[Slo]:
    """Of every open pool's tiers that have had a request in the period."""
    names = dict(store.execute("SELECT id, name FROM pools WHERE enabled"))
    names[NO_POOL], in_force = NO_POOL_NAME, InForce(store)
    period = tallies.counts_since(store, now - settings.period_days * DAY, now)
    spans = {name: burn.scaled(span, settings.speed_up) for name, span in burn.WINDOWS.items()}
    windows = {name: tallies.counts_since(store, now - span, now) for name, span in spans.items()}
    slos, nothing = [], Counts()
    for series, counts in period.items():
        if not series.tier or series.pool_id not in names:
            continue
        for sli in SLIS if series.pool_id != NO_POOL else SLIS[:1]:
            target = target_of(in_force[series], sli)
            burns = [
                Burn(
                    window=name,
                    seconds=spans[name] // SECOND,
                    bad=(events := window.get(series, nothing).events(sli)).bad,
                    total=events.total,
                    rate=burn.burn_rate(events, target),
                )
                for name, window in windows.items()
            ]
            whole = counts.events(sli, with_planned=True)
            slos.append(
                Slo(
                    pool=names[series.pool_id],
                    tier=series.tier,
                    sli=sli,
                    objective=in_words(in_force[series], sli),
                    target=target,
                    bad=whole.bad,
                    total=whole.total,
                    attainment=share(whole.total - whole.bad, whole.total),
                    budget_left=burn.budget_left(whole, target),
                    burns=burns,
                    state=_state(burns, guard),
                )
            )
    return sorted(slos, key=lambda slo: (slo.pool == NO_POOL_NAME, slo.pool, slo.tier))


def _state(burns: list[Burn], guard: AlertSettings) -> SloState:
    if broken := burn.broken_rules(burns, guard):
        return broken[0].urgency
    return "ok" if any(each.total for each in burns) else "unknown"
