"""A user's own copies of the shipped notebooks, and the JupyterLab that opens them."""

import hashlib
import os
import sys
from pathlib import Path

import msgspec
from msgspec import Struct

from appliance.errors import Invalid
from appliance.host.user_files import typed_path
from appliance.shipped import shipped_folder

# The digest of each notebook as it was copied, which tells an outdated copy from an edited one.
_COPIED = ".copied.json"


class Copied(Struct, kw_only=True):
    folder: str
    new: list[str] = []
    updated: list[str] = []
    edited: list[str] = []


def copy_notebooks(folder: Path) -> Copied:
    folder = typed_path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Invalid(f"Cannot use {folder} ({error.strerror}). Name another folder.") from None
    copied, digests = Copied(folder=str(folder)), _read_digests(folder)
    for source in sorted(shipped_folder("notebooks").glob("*.ipynb")):
        target, content = folder / source.name, source.read_bytes()
        if not os.path.lexists(target):
            copied.new.append(source.name)
        else:
            found = _digest(target.read_bytes()) if target.is_file() else ""
            if found == _digest(content):
                continue
            if target.is_symlink() or found != digests.get(source.name):
                copied.edited.append(source.name)
                continue
            copied.updated.append(source.name)
        target.write_bytes(content)
        digests[source.name] = _digest(content)
    if copied.new or copied.updated:
        (folder / _COPIED).write_bytes(msgspec.json.encode(digests))
    return copied


def lab_command(folder: Path, port: int | None, *, browser: bool) -> list[str]:
    """Flags go before any Jupyter configuration of the user's, so it stays on loopback."""
    return [
        *(sys.executable, "-P", "-m", "jupyterlab", "--ip=127.0.0.1"),
        f"--ServerApp.root_dir={folder}",
        # It would ask the internet for news and for extensions.
        *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        *([f"--port={port}", "--ServerApp.port_retries=0"] if port else []),
        *([] if browser else ["--no-browser"]),
        *(["--allow-root"] if os.geteuid() == 0 else []),
    ]


def _read_digests(folder: Path) -> dict[str, str]:
    try:
        return msgspec.json.decode((folder / _COPIED).read_bytes(), type=dict[str, str])
    except (FileNotFoundError, msgspec.DecodeError):
        return {}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
