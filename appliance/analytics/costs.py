"""What a GPU-hour costs the operator. Only margins use it, so it can be set for the past."""

from datetime import datetime

from msgspec import Struct

from appliance import clock
from appliance.billing.money import LARGEST_AMOUNT, NANO
from appliance.errors import Invalid, NotFound
from appliance.store.database import Store
from appliance.tenants import audit
from appliance.tenants.audit import Act
from appliance.tenants.checks import check_text
from appliance.tenants.dated_rows import dated_rows

# A year of a large box's hours still fits 64 bits.
_DEAREST = LARGEST_AMOUNT // 10**5
_LIST = """
    SELECT c.*, currency FROM gpu_costs c, box
    WHERE c.id IN (SELECT max(id) FROM gpu_costs GROUP BY gpu_class, effective_at)
    ORDER BY gpu_class, effective_at"""
_CLASSES = """
    SELECT gpu_class FROM pools WHERE gpu_class IS NOT NULL
    UNION SELECT json_extract(gpu, '$.name') FROM gpus UNION SELECT gpu_class FROM gpu_costs
    WHERE gpu_class IS NOT NULL"""


class NewCost(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    hour_nano: int
    # None: every model of GPU without a cost of its own.
    gpu_class: str | None = None
    # None: from now on, or for all time if it is the first for these GPUs.
    effective_at: datetime | None = None


class GpuCost(Struct, frozen=True, kw_only=True):
    id: int
    gpu_class: str | None
    hour_nano: int
    currency: str
    effective_at: datetime
    set_by: str


def list_costs(store: Store) -> list[GpuCost]:
    return dated_rows(store, GpuCost, _LIST)


def set_cost(store: Store, act: Act, new: NewCost) -> GpuCost:
    """A cost for the same GPUs and time replaces the earlier one."""
    if not 0 <= new.hour_nano <= _DEAREST:
        raise Invalid(f"A GPU-hour costs from 0 to {_DEAREST // NANO:,}. Give one GPU's cost.")
    check_text("model of GPU", new.gpu_class)
    with store.write():
        known = [name for (name,) in store.execute(_CLASSES)]
        if new.gpu_class is not None and new.gpu_class not in known:
            raise NotFound(
                f"The box has no GPU called '{new.gpu_class}'. "
                f"It has: {', '.join(known) or 'none'}. Leave it out to set the cost of all."
            )
        earlier = [cost for cost in list_costs(store) if cost.gpu_class == new.gpu_class]
        if new.effective_at is not None:
            effective_at = clock.from_datetime(new.effective_at)
        else:
            effective_at = act.at if earlier else 0
        if not 0 <= effective_at <= act.at + 3660 * clock.DAY:
            raise Invalid("Give a time from 1970 to ten years ahead.")
        number = store.insert(
            "gpu_costs",
            gpu_class=new.gpu_class,
            hour_nano=new.hour_nano,
            effective_at=effective_at,
            set_by=act.operator,
            created_at=act.at,
        )
        cost = next(cost for cost in list_costs(store) if cost.id == number)
        replaced = next((old for old in earlier if old.effective_at == cost.effective_at), None)
        audit.record(store, act, "cost.set", f"gpu {new.gpu_class or 'all'}", replaced, cost)
    return cost
