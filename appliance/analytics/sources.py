"""What is exported, column by column. Nothing else of the store ever reaches the usage folder.

`state/views.sql` says what each column means. A released column keeps its name and its type.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Column(NamedTuple):
    name: str
    # DuckDB's type. A TIMESTAMP is microseconds in the store, and UTC in the file.
    kind: str
    # SQLite's expression, where `r` is the source's own table.
    value: str

    @property
    def stored_as(self) -> str | None:
        """Its name in that table, unless it is looked up elsewhere or derived."""
        name = self.value.removeprefix("r.")
        return name if name != self.value and name.isidentifier() else None


@dataclass(frozen=True)
class Source:
    name: str
    table: str
    # A line each: name, type, and the expression unless it is `r.name`.
    listing: str
    joins: str = ""

    @cached_property
    def columns(self) -> list[Column]:
        lines = (line.split(maxsplit=2) for line in self.listing.strip().splitlines())
        return [Column(name, kind, (rest or [f"r.{name}"])[0]) for name, kind, *rest in lines]

    def value(self, name: str) -> str:
        return next(column.value for column in self.columns if column.name == name)

    def select(self, *leading: str) -> str:
        """Gives each row as a line of JSON, after the `leading` expressions."""
        pairs = ", ".join(f"'{column.name}', {column.value}" for column in self.columns)
        wanted = ", ".join([*leading, f"json_object({pairs})"])
        return f"SELECT {wanted} FROM {self.table} r {self.joins}"


def _day(at: str) -> str:
    return f"date({at} / 1000000, 'unixepoch')"


_TENANT = "LEFT JOIN tenants t ON t.id = r.tenant_id "
_POOL = "LEFT JOIN pools p ON p.id = r.pool_id "
_POOLS_MODEL = "LEFT JOIN models m ON m.id = p.model_id "

REQUESTS = Source(
    "requests",
    "requests",
    """
    seq BIGINT
    request_id VARCHAR r.id
    day DATE
    admitted_at TIMESTAMP
    settled_at TIMESTAMP
    internal BOOLEAN r.tenant_id = 0
    tenant_id INTEGER
    tenant VARCHAR t.name
    key_id VARCHAR
    tier VARCHAR
    model VARCHAR
    model_id INTEGER
    version VARCHAR m.version
    arm VARCHAR
    rollout_id INTEGER
    adapter_id INTEGER
    adapter VARCHAR a.name
    pool_id INTEGER
    pool VARCHAR p.name
    engine_id INTEGER
    endpoint VARCHAR
    streamed BOOLEAN
    batch_id VARCHAR
    prompt_tokens BIGINT
    cached_tokens BIGINT
    completion_tokens BIGINT
    estimated BOOLEAN
    price_id INTEGER
    input_nano BIGINT
    cached_nano BIGINT
    output_nano BIGINT
    cost_nano BIGINT
    queue_us BIGINT
    first_token_us BIGINT
    duration_us BIGINT
    status INTEGER
    error_code VARCHAR
    finish_reason VARCHAR
    outcome VARCHAR
    tool_calls_valid BOOLEAN
    """,
    f"""{_TENANT} {_POOL} LEFT JOIN models m ON m.id = r.model_id
        LEFT JOIN adapters a ON a.id = r.adapter_id""",
)
REFUSALS = Source(
    "refusals",
    "refusal_rises",
    f"""
    seq BIGINT
    day DATE {_day("r.minute_at")}
    minute_at TIMESTAMP
    tenant_id INTEGER
    tenant VARCHAR t.name
    pool_id INTEGER
    pool VARCHAR p.name
    model VARCHAR m.name
    code VARCHAR
    count BIGINT
    """,
    _TENANT + _POOL + _POOLS_MODEL,
)
EVENTS = Source(
    "events",
    "events",
    f"""
    seq BIGINT r.id
    day DATE {_day("r.at")}
    happened_at TIMESTAMP r.at
    severity VARCHAR
    kind VARCHAR
    subject VARCHAR
    message VARCHAR
    """,
)
POOL_SAMPLES = Source(
    "pool_samples",
    "pool_samples",
    f"""
    seq BIGINT
    day DATE {_day("r.minute_at")}
    minute_at TIMESTAMP
    pool_id INTEGER
    pool VARCHAR p.name
    model VARCHAR m.name
    version VARCHAR m.version
    ready_engines DOUBLE
    slots DOUBLE
    running DOUBLE
    waiting DOUBLE
    engine_waiting DOUBLE
    kv_use DOUBLE
    peak_running INTEGER
    peak_waiting INTEGER
    arrivals BIGINT
    shed BIGINT
    """,
    _POOL + _POOLS_MODEL,
)
GPU_SAMPLES = Source(
    "gpu_samples",
    "gpu_samples",
    f"""
    seq BIGINT
    day DATE {_day("r.minute_at")}
    minute_at TIMESTAMP
    gpu VARCHAR r.uuid
    gpu_index INTEGER
    gpu_class VARCHAR
    simulated BOOLEAN
    standing VARCHAR
    engine_id INTEGER
    pool VARCHAR p.name
    model VARCHAR m.name
    memory_bytes BIGINT
    busy_percent DOUBLE
    used_bytes BIGINT
    watts DOUBLE
    celsius DOUBLE
    throttled BOOLEAN
    """,
    f"""LEFT JOIN engines e ON e.id = r.engine_id LEFT JOIN pools p ON p.id = e.pool_id
        {_POOLS_MODEL}""",
)
CREDITS = Source(
    "credits",
    "credits",
    """
    seq BIGINT r.id
    day DATE
    booked_at TIMESTAMP r.at
    tenant_id INTEGER
    kind VARCHAR
    amount_nano BIGINT
    funding VARCHAR
    reference VARCHAR
    charge VARCHAR
    reason VARCHAR
    operator VARCHAR
    """,
)
# Tables whose rows never change. Each has a rising `seq` and a `day`.
LOGS = (REQUESTS, REFUSALS, EVENTS, POOL_SAMPLES, GPU_SAMPLES, CREDITS)

# The ledger's own totals, a file a day. It is written again when the day gets requests.
CHARGES = Source(
    "charges",
    "totals",
    """
    day DATE
    tenant_id INTEGER
    model VARCHAR
    requests BIGINT sum(r.requests)
    prompt_tokens BIGINT sum(r.prompt_tokens)
    cached_tokens BIGINT sum(r.cached_tokens)
    completion_tokens BIGINT sum(r.completion_tokens)
    cost_nano BIGINT sum(r.cost_nano)
    """,
)

_TENANTS = Source(
    "tenants",
    "tenants",
    """
    tenant_id INTEGER r.id
    tenant VARCHAR r.name
    external_id VARCHAR
    state VARCHAR
    tier VARCHAR
    weight DOUBLE
    rpm BIGINT
    tpm BIGINT
    streams BIGINT
    budget_nano BIGINT
    credit_line_nano BIGINT
    currency VARCHAR box.currency
    created_at TIMESTAMP
    """,
    ", box",
)
_ACCOUNTS = Source(
    "accounts",
    "accounts",
    """
    tenant_id INTEGER
    balance_nano BIGINT
    arrears_nano BIGINT
    """,
)
_FEES = Source(
    "fees",
    "fee_charges",
    """
    day DATE
    booked_at TIMESTAMP r.at
    tenant_id INTEGER
    name VARCHAR
    reference VARCHAR
    amount_nano BIGINT
    """,
)
_PRICES = Source(
    "prices",
    "prices",
    """
    price_id INTEGER r.id
    model VARCHAR
    tier VARCHAR
    tenant_id INTEGER
    input_nano BIGINT
    cached_nano BIGINT
    output_nano BIGINT
    effective_at TIMESTAMP
    state VARCHAR
    created_at TIMESTAMP
    """,
)
_ENGINE_RUNS = Source(
    "engine_runs",
    "engines",
    """
    engine_id INTEGER r.id
    pool_id INTEGER
    pool VARCHAR p.name
    model VARCHAR m.name
    version VARCHAR m.version
    device VARCHAR p.device
    gpu_class VARCHAR p.gpu_class
    gpus VARCHAR[] json(r.gpus)
    slots INTEGER
    kv_tokens BIGINT
    state VARCHAR
    started_at TIMESTAMP r.created_at
    ready_at TIMESTAMP
    draining_at TIMESTAMP
    ended_at TIMESTAMP
    """,
    _POOL + _POOLS_MODEL,
)
_GPU_COSTS = Source(
    "gpu_costs",
    "gpu_costs",
    """
    cost_id INTEGER r.id
    gpu_class VARCHAR
    hour_nano BIGINT
    effective_at TIMESTAMP
    """,
)
_REVISION = "SELECT revision FROM box"
# Small tables that are written whole, each with a cheap query whose answer moves when it does.
TABLES = {
    _TENANTS: _REVISION,
    _ACCOUNTS: """SELECT (SELECT max(seq) FROM requests), (SELECT max(id) FROM credits),
                      (SELECT count(*) FROM fee_charges), revision FROM box""",
    _FEES: "SELECT count(*) FROM fee_charges",
    _PRICES: _REVISION,
    _ENGINE_RUNS: _REVISION,
    _GPU_COSTS: "SELECT max(id) FROM gpu_costs",
}
