"""A box's secrets, and their encryption under a passphrase: scrypt, then AES-256-GCM."""

import secrets
import unicodedata
from typing import BinaryIO

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from msgspec import Struct

from appliance.errors import Forbidden, Invalid

SHORTEST_PASSPHRASE = 8
# scrypt's N is 2 to this power, which takes 128 MiB. Each seal records its own.
COST = 17

_HIGHEST_COST = 20
_LONGEST_FILE = 4096
_SALT_BYTES, _NONCE_BYTES = 16, 12
_PREFIX_BYTES = 1 + _SALT_BYTES + _NONCE_BYTES


class Secrets(Struct, frozen=True, kw_only=True):
    master_secret: bytes
    admin_token: bytes | None
    # Each webhook's URL and signing secret, by its id.
    webhooks: dict[int, tuple[str, str]]
    # None until the box has signed a report.
    signing_key: bytes | None = None

    def __repr__(self) -> str:
        return "Secrets()"


def passphrase_in(file: BinaryIO) -> str:
    content = file.read(_LONGEST_FILE + 1)
    # Only by its mark: a file that sealed a backup must be read the same way ever after.
    encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    try:
        text = content.decode(encoding).strip("\r\n")
    except UnicodeError:
        text = ""
    if not text or len(content) > _LONGEST_FILE or "\n" in text:
        raise Invalid("The passphrase file must hold one line of text. Save it so, as UTF-8.")
    return text


def check_passphrase(passphrase: str) -> None:
    if len(passphrase) < SHORTEST_PASSPHRASE:
        raise Invalid(f"The passphrase is too short. Use {SHORTEST_PASSPHRASE} characters or more.")


def seal(held: Secrets, passphrase: str, context: bytes) -> bytes:
    """`context` is not encrypted, but `unseal` fails if it has changed."""
    salt, nonce = secrets.token_bytes(_SALT_BYTES), secrets.token_bytes(_NONCE_BYTES)
    body = _cipher(passphrase, salt, COST).encrypt(nonce, msgspec.json.encode(held), context)
    return bytes([COST]) + salt + nonce + body


def unseal(sealed: bytes, passphrase: str, context: bytes) -> Secrets:
    if len(sealed) < _PREFIX_BYTES or not 1 <= sealed[0] <= _HIGHEST_COST:
        raise Invalid("The backup's secrets are damaged. Copy it again, or use another backup.")
    salt, nonce = sealed[1 : 1 + _SALT_BYTES], sealed[1 + _SALT_BYTES : _PREFIX_BYTES]
    try:
        plain = _cipher(passphrase, salt, sealed[0]).decrypt(nonce, sealed[_PREFIX_BYTES:], context)
    except InvalidTag:
        raise Forbidden(
            "The passphrase is wrong, or the backup has been altered. Try again; if the "
            "passphrase is lost, --without-secrets restores the rest."
        ) from None
    return msgspec.json.decode(plain, type=Secrets)


def _cipher(passphrase: str, salt: bytes, cost: int) -> AESGCM:
    # Keyboards differ in how they compose an accented letter.
    typed = unicodedata.normalize("NFC", passphrase).encode()
    return AESGCM(Scrypt(salt, length=32, n=2**cost, r=8, p=1).derive(typed))
