"""Ready charts. DuckDB does the sums, so that a chart holds hundreds of rows and not millions."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import altair as alt
import pandas

from appliance.analytics.periods import Moment, to_utc
from appliance.analytics.summaries import Selection
from appliance.client import slo
from appliance.errors import Invalid

if TYPE_CHECKING:
    from appliance.library.box import Box

Group = Literal["model", "tenant", "pool", "version", "tier", "endpoint"]
AnyChart = TypeVar("AnyChart", alt.Chart, alt.LayerChart, alt.FacetChart, alt.VConcatChart)

WIDTH, HEIGHT = 680, 240
_GROUPS = ("model", "tenant", "pool", "version", "tier", "endpoint")
# As many as there are colours that can be told apart.
_MOST_GROUPS = 9
_SLIS = {"availability": "served", "first_token": "first token", "per_token": "time a token"}


def _for_jupyterlab(spec: dict[str, Any]) -> dict[str, Any]:
    """Altair's default loads scripts from the internet. JupyterLab carries Vega-Lite 5 itself."""
    spec = spec | {"$schema": "https://vega.github.io/schema/vega-lite/v5.json"}
    return {"application/vnd.vegalite.v5+json": spec, "text/plain": "<a Vega-Lite chart>"}


alt.renderers.register("tokenbooth", _for_jupyterlab)
if alt.renderers.active == "default":
    alt.renderers.enable("tokenbooth")


@dataclass(frozen=True)
class _Steps:
    """Whole days, hours or minutes, so that only the last can be incomplete."""

    unit: str
    start: datetime
    end: datetime

    @classmethod
    def of(cls, since: Moment, until: Moment | None) -> "_Steps":
        start, end = to_utc(since), to_utc(until or datetime.now(UTC))
        if start >= end:
            raise Invalid("`since` must be before `until`, and in the past.")
        hours = (end - start) / timedelta(hours=1)
        unit = "day" if hours > 96 else "hour" if hours > 4 else "minute"
        return cls(unit, start - (start - datetime.min) % timedelta(**{f"{unit}s": 1}), end)  # noqa: DTZ901

    @property
    def length(self) -> timedelta:
        return timedelta(**{f"{self.unit}s": 1})

    def column(self, time: str = "admitted_at") -> str:
        return f"date_trunc('{self.unit}', {time})::TIMESTAMP AS time"

    def x(self) -> alt.X:
        axis = alt.Axis(format="%b %d" if self.unit == "day" else "%a %H:%M", grid=False)
        return alt.X("time:T", title="UTC", axis=axis)


