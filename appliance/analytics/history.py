"""Books generated requests in bulk, for demonstrations and benchmarks."""

from collections.abc import Iterable, Mapping
from typing import Any

from appliance.billing.charges import THE_BOX
from appliance.billing.price import Rates
from appliance.clock import day_of
from appliance.errors import Conflict, Invalid
from appliance.store.database import Store

_DEFAULTS = {
    **dict.fromkeys(("rollout_id", "adapter_id", "engine_id", "batch_id", "error_code")),
    **dict.fromkeys(("queue_us", "first_token_us", "duration_us", "tool_calls_valid")),
    "tier": "shared",
    "model_id": 0,
    "arm": "champion",
    "endpoint": "chat",
    "streamed": True,
    "cached_tokens": 0,
    "estimated": False,
    "outcome": "completed",
    "status": 200,
    "finish_reason": "stop",
}
_REQUIRED = (
    *("id", "tenant_id", "key_id", "model", "pool_id", "price_id", "admitted_at"),
    *("prompt_tokens", "completion_tokens"),
)
_DERIVED = ("day", "settled_at", "input_nano", "cached_nano", "output_nano", "cost_nano")
_COLUMNS = (*_DEFAULTS, *_REQUIRED, *_DERIVED)
_INSERT = f"INSERT INTO requests ({', '.join(_COLUMNS)}) VALUES (:{', :'.join(_COLUMNS)})"
_NEW = f"requests WHERE seq > :after AND tenant_id != {THE_BOX}"
_SUMMING = (
    f"""INSERT INTO totals (tenant_id, day, key_id, model, price_id,
            requests, prompt_tokens, cached_tokens, completion_tokens, cost_nano)
        SELECT tenant_id, day, key_id, model, price_id, count(*), sum(prompt_tokens),
            sum(cached_tokens), sum(completion_tokens), sum(cost_nano)
        FROM {_NEW} GROUP BY 1, 2, 3, 4, 5
        ON CONFLICT DO UPDATE SET requests = requests + excluded.requests,
            prompt_tokens = prompt_tokens + excluded.prompt_tokens,
            cached_tokens = cached_tokens + excluded.cached_tokens,
            completion_tokens = completion_tokens + excluded.completion_tokens,
            cost_nano = cost_nano + excluded.cost_nano""",
    *(
        f"""INSERT INTO spend (tenant_id, key_id, month, spent_nano, held_nano)
            SELECT tenant_id, {key}, substr(day, 1, 7), sum(cost_nano), 0
            FROM {_NEW} GROUP BY 1, 2, 3
            ON CONFLICT DO UPDATE SET spent_nano = spent_nano + excluded.spent_nano"""
        for key in ("key_id", "''")
    ),
    f"""UPDATE accounts SET balance_nano = balance_nano - cost
        FROM (SELECT tenant_id AS payer, sum(cost_nano) AS cost FROM {_NEW} GROUP BY 1)
        WHERE tenant_id = payer""",
)
_OVERDRAWN = """SELECT name FROM tenants JOIN accounts ON tenant_id = id
                WHERE balance_nano < -credit_line_nano"""


def load_history(store: Store, requests: Iterable[Mapping[str, Any]]) -> int:
    """Books all of them or none, in one long transaction: do it before the box starts.

    Each has the store's columns. Those in `_REQUIRED` must be given, oldest first; the day, the
    rates and the cost follow from them. Tenants, prices and enough credit must be there already.
    """
    with store.write():
        found = store.execute("SELECT id, input_nano, cached_nano, output_nano FROM prices")
        prices = {0: Rates(0, 0, 0)} | {number: Rates(*rates) for number, *rates in found}
        open_from = store.value("SELECT open_from FROM box")
        after = store.value("SELECT coalesce(max(seq), 0) FROM requests")
        rows = (_complete(request, prices, open_from) for request in requests)
        count = store.connection.executemany(_INSERT, rows).rowcount
        for summing in _SUMMING:
            store.execute(summing, {"after": after})
        if name := store.value(_OVERDRAWN):
            raise Conflict(f"Tenant '{name}' cannot pay for this history. Top it up first.")
    return count


def _complete(given: Mapping[str, Any], prices: dict[int, Rates], open_from: str) -> dict[str, Any]:
    row: dict[str, Any] = {**_DEFAULTS, **given}
    if len(row) != len(_DEFAULTS) + len(_REQUIRED) or any(name not in row for name in _REQUIRED):
        wrong = sorted(row.keys() ^ {*_DEFAULTS, *_REQUIRED})
        raise Invalid(f"A request of the history lacks, or must not have: {', '.join(wrong)}.")
    if (rates := prices.get(row["price_id"])) is None:
        raise Invalid(f"There is no price {row['price_id']}. Set the prices first.")
    if (day := day_of(row["admitted_at"])) < open_from:
        raise Conflict(f"{day} is in a closed month. Load history before the box first starts.")
    return row | {
        "day": day,
        "settled_at": row["admitted_at"] + (row["duration_us"] or 0),
        "input_nano": rates.input_nano,
        "cached_nano": rates.cached_nano,
        "output_nano": rates.output_nano,
        "cost_nano": rates.cost(
            row["prompt_tokens"], row["cached_tokens"], row["completion_tokens"]
        ),
    }
