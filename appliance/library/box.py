"""`appliance.connect()`, and the box that it gives."""

import os
import sys
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from appliance.analytics import duck
from appliance.analytics.costs import GpuCost, NewCost
from appliance.analytics.folder import UsageFolder
from appliance.analytics.periods import Moment, to_utc
from appliance.analytics.remote import Params
from appliance.analytics.summaries import Selection, records_query
from appliance.analytics.views import View, describe_views, open_usage
from appliance.billing.verification import Verification
from appliance.client import books, fleet, slo, usage
from appliance.client.connection import Connection, ControllerAway
from appliance.errors import Invalid, NotFound, TokenboothError, Unavailable, did_you_mean
from appliance.fleet.reports import BoxStatus
from appliance.host.home import Home
from appliance.library import display
from appliance.library.arguments import Amount, nano
from appliance.library.display import Listing
from appliance.library.extra import require_extra
from appliance.library.hardware import Gpus, Pools
from appliance.library.selling import Models, Tenants
from appliance.observe.slo.views import Slo

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

    from appliance.demo.box import DemoBox
    from appliance.library.charts import Charts
    from appliance.simulator.what_if_report import Report


class Box:
    """Queries read the usage folder, or run on the box when it is reached by a URL.

    All else goes through the admin API. Calls block, and use no event loop.
    """

    def __init__(
        self, connection: Connection, folder: Path | None, demo: "DemoBox | None" = None
    ) -> None:
        # For the calls of `appliance.client` that have no method here.
        self.connection = connection
        self.folder = folder
        # Its `keys`, `url` and `home`, if this object started a demo.
        self.demo = demo
        self.tenants = Tenants(connection)
        self.models = Models(connection)
        self.pools = Pools(connection)
        self.gpus = Gpus(connection)
        display.teach_ipython()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """A demo stops, and its temporary home is deleted. Any other box goes on serving."""
        self.connection.close()
        if "db" in vars(self):
            self.db.close()
        if self.demo:
            self.demo.stop()

    @cached_property
    def db(self) -> duck.Duck:
        """DuckDB's own connection, as for JupySQL. From a URL it has no views, only results."""
        return open_usage(self.folder) if self.folder else duck.connect()

    def sql(self, query: str, params: Params | None = None) -> "DuckDBPyRelation":
        """`params` fill `?` or `$name`. The result has `.df()`, `.pl()` and `.to_arrow_table()`."""
        import duckdb

        if isinstance(params, str | bytes):
            raise Invalid("Give the parameters as a list, such as ['acme'], or as a dict.")
        if self.folder is None:
            return usage.run_query(self.connection, query, params).load(self.db)
        try:
            relation: DuckDBPyRelation | None = self.db.sql(query, params=params)
        except duckdb.Error as error:
            raise Invalid(duck.first_line(error)) from None
        if relation is None:
            raise Invalid("The query holds no statement. Give one, such as `FROM usage`.")
        return relation

    def value(self, query: str, params: Params | None = None) -> Any:
        """The first column of the first row, or None if there is no row."""
        import duckdb

        try:
            rows = self.sql(query, params).limit(1).fetchall()
        except duckdb.Error as error:
            raise Invalid(duck.first_line(error)) from None
        return rows[0][0] if rows else None

    def usage(
        self,
        tenant: str | None = None,
        *,
        model: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        month: str | None = None,
        internal: bool = False,
    ) -> "DuckDBPyRelation":
        """One row a request. A time is UTC, or a span such as `7d`; `until` is left out."""
        chosen = Selection(
            tenant=tenant, model=model, since=since, until=until, month=month, internal=internal
        )
        chosen.require_known(lambda query: self.sql(query).fetchall())
        return self.sql(records_query(chosen))

    def views(self) -> Listing[View]:
        return Listing(describe_views(), ("name", "meaning"))

    def describe(self, view: str) -> View:
        """What each of its columns means."""
        known = {each.name: each for each in describe_views()}
        if view not in known:
            hint = did_you_mean(view, known) or " See `box.views()`."
            raise NotFound(f"There is no view {view!r}.{hint}")
        return known[view]

    @cached_property
    def charts(self) -> "Charts":
        require_extra("altair", "pandas")
        from appliance.library.charts import Charts

        return Charts(self)

    @cached_property
    def is_generated(self) -> bool:
        """Whether it is a demo, whoever started it."""
        return bool(self.value("SELECT count(*) FROM events WHERE kind = 'generated_history'"))

    @property
    def currency(self) -> str:
        return str(self.value("SELECT currency FROM tenants") or "currency units")

    @property
    def base_url(self) -> str:
        """For the OpenAI SDK, as seen from the box itself."""
        if not (url := self.status().url):
            raise Unavailable("The gateway is not running. Start the box with `tokenbooth up`.")
        return url.removesuffix("/v1") + "/v1"

    def status(self) -> BoxStatus:
        return fleet.status(self.connection)

    def slos(self) -> Listing[Slo]:
        shown = ("pool", "tier", "sli", "objective", "total", "attainment", "budget_left", "state")
        return Listing(slo.report(self.connection).slos, shown)

    def verify_ledger(self) -> Verification:
        return books.verify_ledger(self.connection)

    def set_gpu_cost(
        self, hourly: Amount, *, gpu_class: str | None = None, since: Moment | None = None
    ) -> GpuCost:
        """The first cost holds for all time, and a later one from now or from `since`."""
        start = None if since is None else to_utc(since)
        cost = NewCost(hour_nano=nano(hourly), gpu_class=gpu_class, effective_at=start)
        return usage.set_cost(self.connection, cost)

    def replay(self, model: str, **options: Any) -> "Report":
        """Plays recorded requests through the scaler: see `appliance.library.replay.replay`."""
        from appliance.library.replay import replay

        return replay(self.sql, model, **options)

    def __repr__(self) -> str:
        return f"<Box {self.connection.url or self.folder}>"

    def _repr_html_(self) -> str:
        facts: dict[str, object] = {"Box": self.connection.url or self.folder}
        try:
            if self.is_generated:
                facts["Data"] = "Generated: invented tenants on simulated GPUs, at a small scale"
            span = "SELECT sum(requests), min(day), max(day) FROM daily_revenue"
            [(requests, first, last)] = self.sql(span).fetchall()
            facts["Requests"] = f"{requests:,}, from {first} to {last}" if requests else "None yet"
            status = self.status()
            facts["Gateway"] = status.url or "Not running"
            facts["Pools"] = [f"{pool.name} ({pool.ready} ready)" for pool in status.pools]
        except TokenboothError as error:
            facts["Not known"] = str(error)
        return display.facts_html(facts)


