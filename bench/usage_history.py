"""Queries on years of usage against one plain Parquet file: `python -m bench.usage_history`.

Records are generated inside DuckDB and written as packed files of the export's size and format.
One file's worth also goes through the store and the live export, a round at a time, and is pruned.
Times are CPU time. A ratio is the median of pairs that ran back to back.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date, timedelta
from operator import truediv
from pathlib import Path

from appliance import clock
from appliance.analytics import duck
from appliance.analytics.export import compact, export
from appliance.analytics.folder import UsageFolder
from appliance.analytics.parquet_file import GRACE
from appliance.analytics.pruning import prune
from appliance.analytics.sources import REQUESTS
from appliance.analytics.summaries import Selection, summary_query
from appliance.analytics.tuning import UsageSettings
from appliance.analytics.views import open_usage
from appliance.analytics.writing import FILE_ROWS, FORMAT
from appliance.host.home import Home
from appliance.store.database import Store

FIRST_DAY, DAYS = date(2031, 1, 1), 300
MONTH = """SELECT tenant, model, sum(cost_nano) FROM {} WHERE day >= '2031-01-01'
           AND day < '2031-02-01' GROUP BY ALL ORDER BY ALL"""
ONE_DAY = """SELECT tenant, model, sum(cost_nano) FROM {} WHERE day = '2031-01-15'
             GROUP BY ALL ORDER BY ALL"""
THAT_DAY = "usage_between('2031-01-15', '2031-01-15')"
THAT_SELECTION = Selection(since="2031-01-15", until="2031-01-16")
PAIRS = 31

# 200 tenants of very unequal size, with 3 keys each; 4 models; lengths and times spread over
# decades; ids as the gateway mints them, with 74 random bits.
_GENERATED = """
    WITH drawn AS (
        SELECT range + 1 AS seq, (200 * random() ** 3)::INT + 1 AS tenant_id,
            floor(4 * random() ** 2)::INT + 1 AS model_id, random() AS luck,
            {midnight} + floor((range - {first} + random()) * {gap})::BIGINT AS us,
            exp(4 + 5 * random())::BIGINT AS prompt_tokens,
            exp(2 + 5 * random())::BIGINT AS completion_tokens,
            if(random() < 0.2, exp(8 + 6 * random()), 0)::BIGINT AS queue_us
        FROM range({start}, {end})
    ), timed AS (
        SELECT *,
            if(random() < 0.5, floor(prompt_tokens * random() / 16) * 16, 0)::BIGINT AS cached,
            queue_us + (20000 + prompt_tokens * 60 * random())::BIGINT AS first_token_us,
            (completion_tokens * (15000 + 10000 * random()))::BIGINT AS decoding_us,
            printf('%012x', us // 1000) AS minted
        FROM drawn
    )
    SELECT *, minted[:8] || '-' || minted[9:] || '-7' || (uuid()::VARCHAR)[16:] AS request_id,
        DATE '{day}' AS day, make_timestamp(us) AS admitted_at,
        first_token_us + decoding_us AS duration_us,
        make_timestamp(us + duration_us + (2000 * random())::INT) AS settled_at, false AS internal,
        'tenant-' || tenant_id AS tenant,
        'key-' || tenant_id || '-' || floor(3 * random())::INT AS key_id,
        if(tenant_id % 9 = 0, 'reserved', 'shared') AS tier, 'model-' || model_id AS model,
        '1' AS version, 'champion' AS arm, NULL AS rollout_id, NULL AS adapter_id, NULL AS adapter,
        model_id AS pool_id, 'pool-' || model_id AS pool,
        model_id * 2 + (random() < 0.5)::INT AS engine_id,
        if(random() < 0.9, 'chat', 'completions') AS endpoint, random() < 0.7 AS streamed,
        NULL AS batch_id, cached AS cached_tokens, false AS estimated, model_id AS price_id,
        model_id * 350000000 AS input_nano, model_id * 65000000 AS cached_nano,
        model_id * 1100000000::BIGINT AS output_nano,
        model_id * ((prompt_tokens - cached) * 350 + cached * 65 + completion_tokens * 1100)
            AS cost_nano,
        if(luck < 0.02, 499, 200) AS status, NULL AS error_code,
        if(luck < 0.02, NULL, if(luck < 0.2, 'length', 'stop')) AS finish_reason,
        if(luck < 0.02, 'client_left', 'completed') AS outcome, NULL AS tool_calls_valid
    FROM timed"""


def generated(number: int, a_day: int, start: int, end: int) -> str:
    """Rows `start` to `end` of day `number`."""
    day, first = FIRST_DAY + timedelta(days=number), number * a_day
    midnight = (day - date(1970, 1, 1)).days * clock.DAY
    source = _GENERATED.format(
        day=day,
        midnight=midnight,
        first=first,
        gap=clock.DAY / a_day,
        start=first + start,
        end=first + end,
    )
    columns = ", ".join(f'"{name}"::{kind} AS "{name}"' for name, kind, _ in REQUESTS.columns)
    return f"SELECT {columns} FROM ({source})"


def new_home(root: Path) -> Home:
    from appliance.store.migrations import migrate

    home = Home(root)
    home.prepare()
    migrate(home.store)
    with Store(home.store) as store:
        export(home, store, 0)
    return home


def fill(root: Path, a_day: int, distinct_days: int) -> None:
    """`long` has all the days, and `short` a tenth of them."""
    long, short = (UsageFolder(new_home(root / name).usage) for name in ("long", "short"))
    db = duck.connect(threads="1", disabled_optimizers="statistics_propagation")
    for number in range(DAYS):
        for start in range(0, a_day, FILE_ROWS):
            place = "requests", str(FIRST_DAY + timedelta(days=number)), number * a_day + start + 1
            long.part(*place).parent.mkdir(exist_ok=True)
            if number < distinct_days:
                query = generated(number, a_day, start, min(a_day, start + FILE_ROWS))
                db.execute(f"COPY ({query}) TO {duck.literal(long.part(*place))} ({FORMAT})")
            else:
                long.part(*place).hardlink_to(long.part("requests", str(FIRST_DAY), start + 1))
            if number < DAYS // 10:
                short.part(*place).parent.mkdir(exist_ok=True)
                short.part(*place).hardlink_to(long.part(*place))
    # With DuckDB's defaults, and only the columns that the query reads: the easiest file to scan.
    open_usage(long.root).execute(
        f"""COPY (SELECT day, tenant, model, cost_nano FROM usage)
            TO {duck.literal(root / "plain.parquet")}"""
    )


def compare(what: str, ours: Callable[[], object], other: Callable[[], object], words: str) -> None:
    assert ours() == other() != []
    seconds: dict[Callable[[], object], list[float]] = {ours: [], other: []}
    for number in range(PAIRS):
        for run in (ours, other) if number % 2 else (other, ours):
            began = time.process_time()
            run()
            seconds[run].append(time.process_time() - began)
    low, ratio, high = statistics.quantiles(map(truediv, seconds[ours], seconds[other]))
    first, second = (statistics.median(each) * 1000 for each in seconds.values())
    print(
        f"{what}: {first:.0f} ms, against {second:.0f} ms {words}: "
        f"{ratio:.2f} times (quartiles {low:.2f} and {high:.2f})"
    )


def measure(root: Path) -> None:
    long, short = (open_usage(root / name / "usage") for name in ("long", "short"))

    def asking(db: duck.Duck, query: str) -> Callable[[], object]:
        return lambda: db.execute(query).fetchall()

    month, plain = (MONTH.format(s) for s in ("usage", duck.literal(root / "plain.parquet")))
    compare("a month", asking(long, month), asking(long, plain), "on one plain file")
    for what, query in (
        ("a day by WHERE", ONE_DAY.format("usage")),
        ("a day by usage_between", ONE_DAY.format(THAT_DAY)),
        ("a day by `tokenbooth usage`", summary_query(THAT_SELECTION, ["tenant", "model"])),
    ):
        compare(what, asking(long, query), asking(short, query), "with a tenth of the history")
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(f"peak memory of the queries: {int(peak) / 1024:.0f} MiB")


class _TimedStore(Store):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.seconds: list[float] = []

    @contextmanager
    def write(self) -> Iterator[None]:
        began = time.thread_time()
        with super().write():
            yield
        self.seconds.append(time.thread_time() - began)


def live(root: Path, a_round: int) -> None:
    home, db = new_home(root / "live"), duck.connect(threads="1")
    stored = {c.stored_as: c for c in REQUESTS.columns if c.stored_as}
    forms = {"TIMESTAMP": 'epoch_us("{}")', "DATE": '"{}"::VARCHAR'}
    values = ", ".join(forms.get(c.kind, '"{}"').format(c.name) for c in stored.values())
    rows = db.execute(f"SELECT {values} FROM ({generated(0, 333_333, 0, FILE_ROWS)})").fetchall()
    insert = f"INSERT INTO requests ({', '.join(stored)}) VALUES ({', '.join('?' * len(stored))})"
    now, seconds = 0, []
    with Store(home.store) as store:
        for number in range(1, 202):
            store.insert("tenants", name=f"tenant-{number}", created_at=0)
        for start in range(0, len(rows), a_round):
            with store.write():
                store.connection.executemany(insert, rows[start : start + a_round])
            now, began = now + 3 * clock.SECOND, time.process_time()
            export(home, store, now)
            seconds.append(time.process_time() - began)
    for rests in range(1, 4):
        compact(home, now + rests * GRACE)
    [file] = (file.stat() for file in UsageFolder(home.usage).parts("requests", str(FIRST_DAY)))
    print(
        f"live export, {a_round:,} records a round: "
        f"{statistics.mean(seconds) * 1000:.0f} ms a round "
        f"(most {max(seconds) * 1000:.0f}); {file.st_blocks * 512 / len(rows):.1f} bytes a record "
        f"on disk, {file.st_size / len(rows):.1f} with its holes"
    )
    pruned(home)


def pruned(home: Home) -> None:
    """A week later. The desk waits for each of these transactions."""
    later = (FIRST_DAY - date(1970, 1, 1) + timedelta(days=7)).days * clock.DAY
    with _TimedStore(home.store) as store:
        while not prune(home, store, UsageSettings(), later):
            pass
        assert store.value("SELECT count(*) FROM requests") == 1
        took = sorted(store.seconds)
    middle, high, most = (1000 * took[round(part * (len(took) - 1))] for part in (0.5, 0.99, 1))
    print(f"pruning, {len(took)} transactions: {middle:.1f} ms, p99 {high:.1f}, most {most:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=3_000_000, help="0 leaves the queries out")
    parser.add_argument("--live-round", type=int, default=1500, help="0 leaves the export out")
    parser.add_argument(
        "--distinct-days",
        type=int,
        default=DAYS,
        help="generate only this many; later days are links to the first one's files",
    )
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure)
        return
    with tempfile.TemporaryDirectory(prefix="usage-history-") as folder:
        root = Path(folder)
        if options.live_round:
            live(root, options.live_round)
        if not (a_day := -(-options.records // DAYS)):
            return
        fill(root, a_day, max(1, options.distinct_days))
        size = sum(file.stat().st_size for file in UsageFolder(root / "long" / "usage").files())
        each = size / a_day / DAYS
        print(f"{a_day * DAYS:,} records on {DAYS} days: {each:.1f} bytes a record", flush=True)
        # In a process of its own, for its peak of memory.
        command = [sys.executable, "-m", "bench.usage_history", "--measure", folder]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
