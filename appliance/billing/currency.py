"""A box has one currency. Amounts carry no unit, so it cannot change under them."""

from appliance import clock
from appliance.errors import Conflict
from appliance.store.database import Store
from appliance.tenants import audit

_HOLDS_MONEY = """
    SELECT EXISTS (SELECT 1 FROM credits) OR EXISTS (SELECT 1 FROM totals WHERE cost_nano > 0)
        OR EXISTS (SELECT 1 FROM fees)
"""


def box_currency(store: Store) -> str:
    return str(store.value("SELECT currency FROM box"))


def check_currency(store: Store, currency: str) -> None:
    kept = box_currency(store)
    if kept != currency and store.value(_HOLDS_MONEY):
        raise Conflict(
            f"This box keeps its books in {kept}, and its settings say {currency}. Set "
            f'currency = "{kept}" under [billing] in settings.toml, or start a new home.'
        )


def fix_currency(store: Store, currency: str) -> None:
    with store.write():
        kept = box_currency(store)
        if kept == currency:
            return
        check_currency(store, currency)
        store.execute("UPDATE box SET currency = ?", [currency])
        act = audit.Act(audit.BOX, clock.now())
        audit.record(store, act, "box.currency", "box", {"currency": kept}, {"currency": currency})
