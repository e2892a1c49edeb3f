"""The desk's view of money: what the store says, plus what the desk has yet to commit.

Normally that is one batch. While the store fails it is everything since, and the figures that
were last read stand in for a store that cannot even be read.
"""

import sqlite3
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from appliance.billing import journal
from appliance.billing.charges import Charge, Ending, OpenRequest
from appliance.billing.holds import Purse
from appliance.clock import Micros
from appliance.errors import StoreUnavailable
from appliance.store.database import Store, store_faults

# A tenant's account, or its spending: (tenant,), (tenant, key or ""), (tenant, key or "", month).
_Scope = tuple[int] | tuple[int, str] | tuple[int, str, str]

_READ = {
    1: """SELECT arrears_nano - balance_nano, held_nano, arrears_nano
          FROM accounts WHERE tenant_id = ?""",
    2: """SELECT coalesce(sum(spent_nano), 0), coalesce(sum(held_nano), 0)
          FROM spend WHERE tenant_id = ? AND key_id = ?""",
    3: """SELECT spent_nano, held_nano
          FROM spend WHERE tenant_id = ? AND key_id = ? AND month = ?""",
}


@dataclass(slots=True)
class _Position:
    used: int = 0
    held: int = 0
    arrears: int = 0


@dataclass(frozen=True, slots=True)
class SpendingTerms:
    tenant_id: int
    key_id: str
    credit_line_nano: int
    budget_nano: int | None
    key_limit_nano: int | None
    key_limit_monthly: bool


class Books:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._last_read: dict[_Scope, _Position] = {}
        self._uncommitted: dict[_Scope, _Position] = defaultdict(_Position)
        self._holds: dict[str, OpenRequest] = {}
        self._checkpoints: dict[str, OpenRequest] = {}
        self._settlements: list[journal.Settlement] = []

    @property
    def has_changes(self) -> bool:
        return bool(self._holds or self._checkpoints or self._settlements)

    @property
    def pending_settlements(self) -> int:
        return len(self._settlements)

    def purses(self, terms: SpendingTerms, month: str) -> list[Purse] | None:
        """None while the tenant is in arrears. Raises when nothing is known of its money."""
        tenant = terms.tenant_id
        account = self._position((tenant,))
        left = terms.credit_line_nano - account.used
        if account.arrears or left < 0:
            return None
        purses = [Purse("balance", left, account.held)]
        if terms.budget_nano is not None:
            spent = self._position((tenant, "", month))
            purses.append(Purse("budget", terms.budget_nano - spent.used, spent.held))
        if terms.key_limit_nano is not None:
            key = terms.key_id
            spent = self._position(
                (tenant, key, month) if terms.key_limit_monthly else (tenant, key)
            )
            purses.append(Purse("key_limit", terms.key_limit_nano - spent.used, spent.held))
        return purses

    def hold(self, request: OpenRequest) -> None:
        self._holds[request.id] = request
        self._shift(request, 0, request.hold_nano)

    def checkpoint(self, request: OpenRequest) -> None:
        """Notes that the request's engine or counts have changed."""
        if request.id not in self._holds:
            self._checkpoints[request.id] = request

    def withdraw(self, request: OpenRequest) -> bool:
        """Forgets a request without a record, if its hold has not been committed."""
        if self._holds.pop(request.id, None) is None:
            return False
        self._shift(request, 0, -request.hold_nano)
        return True

    def settle(self, request: OpenRequest, ending: Ending, charge: Charge, at: Micros) -> None:
        self._checkpoints.pop(request.id, None)
        self._settlements.append((request, ending, charge, at))
        self._shift(request, charge.cost_nano, -request.hold_nano)

    def write(self) -> None:
        """Inside a transaction. Everything stays pending until `committed`."""
        holds, checkpoints = self._holds.values(), self._checkpoints.values()
        journal.write_batch(self._store.connection, holds, checkpoints, self._settlements)

    def committed(self) -> None:
        for scope, change in self._uncommitted.items():
            if known := self._last_read.get(scope):
                known.used += change.used
                known.held += change.held
        self._uncommitted.clear()
        self._holds.clear()
        self._checkpoints.clear()
        self._settlements.clear()

    def _position(self, scope: _Scope) -> _Position:
        try:
            rows = self._store.connection.execute(_READ[len(scope)], scope).fetchall()
            self._last_read[scope] = _Position(*rows[0]) if rows else _Position()
        except sqlite3.Error:
            excused = (StoreUnavailable,) if scope in self._last_read else ()
            with suppress(*excused), store_faults():
                raise
        stored, change = self._last_read[scope], self._uncommitted.get(scope)
        if change is None:
            return stored
        return _Position(stored.used + change.used, stored.held + change.held, stored.arrears)

    def _shift(self, request: OpenRequest, used: int, held: int) -> None:
        tenant, key, month = request.tenant_id, request.key_id, request.month
        for scope in ((tenant,), (tenant, "", month), (tenant, key, month), (tenant, key)):
            change = self._uncommitted[scope]
            change.used += used
            change.held += held
