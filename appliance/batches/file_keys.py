"""Each tenant's key for its files, stored only wrapped by the master secret."""

import secrets

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.keywrap import aes_key_unwrap, aes_key_wrap

from appliance.batches.sealing import FileKey
from appliance.store.database import Store

_KEY_BYTES = 32


def find_key(store: Store, master_secret: bytes, tenant_id: int) -> FileKey | None:
    wrapped = store.value(
        "SELECT wrapped FROM file_keys WHERE tenant_id = ? AND master = ?",
        [tenant_id, _name(master_secret)],
    )
    return FileKey(_unwrap(master_secret, tenant_id, wrapped)) if wrapped else None


def ensure_key(store: Store, master_secret: bytes, tenant_id: int) -> FileKey:
    with store.write():
        _keep(store, master_secret, tenant_id, secrets.token_bytes(_KEY_BYTES))
        key = find_key(store, master_secret, tenant_id)
    assert key is not None
    return key


def rewrap(store: Store, old_secret: bytes, new_secret: bytes) -> int:
    """Lets the new secret open all that the old one does, which goes on working. It can be
    repeated. Returns the number of keys."""
    with store.write():
        rows = store.execute(
            "SELECT tenant_id, wrapped FROM file_keys WHERE master = ?", [_name(old_secret)]
        ).fetchall()
        for tenant_id, wrapped in rows:
            _keep(store, new_secret, tenant_id, _unwrap(old_secret, tenant_id, wrapped))
    return len(rows)


def forget_wrappings(store: Store, old_secret: bytes) -> None:
    """The last step of a rotation, once no gateway has the old secret."""
    with store.write():
        store.execute("DELETE FROM file_keys WHERE master = ?", [_name(old_secret)])


def _keep(store: Store, master_secret: bytes, tenant_id: int, key: bytes) -> None:
    wrapped = aes_key_wrap(_derive(master_secret, f"file-key|{tenant_id}"), key)
    store.execute(
        "INSERT OR IGNORE INTO file_keys (tenant_id, master, wrapped) VALUES (?, ?, ?)",
        [tenant_id, _name(master_secret), wrapped],
    )


def _unwrap(master_secret: bytes, tenant_id: int, wrapped: bytes) -> bytes:
    return aes_key_unwrap(_derive(master_secret, f"file-key|{tenant_id}"), wrapped)


def _name(master_secret: bytes) -> str:
    return _derive(master_secret, "file-key-name")[:8].hex()


def _derive(master_secret: bytes, info: str) -> bytes:
    return HKDF(SHA256(), length=_KEY_BYTES, salt=None, info=info.encode()).derive(master_secret)
