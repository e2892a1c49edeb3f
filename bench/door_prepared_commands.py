"""Gives a command the thing that it acts on, so that odd arguments get past its first checks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from bench.door_preparations import Fields, Preparer
from tests.support.door_box import MODEL
from tests.support.door_commands import CommandTrial

Preparation = Callable[[Preparer], Iterator[Fields]]


def _given(**values: Any) -> Preparation:
    return lambda _: iter([values])


def _on(thing: Preparation, *, renamed: dict[str, str] | None = None, **more: Any) -> Preparation:
    """`renamed` has the command's word for each field that the route calls otherwise."""

    def prepare(preparer: Preparer) -> Iterator[Fields]:
        with contextmanager(thing)(preparer) as fields:
            yield {(renamed or {}).get(name, name): str(v) for name, v in fields.items()} | more

    return prepare


COMMAND_PREPARATIONS: dict[str, Preparation] = {
    "adapter add": Preparer.adapter_folder,
    "adapter remove": Preparer.loaded_adapter,
    "alert route remove": Preparer.alert_route,
    "batch cancel": Preparer.unfinished_batch,
    "credit write-off": _on(Preparer.arrears, renamed={"name": "tenant"}),
    "explain": _given(what=MODEL),
    "fee end": Preparer.monthly_fee,
    "isolation rotate": _on(Preparer.reserved_tenant, renamed={"name": "tenant"}),
    "key set": _given(rpm="600"),
    "model alias": _given(model=MODEL),
    "model deprecate": _on(Preparer.live_version, sunset="30d"),
    "model gate": _on(Preparer.staged_version, override="a trial"),
    "model limit": _on(Preparer.reserved_tenant, renamed={"name": "tenants"}),
    "model retire": Preparer.live_version,
    "operator remove": Preparer.operator,
    "operator rotate": Preparer.operator,
    "operator set": Preparer.operator,
    "pool remove": Preparer.dedicated_pool,
    "pool set": _given(weight="2"),
    "price approve": _on(Preparer.price_proposed_by_another),
    "price end": Preparer.tenants_price,
    "price withdraw": _on(Preparer.price_proposed_by_another),
    "prove": _given(verify=None, samples="5"),
    "request cancel": Preparer.running_request,
    "restore": Preparer.backup,
    "rollout abort": Preparer.rollout,
    "rollout advance": _on(Preparer.rollout, force=True),
    "rollout allow": Preparer.rollout,
    "rollout promote": _on(Preparer.rollout, force=True),
    "rollout start": _on(Preparer.live_version, manual=True, replace=True),
    "slo set": _given(availability="99.9"),
    "tenant close": Preparer.reserved_tenant,
    "tenant reserve": Preparer.reserved_tenant,
    "tenant set": _given(rpm="600"),
    "tenant suspend": Preparer.reserved_tenant,
}


class PreparedCommandTrial(CommandTrial):  # type: ignore[misc]
    """For the commands in `COMMAND_PREPARATIONS`."""

    def __init__(self, preparer: Preparer) -> None:
        super().__init__(preparer.furniture)
        self._preparer = preparer

    def _try(self, name: str, command: Any, most_odd: int | None) -> None:
        thing, fields = contextmanager(COMMAND_PREPARATIONS[name]), None
        with ExitStack() as clearing_up:
            for odd in self._oddities(name, command, most_odd):
                if fields is None:
                    clearing_up.close()
                    fields = clearing_up.enter_context(thing(self._preparer))
                if self._run(name, command, self._sound(name, command) | fields | odd):
                    fields = None
