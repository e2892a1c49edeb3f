"""Makes an unpacked backup into a stopped box: nothing in it refers to the old one's processes."""

import msgspec
from msgspec import Struct

from appliance.batches.housekeeping import forget_after_restore
from appliance.billing.journal import sweep
from appliance.clock import Micros
from appliance.fleet.engine_rows import note_all_stopped
from appliance.host.backup.archive import Index
from appliance.host.backup.sealing import Secrets
from appliance.host.home import Home
from appliance.host.private_files import write_private
from appliance.isolation.signing import key_path
from appliance.observe import events
from appliance.store.database import Store
from appliance.tenants import audit
from appliance.tenants.first_run import recover_admin_token
from appliance.tenants.salts import make_master_secret


class Served(Struct, frozen=True):
    model: str
    version: str
    device: str
    # Where its weights were, when they are not the hub's.
    folder: str | None


def served_models(store: Store) -> list[Served]:
    return store.rows(
        Served,
        """SELECT DISTINCT m.name AS model, version, device,
               json_extract(manifest, '$.source.folder') AS folder
           FROM pools p JOIN models m ON m.id = p.model_id WHERE p.enabled ORDER BY p.id""",
    )


def simulated_gpus(store: Store) -> int | None:
    """How many its last `up` simulated. None for a real box."""
    count: int | None = store.value(
        "SELECT json_array_length(gpus) FROM served_on WHERE device = 'simulated'"
    )
    return count


def settle_open_requests(store: Store, now: Micros) -> None:
    """As after a crash of the desk: each is charged up to its last checkpoint."""
    with store.write():
        for (desk,) in store.execute("SELECT DISTINCT desk FROM open_requests").fetchall():
            sweep(store, desk, now)
        store.execute("DELETE FROM desks")


def rehome(new: Home, index: Index, held: Secrets | None, now: Micros) -> None:
    """Models' folders are left to `up`, which registers each model that it serves."""
    with Store(new.store) as store, store.write():
        _forget_processes(store, now)
        forget_after_restore(store, now)
        if held is None:
            _make_secrets_anew(store, new, index, now)
        else:
            _put_secrets_back(store, new, held)
        facts = {"backup_made_at": msgspec.to_builtins(index.made_at), "secrets": held is not None}
        audit.record(store, audit.Act(audit.BOX, now), "box.restore", "box", None, facts)
        message = (
            f"Restored from a backup of {index.made_at:%Y-%m-%dT%H:%M:%SZ}. "
            "Later top-ups and revocations are undone."
        )
        events.record(store, events.Event(now, "warning", "restored", "box", message))


def _forget_processes(store: Store, now: Micros) -> None:
    note_all_stopped(store, now, "the box was restored from a backup")
    # Another box would report the old GPUs as lost. A cordon stays, in case this is the same box.
    store.execute("DELETE FROM gpus WHERE standing IN ('usable', 'unproven')")
    store.execute(
        "UPDATE gpu_source SET name = NULL, trouble = NULL, release_until = 0, released = 0"
    )


def _put_secrets_back(store: Store, new: Home, held: Secrets) -> None:
    write_private(new.master_secret, held.master_secret)
    if held.admin_token is not None:
        write_private(new.admin_token, held.admin_token)
    if held.signing_key is not None:
        write_private(key_path(new), held.signing_key)
    for number, (url, secret) in held.webhooks.items():
        store.update("webhooks", number, url=url, secret=secret)


def _make_secrets_anew(store: Store, new: Home, index: Index, now: Micros) -> None:
    make_master_secret(new.master_secret)
    if index.had_admin_token:
        recover_admin_token(store, new, now)
    store.execute("DELETE FROM webhooks")