def connect(
    where: str | os.PathLike[str] | None = None,
    token: str | None = None,
    *,
    ca_file: str | os.PathLike[str] | None = None,
    allow_plain_http: bool = False,
    or_demo: bool = False,
) -> Box:
    """`where` is a home, a copy of its `usage` folder, or the URL of an admin port.

    Without it: TOKENBOOTH_URL, else the home that commands use. With `or_demo`, a demo is started
    if no box runs in that home.
    """
    where = where or os.environ.get("TOKENBOOTH_URL")
    if isinstance(where, str) and "://" in where:
        connection = Connection(where, token, ca_file=ca_file, allow_plain_http=allow_plain_http)
        # A wrong URL or token is told now, and not at the first query.
        usage.list_costs(connection)
        return Box(connection, None)
    home = Home.find(where)
    if os.path.exists(UsageFolder(home.root).views):  # noqa: PTH110 (False where it may not look)
        return Box(Connection(home, token), home.root)
    box = Box(Connection(home, token), home.usage)
    if or_demo and not _is_running(box):
        print(f"No box is running in {home.root}, so a demo is starting.", file=sys.stderr)
        return start_demo()
    try:
        box.db  # noqa: B018
    except NotFound:
        raise NotFound(
            f"No box has run in {home.root}. Name its home or its URL, start one with "
            "`tokenbooth up`, or try `appliance.demo()`."
        ) from None
    return box


def start_demo(
    home: str | os.PathLike[str] | None = None,
    *,
    settings: str = "",
    port: int | None = None,
    seed: int = 0,
) -> Box:
    """It serves until `close`, the end of its `with` block, or Python's exit."""
    from appliance.demo.box import DemoBox

    demo = DemoBox(home, settings=settings, port=port, seed=seed)
    return Box(demo.connect(), demo.home.usage, demo)


def _is_running(box: Box) -> bool:
    """One that refuses us is running: its analyst must not be shown invented figures."""
    try:
        usage.list_costs(box.connection)
    except TokenboothError as error:
        return not isinstance(error, ControllerAway)
    return True
