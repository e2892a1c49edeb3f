"""Authenticated, streamed encryption under one tenant's key. Everything is bound to a name, so that
one file or answer cannot stand in for another."""

import os
from collections.abc import Generator
from pathlib import Path

from cryptography.cobblestone import Cobblestone256Decryptor, Cobblestone256Encryptor
from cryptography.exceptions import InvalidTag

from appliance.host.private_files import sync

PIECE_BYTES = 256 * 1024


class Unreadable(Exception):
    """It is missing or damaged, or was sealed under another key."""


class SealedWriter:
    def __init__(self, path: Path, encryptor: Cobblestone256Encryptor) -> None:
        self._path = path
        self._encryptor = encryptor
        self._file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb")
        self.size = 0

    def write(self, plain: bytes) -> None:
        self._file.write(self._encryptor.update(plain))
        self.size += len(plain)

    def finish(self) -> None:
        self._file.write(self._encryptor.finalize())
        self._file.flush()
        os.fsync(self._file.fileno())
        sync(self._path.parent)

    def close(self) -> None:
        self._file.close()


class FileKey:
    def __init__(self, key: bytes) -> None:
        self._key = key

    def seal(self, name: str, plain: bytes) -> bytes:
        encryptor = Cobblestone256Encryptor(self._key, name.encode())
        return encryptor.update(plain) + encryptor.finalize()

    def unseal(self, name: str, sealed: bytes) -> bytes:
        decryptor = Cobblestone256Decryptor(self._key, name.encode())
        try:
            return decryptor.update(sealed) + decryptor.finalize()
        except InvalidTag:
            raise Unreadable from None

    def write(self, path: Path) -> SealedWriter:
        return SealedWriter(path, Cobblestone256Encryptor(self._key, path.name.encode()))

    def read(self, path: Path) -> Generator[bytes, None, None]:
        decryptor = Cobblestone256Decryptor(self._key, path.name.encode())
        try:
            with path.open("rb") as file:
                while piece := file.read(PIECE_BYTES):
                    yield decryptor.update(piece)
            yield decryptor.finalize()
        except (InvalidTag, FileNotFoundError):
            raise Unreadable from None
