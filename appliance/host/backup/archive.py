"""The backup file: a gzipped tar of an index, the sealed secrets, and the files in the index."""

import gzip
import hashlib
import io
import os
import re
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import IO, Annotated

import msgspec
from msgspec import Meta, Struct

from appliance import __version__
from appliance.analytics.folder import FILE_NAME
from appliance.errors import Conflict, Invalid, NotFound
from appliance.host.private_files import sync

# 2 added the usage folder.
FORMAT = 2
STORE = "control.db"

_INDEX, _SEALED = "backup.json", "secrets.sealed"
_HOLE = bytes(16 * 1024)
_LARGEST_HEAD = 128 * 2**20
# Names become paths in the home, so these are the only ones that are ever unpacked.
_NAME = re.compile(
    rf"control\.db|settings\.toml|models/[^./\0][^/\0]*\.toml|usage/({FILE_NAME.pattern})"
)


class Member(Struct, frozen=True):
    size: Annotated[int, Meta(ge=0)]
    sha256: str


class Index(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    release: str = __version__
    made_at: Annotated[datetime, Meta(tz=True)]
    files: dict[str, Member]
    sealed: bool
    # An operator may have deleted it on purpose, and then a restore makes none.
    had_admin_token: bool


class _Origin(Struct):
    """What every format has."""

    format: int
    release: str


class Head(Struct, frozen=True):
    index: Index
    # As stored. The seal covers these bytes, and through their digests every file.
    index_bytes: bytes
    sealed: bytes | None


def describe(file: Path) -> Member:
    with file.open("rb") as content:
        return Member(file.stat().st_size, hashlib.file_digest(content, "sha256").hexdigest())


def write_archive(path: Path, head: Head, folder: Path) -> None:
    """The file has its name only once it is whole and on the disk."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".tokenbooth-", suffix=".partial")
    try:
        with (
            os.fdopen(descriptor, "wb") as file,
            gzip.GzipFile("", "wb", compresslevel=1, fileobj=file) as packed,
            tarfile.open(fileobj=packed, mode="w") as tar,
        ):

            def add(name: str, size: int, content: IO[bytes]) -> None:
                info = tarfile.TarInfo(name)
                info.size, info.mode, info.mtime = size, 0o600, int(head.index.made_at.timestamp())
                tar.addfile(info, content)

            add(_INDEX, len(head.index_bytes), io.BytesIO(head.index_bytes))
            if head.sealed is not None:
                add(_SEALED, len(head.sealed), io.BytesIO(head.sealed))
            for name, member in head.index.files.items():
                with (folder / name).open("rb") as content:
                    add(name, member.size, content)
        sync(Path(draft))
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
    sync(path.parent)


def read_head(path: Path) -> Head:
    with _reading(path) as (tar, _):
        return _head(path, tar)


def unpack(path: Path, head: Head, folder: Path) -> None:
    """Checks each file against `head`, which the caller has read and perhaps authenticated."""
    with _reading(path) as (tar, packed):
        _head(path, tar)
        awaited = dict(head.index.files)
        while (info := tar.next()) is not None:
            member = awaited.pop(info.name, None)
            if member is None or not info.isreg() or info.size != member.size:
                raise _damaged(path, f"{info.name!r} is not as its index lists it")
            file = folder / info.name
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.touch(mode=0o600, exist_ok=False)
            with file.open("wb") as output:
                _copy_with_holes(_content(tar, info), output)
            if describe(file) != member:
                raise _damaged(path, f"{info.name} does not match its digest")
        if awaited:
            raise _damaged(path, f"{next(iter(awaited))} is missing")
        # gzip compares its checksum only at the very end.
        while packed.read(2**20):
            pass


def _copy_with_holes(content: IO[bytes], output: IO[bytes]) -> None:
    """The usage folder's files have them."""
    while block := content.read(len(_HOLE)):
        if block == _HOLE:
            output.seek(len(block), os.SEEK_CUR)
        else:
            output.write(block)
    output.truncate()


@contextmanager
def _reading(path: Path) -> Iterator[tuple[tarfile.TarFile, gzip.GzipFile]]:
    if not path.is_file():
        raise NotFound(f"There is no file {path}. Name one that `tokenbooth backup` wrote.")
    with path.open("rb") as file:
        if file.read(2) != b"\x1f\x8b":
            raise _foreign(path)
    try:
        with gzip.open(path) as packed, tarfile.open(fileobj=packed, mode="r|") as tar:
            yield tar, packed
    except EOFError as error:
        raise _damaged(path, "it is cut short") from error
    except (tarfile.TarError, zlib.error, gzip.BadGzipFile, msgspec.DecodeError) as error:
        raise _damaged(path, str(error)) from error


def _head(path: Path, tar: tarfile.TarFile) -> Head:
    index_bytes = _small_member(tar, _INDEX)
    if index_bytes is None:
        raise _foreign(path)
    origin = msgspec.json.decode(index_bytes, type=_Origin)
    if not 1 <= origin.format <= FORMAT:
        raise Conflict(
            f"{path} was written by Tokenbooth {origin.release} in a form that this one, "
            f"{__version__}, cannot read. Upgrade Tokenbooth."
        )
    index = msgspec.json.decode(index_bytes, type=Index)
    if strange := [name for name in index.files if not _NAME.fullmatch(name)]:
        raise _damaged(path, f"it lists {strange[0]!r}, which has no place in a home")
    sealed = _small_member(tar, _SEALED) if index.sealed else None
    if STORE not in index.files or (index.sealed and sealed is None):
        raise _damaged(path, "its store or its secrets are missing")
    return Head(index, index_bytes, sealed)


def _small_member(tar: tarfile.TarFile, name: str) -> bytes | None:
    info = tar.next()
    if info is None or info.name != name or not info.isreg() or info.size > _LARGEST_HEAD:
        return None
    return _content(tar, info).read()


def _content(tar: tarfile.TarFile, info: tarfile.TarInfo) -> IO[bytes]:
    content = tar.extractfile(info)
    assert content is not None
    return content


def _foreign(path: Path) -> Invalid:
    return Invalid(
        f"{path} is not a Tokenbooth backup. Name a file that `tokenbooth backup` wrote."
    )


def _damaged(path: Path, cause: str) -> Invalid:
    return Invalid(f"{path} is damaged ({cause}). Copy it again, or use another backup.")
