"""Replaces the master secret. API keys do not depend on it, and tenants' file keys are rewrapped.

Whenever it is cut short, the secret that is in place opens every file.
"""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec import Struct

from appliance import clock
from appliance.batches.file_keys import forget_wrappings, rewrap
from appliance.client.controller_process import LOCK_NAME
from appliance.errors import Conflict, Invalid, NotFound
from appliance.host.home import Home
from appliance.host.locks import Lock, is_held
from appliance.host.private_files import write_private
from appliance.observe import events
from appliance.observe.desks import desk_lock_name
from appliance.store.database import Store
from appliance.store.migrations import migrate
from appliance.tenants import audit
from appliance.tenants.salts import SECRET_BYTES, credential, read_master_secret


class SecretRotation(Struct, frozen=True, kw_only=True):
    file: str
    file_keys: int


def rotate_master_secret(home: Home, path: Path) -> SecretRotation:
    """`path` is the home's file, or the one that systemd makes the credential from."""
    if credential():
        raise Invalid("A credential cannot be changed. Run this outside the service, with --file.")
    if not home.store.exists():
        raise NotFound(f"There is no box in {home.root}. Name its folder with --home.")
    retired = path.with_name(f"{path.name}.retired")
    with _no_gateway(home):
        old, new = read_master_secret(path), secrets.token_bytes(SECRET_BYTES)
        migrate(home.store)
        with Store(home.store) as store:
            store.execute("PRAGMA secure_delete = ON")
            if retired.exists() and (earlier := read_master_secret(retired)) != old:
                rewrap(store, earlier, old)
                forget_wrappings(store, earlier)
            write_private(retired, old)
            count = rewrap(store, old, new)
            write_private(path, new)
            # One that has started since the first look may have read the old secret.
            _refuse_a_gateway(home)
            with store.write():
                forget_wrappings(store, old)
                _record(store, count)
        retired.unlink()
    return SecretRotation(file=str(path), file_keys=count)


def _record(store: Store, count: int) -> None:
    act = audit.Act(audit.BOX, clock.now())
    audit.record(store, act, "secret.rotate", "box", None, {"file_keys": count})
    message = "The master secret was rotated. Every prefix cache starts empty."
    events.record(store, events.Event(act.at, "info", "secret_rotated", "box", message))


@contextmanager
def _no_gateway(home: Home) -> Iterator[None]:
    home.prepare()
    with ExitStack() as held:
        for name in ("up", "admission", LOCK_NAME):
            if (lock := Lock.take(home.lock(name))) is None:
                raise _serving(home)
            held.enter_context(lock)
        _refuse_a_gateway(home)
        # A backup would otherwise hold the old store beside the new secret.
        held.enter_context(Lock.wait(home.lock("backup")))
        yield


def _refuse_a_gateway(home: Home) -> None:
    if any(map(is_held, home.run.glob(home.lock(desk_lock_name("*")).name))):
        raise _serving(home)


def _serving(home: Home) -> Conflict:
    return Conflict(
        f"The box in {home.root} is running, and would go on using the old secret. "
        "Stop the box, and run this again."
    )
