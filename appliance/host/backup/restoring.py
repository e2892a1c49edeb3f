"""Verifies a backup, and only then puts it in place."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path

from msgspec import Struct, structs

from appliance import clock
from appliance.analytics.export import export_last
from appliance.billing.currency import box_currency
from appliance.billing.verification import Verification
from appliance.errors import Conflict, Invalid
from appliance.host.backup import archive, swap
from appliance.host.backup.checking import check_store, require_room
from appliance.host.backup.losses import Losses, count_losses
from appliance.host.backup.rehoming import (
    Served,
    rehome,
    served_models,
    settle_open_requests,
    simulated_gpus,
)
from appliance.host.backup.sealing import Secrets, unseal
from appliance.host.cache_work import Progress
from appliance.host.home import Home
from appliance.host.locks import Lock
from appliance.store.database import Store

_BOX_LOCKS = ("up", "controller", "admission")


class Restore(Struct, frozen=True, kw_only=True):
    file: str
    home: str
    made_at: datetime
    release: str
    currency: str
    # As at the backup. Its open requests are settled by the restore.
    ledger: Verification
    models: list[Served]
    simulated_gpus: int | None
    has_secrets: bool
    made_anew: list[str]
    removed_webhooks: list[str]
    # Whether the home has files that the backup's would replace.
    replaces: bool
    # None when there is no store to compare with, or it cannot be read.
    undone: Losses | None
    restored: bool = False
    kept_aside: str | None = None


class Opened(Struct, frozen=True):
    """A backup whose index has been read, and whose passphrase was right if one was given."""

    path: Path
    head: archive.Head
    secrets: Secrets | None


def open_backup(path: Path, get_passphrase: Callable[[], str] | None) -> Opened:
    """Asks for the passphrase only if there are secrets. None does without them."""
    head = archive.read_head(path)
    if head.sealed is None or get_passphrase is None:
        return Opened(path, head, None)
    return Opened(path, head, unseal(head.sealed, get_passphrase(), head.index_bytes))


def check_backup(
    home: Home,
    backup: Opened,
    *,
    accept_mismatch: bool = False,
    progress: Progress = lambda _: None,
) -> Restore:
    """Changes nothing, so the box may be serving."""
    with tempfile.TemporaryDirectory(prefix="tokenbooth-check-") as folder:
        return _verify(home, backup, Home(Path(folder).resolve()), accept_mismatch, progress)


def restore_backup(
    home: Home,
    backup: Opened,
    confirm: Callable[[Restore], None],
    *,
    accept_mismatch: bool = False,
    progress: Progress = lambda _: None,
) -> Restore:
    """`confirm` is shown what would be undone, and raises to leave the home as it is."""
    home.prepare()
    with _sole_use(home):
        swap.finish_restore(home)
        with swap.draft(home) as new:
            outcome = _verify(home, backup, new, accept_mismatch, progress)
            confirm(outcome)
            rehome(new, backup.head.index, backup.secrets, clock.now())
            aside = swap.commit(home)
        export_last(home)
    return structs.replace(outcome, restored=True, kept_aside=str(aside) if aside else None)


@contextmanager
def _sole_use(home: Home) -> Iterator[None]:
    """While these locks are held, no part of a box can start."""
    with ExitStack() as held:
        for name in _BOX_LOCKS:
            if (lock := Lock.take(home.lock(name))) is None:
                raise Conflict(
                    f"A box, or another restore, is running in {home.root}. "
                    "Stop it first, or restore into another folder with --home."
                )
            held.enter_context(lock)
        held.enter_context(Lock.wait(home.lock("backup")))
        yield


def _verify(
    home: Home, backup: Opened, new: Home, accept_mismatch: bool, progress: Progress
) -> Restore:
    index, has_secrets = backup.head.index, backup.secrets is not None
    require_room(new.root, sum(member.size for member in index.files.values()))
    progress("Checking the digests")
    archive.unpack(backup.path, backup.head, new.root)
    progress("Checking the store and the ledger")
    ledger = check_store(new.store)
    if not (ledger.balanced or accept_mismatch):
        raise Invalid(
            f"The backup's books do not balance. {ledger.mismatch} "
            "Use an earlier backup, or pass --accept-mismatch."
        )
    with Store(new.store) as store:
        settle_open_requests(store, clock.now())
        currency, models = box_currency(store), served_models(store)
        simulated = simulated_gpus(store)
        webhooks = [name for (name,) in store.execute("SELECT name FROM webhooks ORDER BY id")]
    remade = [new.master_secret.name, *[new.admin_token.name] * index.had_admin_token]
    return Restore(
        file=str(backup.path),
        home=str(home.root),
        made_at=index.made_at,
        release=index.release,
        currency=currency,
        ledger=ledger,
        models=models,
        simulated_gpus=simulated,
        has_secrets=has_secrets,
        made_anew=[] if has_secrets else remade,
        removed_webhooks=[] if has_secrets else webhooks,
        replaces=bool(swap.replaced_files(home)),
        undone=count_losses(home.store, new.store),
    )
