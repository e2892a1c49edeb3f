"""The master secret, and the cache salts derived from it. The controller never reads it."""

import os
import secrets
import stat
from pathlib import Path

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from appliance.errors import Invalid
from appliance.host.private_files import write_private

SECRET_BYTES = 32
CREDENTIAL_NAME = "master.secret"


def make_master_secret(path: Path) -> None:
    write_private(path, secrets.token_bytes(SECRET_BYTES))


def credential() -> Path | None:
    """The secret as systemd hands it to a service. It wins over the file in the home."""
    folder = os.environ.get("CREDENTIALS_DIRECTORY")
    return path if folder and (path := Path(folder, CREDENTIAL_NAME)).exists() else None


def check_master_secret(path: Path) -> Path:
    """Looks at the file, or the credential, without reading it. Gives the one that is in force."""
    open_to_others = stat.S_IRWXG | stat.S_IRWXO
    if handed := credential():
        # systemd grants the service its credential by an ACL, whose mask shows as the group's.
        path, open_to_others = handed, open_to_others & ~stat.S_IRGRP
    if not path.exists():
        raise Invalid(
            f"The master secret {path} is missing. Put it back from a backup, or make a new one, "
            "which empties tenants' prefix caches and loses their stored files: "
            f"(umask 077; head -c 32 /dev/urandom > '{path}')"
        )
    status = path.stat()
    if status.st_mode & open_to_others:
        raise Invalid(f"Other users can open the master secret. Run: chmod 600 '{path}'")
    if status.st_size != SECRET_BYTES:
        raise Invalid(f"The master secret {path} is not 32 bytes long. Put it back from a backup.")
    return path


def read_master_secret(path: Path) -> bytes:
    return check_master_secret(path).read_bytes()


def cache_salt(master_secret: bytes, trust_group: str, generation: int) -> str:
    """In hex, because vLLM refuses a salt that holds `/`."""
    info = f"cache-salt|{trust_group}|{generation}".encode()
    return HKDF(SHA256(), length=32, salt=None, info=info).derive(master_secret).hex()
