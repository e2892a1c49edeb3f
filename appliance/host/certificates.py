"""The TLS certificate and its key: checked, held in memory, and watched for a renewal."""

import logging
import os
import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from appliance.errors import Invalid
from appliance.host.home import Home
from appliance.host.network_tuning import NetworkSettings
from appliance.host.user_files import saved_text

log = logging.getLogger(__name__)

WATCH_SECONDS = 1.0
_LARGEST_FILE = 2**20
_CURVES = ("secp256r1", "secp384r1")
_PEM_BLOCK = re.compile(
    r"-----BEGIN (CERTIFICATE|(?:\w+ )?PRIVATE KEY)-----([^-]*)-----END \1-----"
)

GranianTls = tuple[bool, str, str, None, str, None, list[str], bool]


class Certificate:
    """A pair that is known to load. A worker that starts later gets this copy, and so never
    meets the files halfway through a renewal."""

    def __init__(self, chain: bytes, key: bytes) -> None:
        """Raises `ssl.SSLError`."""
        self._files = [os.fdopen(os.memfd_create("tls"), "wb", buffering=0) for _ in range(2)]
        for file, content in zip(self._files, (chain, key), strict=True):
            file.write(_plain_pem(content))
        self._chain, self._key = (f"/proc/self/fd/{file.fileno()}" for file in self._files)
        try:
            # With no password, OpenSSL would ask the terminal for one.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self._chain, self._key, password="")
        except ssl.SSLError:
            self.close()
            raise

    @property
    def for_granian(self) -> GranianTls:
        return True, self._chain, self._key, None, "tls1.2", None, [], False

    def close(self) -> None:
        for file in self._files:
            file.close()


@dataclass
class CertificateFiles:
    chain: Path
    key: Path
    _loaded: tuple[bytes, bytes] | None = None
    _trouble: str | None = None
    _rounds_in_trouble: int = 0

    @classmethod
    def of(cls, home: Home, network: NetworkSettings) -> Self | None:
        if not (network.tls_certificate and network.tls_key):
            return None
        return cls(home.root / network.tls_certificate, home.root / network.tls_key)

    def load(self) -> Certificate:
        pair = _read(self.chain), _read(self.key)
        try:
            certificate = Certificate(*pair)
        except ssl.SSLError as error:
            if error.reason == "KEY_VALUES_MISMATCH":
                cause = f"The key {self.key} does not belong to the certificate {self.chain}"
            else:
                cause = f"{self.chain} and {self.key} are not a certificate and its key"
            raise Invalid(f"{cause}. Both must be PEM files, the key with no password.") from error
        if unfit := _unfit_for_granian(_plain_pem(pair[0])):
            certificate.close()
            raise Invalid(f"The certificate {self.chain} {unfit}")
        self._loaded = pair
        return certificate

    def renewed(self) -> Certificate | None:
        """The new pair, once the files have changed and belong together."""
        try:
            changed = (_read(self.chain), _read(self.key)) != self._loaded
            certificate = self.load() if changed else None
        except Invalid as error:
            self._rounds_in_trouble += 1
            # Not at first sight, since a renewal writes one file before the other.
            if self._rounds_in_trouble > 1 and str(error) != self._trouble:
                self._trouble = str(error)
                log.warning("%s The certificate in use stays.", error)
            return None
        self._trouble, self._rounds_in_trouble = None, 0
        return certificate


def check_certificate(home: Home, network: NetworkSettings) -> None:
    if files := CertificateFiles.of(home, network):
        files.load().close()


def _unfit_for_granian(chain: bytes) -> str | None:
    """OpenSSL takes these, and Granian would end the process on them."""
    from cryptography import x509
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric import ec, rsa

    try:
        leaf = x509.load_pem_x509_certificate(chain)
        key = leaf.public_key()
    except (ValueError, x509.InvalidVersion, UnsupportedAlgorithm):
        return "is not well formed, or is of a rare kind. Have it issued again."
    if leaf.version is not x509.Version.v3:
        return "is of X.509 version 1. Have it issued again, with a subjectAltName."
    kind, oids = leaf.public_key_algorithm_oid, x509.PublicKeyAlgorithmOID
    is_rsa = kind == oids.RSAES_PKCS1_v1_5 and isinstance(key, rsa.RSAPublicKey)
    if (
        kind == oids.ED25519
        or (is_rsa and getattr(key, "key_size", 0) in (2048, 3072, 4096))
        or (isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name in _CURVES)
    ):
        return None
    return (
        "has a kind of key that cannot be served. "
        "Use RSA of 2048, 3072 or 4096 bits, ECDSA P-256 or P-384, or Ed25519."
    )


def _plain_pem(content: bytes) -> bytes:
    """Granian's reader is stricter than OpenSSL's, and ends the process on a byte-order mark."""
    blocks = _PEM_BLOCK.findall(saved_text(content, "replace"))
    lines = [(f"-----BEGIN {k}-----", *body.split(), f"-----END {k}-----") for k, body in blocks]
    return "".join(f"{line}\n" for block in lines for line in block).encode()


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_LARGEST_FILE)
    except OSError as error:
        raise Invalid(
            f"Cannot read {path} ({error.strerror}). Correct tls_certificate and tls_key under "
            "[network], or let the box's user read the file."
        ) from error
