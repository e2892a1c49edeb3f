"""The queries behind `tokenbooth usage`. They hold no parameters, so they also run remotely."""

import unicodedata
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

from msgspec import Struct

from appliance.analytics.duck import literal
from appliance.analytics.periods import Moment, is_span, to_utc
from appliance.billing.months import check_month, month_after
from appliance.errors import Invalid, NotFound, did_you_mean

_NAMES = {"tenant": "SELECT tenant FROM tenants", "model": "SELECT model FROM prices"}
# Naming more days than this is slower than listing all that there are.
_MOST_DAYS_NAMED = 100
GROUPS = {
    "month": "strftime(date_trunc('month', day), '%Y-%m') AS month",
    "day": "day",
    "hour": "date_trunc('hour', admitted_at) AS hour",
    "key": "key_id",
    **{
        name: name
        for name in ("tenant", "tier", "model", "version", "adapter", "pool", "endpoint", "outcome")
    },
}


class Selection(Struct, frozen=True, kw_only=True):
    tenant: str | None = None
    model: str | None = None
    # Of admission: from `since`, and before `until`.
    since: Moment | None = None
    until: Moment | None = None
    # Of booking, as on a statement.
    month: str | None = None
    internal: bool = False

    def rows(self) -> str:
        """What follows FROM, ending in a condition. It opens no other days' files."""
        tests = ["true" if self.internal else "NOT internal"]
        if self.tenant is not None:
            tests.append(f"lower(tenant) = lower(nfc_normalize({literal(self.tenant)}))")
        if self.model is not None:
            tests.append(f"model = {literal(self.model)}")
        since, until = (None if t is None else to_utc(t) for t in (self.since, self.until))
        if since and until and since >= until:
            raise Invalid("The start must be before the end, which is itself left out.")
        if since:
            tests.append(f"day >= DATE '{since.date()}' AND admitted_at >= TIMESTAMP '{since}'")
        if until:
            day = _last_day(until)
            tests.append(f"(day <= {day} OR day = {_next_first(day)})")
            tests.append(f"admitted_at < TIMESTAMP '{until}'")
        if self.month is not None:
            check_month(self.month)
            tests.append(f"day >= '{self.month}-01' AND day < '{month_after(self.month)}-01'")
        return f"{self._files(since, until)} AS usage WHERE {' AND '.join(tests)}"

    def _files(self, since: datetime | None, until: datetime | None) -> str:
        """Where both ends are known, the other days are not even listed."""
        if self.month is not None:
            return f"usage_between('{self.month}-01', last_day(DATE '{self.month}-01'))"
        if not since or not (until or is_span(self.since)):
            return "usage"
        if ((until or to_utc(timedelta())) - since).days > _MOST_DAYS_NAMED:
            return "usage"
        last = _last_day(until) if until else "(current_date + 1)"
        return f"""(FROM usage_between('{since.date()}', {last})
                    UNION ALL FROM usage_between({_next_first(last)}, {_next_first(last)}))"""

    def require_known(self, rows_of: Callable[[str], Sequence[tuple[str, ...]]]) -> None:
        """A mistyped name must not read as no usage. `rows_of` runs a query."""
        for kind, name in (("tenant", self.tenant), ("model", self.model)):
            if name is None:
                continue
            known = {each for (each,) in rows_of(_NAMES[kind])}
            folded = unicodedata.normalize("NFC", name).lower()
            if name not in known and not (kind == "tenant" and folded in map(str.lower, known)):
                elsewhere = f" See `tokenbooth {kind} list`: a new one is here within 10 seconds."
                hint = did_you_mean(name, known) or elsewhere
                raise NotFound(f"There is no {kind} {name[:100]!r}.{hint}")


def _last_day(until: datetime) -> str:
    return f"(TIMESTAMP '{until}' - INTERVAL 1 MICROSECOND)::DATE"


def _next_first(day: str) -> str:
    """Where a request is booked if a clock that was set back puts it in a closed month."""
    return f"(last_day({day}) + 1)"


def records_query(selection: Selection) -> str:
    return f"SELECT * FROM {selection.rows()}"


def summary_query(selection: Selection, by: Sequence[str]) -> str:
    groups = [GROUPS[name] for name in dict.fromkeys(by)]
    sums = ("prompt_tokens", "cached_tokens", "completion_tokens", "cost_nano")
    columns = [
        *groups,
        "count(*) AS requests",
        *(f"coalesce(sum({name}), 0) AS {name}" for name in sums),
        "money(coalesce(sum(usage.cost_nano), 0)) AS cost",
    ]
    return f"""SELECT {", ".join(columns)} FROM {selection.rows()}
               GROUP BY ALL ORDER BY ALL"""
