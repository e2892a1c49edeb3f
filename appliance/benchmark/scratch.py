"""A whole gateway with a home of its own, and no controller, in front of the mock engine."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from appliance import clock
from appliance.benchmark.servers import free_port, listening
from appliance.billing.credit import TopUp, top_up
from appliance.billing.money import parse_amount
from appliance.host.home import Home
from appliance.host.preparation import prepare_box
from appliance.host.settings import Settings
from appliance.store.database import Store
from appliance.tenants.audit import Act
from appliance.tenants.keys import KeyTerms, add_key
from appliance.tenants.tenants import NewTenant, add_tenant

MODEL = "sim-chat"
# Terms for a tenant whose limits are counted, and never reached.
UNCAPPED: dict[str, Any] = {"rpm": 10**7, "tpm": 10**11, "streams": 10**5}
_SLOTS = 16_384
_CONTEXT = 131_072


class Scratch(NamedTuple):
    home: Home
    port: int
    # Of the root of the gateway's processes.
    pid: int
    key: str
    # Of a tenant that may send one request a minute.
    capped_key: str

    def billed_tokens(self) -> dict[str, int]:
        """The output tokens of each request that was charged by the engine's own counts."""
        charged = """SELECT id, completion_tokens FROM requests
                     WHERE outcome = 'completed' AND cost_nano > 0 AND NOT estimated"""
        with Store(self.home.store) as store:
            return dict(store.execute(charged))


@contextmanager
def scratch_gateway(
    folder: Path, engine: Path, settings: str = "", workers: int = 1
) -> Iterator[Scratch]:
    """`settings` are more lines for `[gateway]`."""
    home, port = Home(folder), free_port()
    home.prepare()
    home.settings.write_text(f"[gateway]\nworkers = {workers}\n{settings}\n", encoding="utf-8")
    prepare_box(home, Settings(), [MODEL], 1, lambda _: None)
    with Store(home.store) as store, store.write():
        _add_engine(store, engine)
        keys = _funded_key(store, "bench", UNCAPPED), _funded_key(store, "capped", {"rpm": 1})
    home.prepare_sockets()
    command = [sys.executable, "-P", "-m", "appliance.gateway", str(home.root), str(port)]
    try:
        with (
            (home.logs / "gateway.log").open("wb") as log,
            listening(command, port, output=log) as pid,
        ):
            yield Scratch(home, port, pid, *keys)
    finally:
        home.remove_sockets()


def _add_engine(store: Store, address: Path) -> None:
    store.execute("UPDATE pools SET profile = json_set(profile, '$.context_length', ?)", [_CONTEXT])
    store.insert(
        "engines",
        pool_id=store.value("SELECT id FROM pools"),
        state="ready",
        address=str(address),
        slots=_SLOTS,
        kv_tokens=_SLOTS * _CONTEXT,
        created_at=clock.now(),
        ready_at=clock.now(),
    )


def _funded_key(store: Store, name: str, terms: dict[str, Any]) -> str:
    act = Act("bench", clock.now())
    add_tenant(store, act, NewTenant(name=name, **terms))
    top_up(store, act, name, TopUp(amount_nano=parse_amount("10000")))
    return add_key(store, act, name, KeyTerms()).key
