"""The box's Ed25519 key, and files that end with a signature of every byte before it."""

import os
import re
import stat
from pathlib import Path
from typing import Literal

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from appliance.errors import Invalid
from appliance.host.home import Home
from appliance.host.locks import Lock
from appliance.host.private_files import write_private

Form = Literal["html", "json"]

# What follows the signed bytes. It has room for nothing but the key and the signature.
_ENDINGS: dict[Form, bytes] = {
    "html": b"<!-- Ed25519 public_key=%s signature=%s -->\n",
    "json": b'  "public_key": "%s",\n  "signature": "%s"\n}\n',
}
_KEY, _SIGNATURE = rb"([0-9a-f]{64})", rb"([0-9a-f]{128})"
_LONGEST_ENDING = 300


def key_path(home: Home) -> Path:
    return home.root / "signing.key"


def ensure_key(home: Home) -> bool:
    """Whether it had to be made."""
    with Lock.wait(home.lock("signing-key")):
        if os.path.lexists(key_path(home)):
            return False
        pem = Ed25519PrivateKey.generate().private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        write_private(key_path(home), pem)
        return True


def read_key(home: Home) -> Ed25519PrivateKey:
    path = key_path(home)
    if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise Invalid(f"Other users can open the signing key. Run: chmod 600 '{path}'")
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise Invalid(f"{path} is not an Ed25519 key in PEM. Put it back from a backup.")
    return key


def public_hex(key: Ed25519PrivateKey) -> str:
    return key.public_key().public_bytes_raw().hex()


def parse_public_key(typed: str) -> str:
    key = typed.strip().lower()
    if not re.fullmatch(_KEY.decode(), key):
        raise Invalid("A public key is 64 hex digits, as `tokenbooth isolation public-key` prints.")
    return key


def signed(body: bytes, form: Form, key: Ed25519PrivateKey) -> bytes:
    return body + _ENDINGS[form] % (public_hex(key).encode(), key.sign(body).hex().encode())


def checked(content: bytes, name: str) -> tuple[Form, str]:
    """Its form, and the public key that signed it. Whose key that is, the caller must decide."""
    for form, ending in _ENDINGS.items():
        pattern = re.compile(re.escape(ending) % (_KEY, _SIGNATURE) + rb"\Z")
        if found := pattern.search(content, max(0, len(content) - _LONGEST_ENDING)):
            public, signature = (bytes.fromhex(part.decode()) for part in found.groups())
            try:
                Ed25519PublicKey.from_public_bytes(public).verify(
                    signature, content[: found.start()]
                )
            except InvalidSignature:
                raise Invalid(
                    f"The signature of {name} is wrong: the file was changed after it was signed. "
                    "Ask for a new copy."
                ) from None
            return form, public.hex()
    raise Invalid(
        f"{name} does not end with a signature. Name a file exactly as `tokenbooth prove` wrote "
        "it: saving it from a browser or an editor can change it."
    )