class Charts:
    """Each gives an Altair chart, of days, hours or minutes as suits the span."""

    def __init__(self, box: "Box") -> None:
        self._box = box

    def finish(self, chart: AnyChart, title: str, note: str = "") -> AnyChart:
        """Sizes and titles a chart of your own like these, and labels generated data."""
        notes = [note, "Generated demo data." if self._box.is_generated else ""]
        if isinstance(chart, alt.Chart | alt.LayerChart) and chart.width is alt.Undefined:
            chart = chart.properties(width=WIDTH, height=HEIGHT)
        subtitle = " ".join(filter(None, notes))
        return chart.properties(
            title=alt.Title(title, subtitle=subtitle, subtitleColor="gray", anchor="start")
        )

    def revenue(
        self,
        since: Moment = "30d",
        until: Moment | None = None,
        *,
        by: Group = "model",
        tenant: str | None = None,
        model: str | None = None,
    ) -> alt.Chart:
        """Charges for requests, without fees and refunds."""
        steps = _Steps.of(since, until)
        records = self._records(steps, tenant, model)
        rows = self._grouped(steps, by, "sum(cost)::DOUBLE AS revenue", records)
        y = alt.Y("revenue:Q", title=f"{self._box.currency} per {steps.unit}")
        return self._bars(rows, steps, y, alt.Color(f"{by}:N"), f"Revenue by {by}")

    def tokens(
        self,
        since: Moment = "30d",
        until: Moment | None = None,
        *,
        tenant: str | None = None,
        model: str | None = None,
    ) -> alt.Chart:
        steps = _Steps.of(since, until)
        rows = self._box.sql(
            f"""SELECT {steps.column()}, sum(cached_tokens)::DOUBLE AS "cached prompt",
                    sum(prompt_tokens - cached_tokens)::DOUBLE AS "fresh prompt",
                    sum(completion_tokens)::DOUBLE AS output
                FROM {self._records(steps, tenant, model)} GROUP BY ALL"""
        ).df()
        y = alt.Y("tokens:Q", title=f"tokens per {steps.unit}", axis=alt.Axis(format="~s"))
        long = rows.melt("time", var_name="kind", value_name="tokens")
        return self._bars(long, steps, y, alt.Color("kind:N"), "Tokens")

    def latency(
        self,
        since: Moment = "30d",
        until: Moment | None = None,
        *,
        by: Group = "pool",
        tenant: str | None = None,
        model: str | None = None,
    ) -> alt.Chart:
        """The time to the first token, without the lines of batches."""
        steps = _Steps.of(since, until)
        figures = ", ".join(
            f"approx_quantile(first_token_us, 0.{share}) / 1000 AS p{share}" for share in (50, 95)
        )
        records = self._records(steps, tenant, model)
        records += " AND first_token_us IS NOT NULL AND batch_id IS NULL"
        rows = self._grouped(steps, by, figures, records)
        long = rows.melt(["time", by], var_name="percentile", value_name="ms")
        lines = _lines(long, steps, alt.Y("ms:Q", title="milliseconds"), by)
        dashes = alt.StrokeDash(
            "percentile:N",
            legend=alt.Legend(symbolStrokeColor="gray", symbolType="stroke", symbolSize=400),
        )
        lines = lines.encode(strokeDash=dashes)
        return self.finish(lines, "Time to the first token", _empty(rows))

    def hit_rate(
        self,
        since: Moment = "30d",
        until: Moment | None = None,
        *,
        by: Group = "model",
        tenant: str | None = None,
        model: str | None = None,
    ) -> alt.Chart:
        """Of prompt tokens. Embeddings, which write nothing, are left out."""
        steps = _Steps.of(since, until)
        rate = "sum(cached_tokens) / sum(prompt_tokens) AS hit_rate"
        records = self._records(steps, tenant, model)
        records += " AND completion_tokens > 0 AND prompt_tokens > 0"
        rows = self._grouped(steps, by, rate, records)
        y = alt.Y("hit_rate:Q", title="prompt tokens that were cached")
        lines = _lines(rows, steps, y.axis(format="%").scale(domain=[0, 1]), by)
        return self.finish(lines, f"Prefix-cache hit rate by {by}", _empty(rows))

    def gpu_use(self, since: Moment = "7d", until: Moment | None = None) -> alt.Chart:
        steps = _Steps.of(since, until)
        if timedelta(days=4) < steps.end - steps.start < timedelta(days=15):
            steps = _Steps("hour", steps.start, steps.end)
        rows = self._box.sql(
            f"""SELECT {steps.column("minute_at")}, gpu_index AS gpu, avg(busy_percent) AS busy,
                    mode(model) AS model
                FROM gpu_samples WHERE day BETWEEN ?::DATE AND ?::DATE
                    AND minute_at >= ? AND minute_at < ?
                GROUP BY ALL HAVING busy IS NOT NULL""",
            [steps.start, steps.end] * 2,
        ).df()
        shade = alt.Color("busy:Q", title="% busy").scale(scheme="blues", domain=[0, 100])
        chart: alt.Chart = alt.Chart(rows.assign(end=rows["time"] + steps.length)).mark_rect()
        chart = chart.encode(
            steps.x(), alt.X2("end:T"), alt.Y("gpu:O", title="GPU"), shade, tooltip=_tips(rows)
        )
        return self.finish(chart, "GPU use", _empty(rows) or "White: no reading.")

    def slo(self, days: int = 28, *, pool: str | None = None, tier: str | None = None) -> alt.Chart:
        """Each day's burn rate. It needs a running box."""
        if days < 1:
            raise Invalid("Give 1 day or more.")
        step = 60 * (24 if days > 4 else 1)
        histories = slo.history(
            self._box.connection, pool, tier=tier, minutes=days * 24 * 60, step_minutes=step
        )
        rows = pandas.DataFrame(
            [
                (to_utc(point.at), f"{history.pool}: {_SLIS[sli]}", burn, point.indicators.requests)
                for history in histories
                for point in history.points
                for sli, burn in point.burn.items()
            ],
            columns=["time", "objective", "burn", "requests"],
        ).astype({"time": "datetime64[us]"})
        steps = _Steps.of(f"{days}d", None)
        scale = alt.Scale(
            type="threshold", domain=[0.5, 1, 3], range=["#cfe3f0", "#7fb1d3", "#f5a24b", "#c8372d"]
        )
        cells = alt.Chart(rows.assign(end=rows["time"] + timedelta(minutes=step)))
        chart: alt.Chart = cells.mark_rect(stroke="white").encode(
            steps.x(),
            alt.X2("end:T"),
            alt.Y("objective:N", title=None),
            alt.Color("burn:Q", title="burn rate", scale=scale),
            tooltip=_tips(rows),
        )
        note = "Above 1, the error budget goes faster than it may. White: no requests."
        return self.finish(chart, "Service objectives of today's pools", _empty(rows) or note)

    def _records(self, steps: _Steps, tenant: str | None, model: str | None) -> str:
        chosen = Selection(tenant=tenant, model=model, since=steps.start, until=steps.end)
        chosen.require_known(lambda query: self._box.sql(query).fetchall())
        return chosen.rows()

    def _grouped(self, steps: _Steps, by: Group, figures: str, records: str) -> pandas.DataFrame:
        if by not in _GROUPS:
            raise Invalid(f"A chart cannot be by {by!r}. Choose from: {', '.join(_GROUPS)}.")
        return self._box.sql(
            f"""WITH largest AS (
                    SELECT {by} FROM {records} GROUP BY ALL
                    ORDER BY sum(cost_nano) DESC LIMIT {_MOST_GROUPS}
                )
                SELECT {steps.column()}, if({by} IN (FROM largest), {by}, '(others)') AS {by},
                    {figures}
                FROM {records} GROUP BY 1, 2 ORDER BY 1, 2"""
        ).df()

    def _bars(
        self, rows: pandas.DataFrame, steps: _Steps, y: alt.Y, color: alt.Color, title: str
    ) -> alt.Chart:
        ends = rows["time"] + steps.length
        drawn = rows.assign(end=ends - steps.length / 8, partial=ends > steps.end)
        chart: alt.Chart = alt.Chart(drawn).mark_bar(orient="vertical")
        chart = chart.encode(
            steps.x(),
            alt.X2("end:T"),
            y.stack("zero"),
            color,
            opacity=alt.condition("datum.partial", alt.value(0.45), alt.value(1)),
            tooltip=_tips(rows),
        )
        note = f"The pale {steps.unit} is not over." if drawn["partial"].any() else ""
        return self.finish(chart, title, _empty(rows) or note)


def _lines(rows: pandas.DataFrame, steps: _Steps, y: alt.Y, by: Group) -> alt.Chart:
    # A line needs two points, and a new box has one.
    is_sparse = rows["time"].nunique() < 12
    chart = alt.Chart(rows).mark_line(point=is_sparse)
    lines: alt.Chart = chart.encode(steps.x(), y, alt.Color(f"{by}:N"), tooltip=_tips(rows))
    return lines


def _tips(rows: pandas.DataFrame) -> list[alt.Tooltip]:
    kinds = {"M": ("T", "%Y-%m-%d %H:%M"), "f": ("Q", ",.2f")}
    styles = {name: kinds.get(dtype.kind, ("N", "")) for name, dtype in rows.dtypes.items()}
    return [
        alt.Tooltip(f"{name}:{kind}", format=style or alt.Undefined)
        for name, (kind, style) in styles.items()
    ]


def _empty(rows: pandas.DataFrame) -> str:
    return "Nothing was recorded in this time." if rows.empty else ""
