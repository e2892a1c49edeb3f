"""The home folder, which holds all of one box's live data."""

import hashlib
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from appliance.errors import Invalid
from appliance.host.user_files import typed_path

# A socket's path holds 107 bytes, and vLLM puts a 36-byte name in a folder of its own under ours.
_LONGEST_SOCKET_FOLDER = 50


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def find(cls, chosen: str | os.PathLike[str] | None = None) -> Self:
        """`--home`, else `TOKENBOOTH_HOME`, else the XDG state folder."""
        state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        named = chosen or os.environ.get("TOKENBOOTH_HOME") or Path(state, "tokenbooth")
        return cls(typed_path(named))

    @property
    def store(self) -> Path:
        return self.root / "control.db"

    @property
    def settings(self) -> Path:
        return self.root / "settings.toml"

    @property
    def master_secret(self) -> Path:
        return self.root / "master.secret"

    @property
    def admin_token(self) -> Path:
        """The first operator's token, which commands on the box itself use by default."""
        return self.root / "admin.token"

    @property
    def models(self) -> Path:
        """The operator's own manifests."""
        return self.root / "models"

    @property
    def usage(self) -> Path:
        """Parquet files for analysts. It holds no secret."""
        return self.root / "usage"

    @property
    def batch_files(self) -> Path:
        return self.root / "files"

    @property
    def demo_keys(self) -> Path:
        """Only in the home of a demo, whose books are invented."""
        return self.root / "demo-keys.json"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def run(self) -> Path:
        """Locks and other files that mean nothing once every process has ended."""
        return self.root / "run"

    @property
    def sockets(self) -> Path:
        """A private folder whose path is short, however deep the home is."""
        return typed_path(self.run / "sockets")

    @property
    def admin_socket(self) -> Path:
        return self.sockets / "admin"

    def lock(self, name: str) -> Path:
        return self.run / f"{name}.lock"

    def prepare(self) -> None:
        """Makes whatever folders are missing."""
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            for folder in (self.logs, self.run):
                folder.mkdir(mode=0o700, exist_ok=True)
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise Invalid(
                f"Cannot use {self.root} as the home folder ({error.strerror}). "
                "Choose another with --home."
            ) from error

    def prepare_sockets(self) -> None:
        """Call it while holding a lock on the home."""
        link = self.run / "sockets"
        if self._owns_outside_folder():
            return
        if link.is_symlink():
            link.unlink()
        if len(os.fsencode(link)) <= _LONGEST_SOCKET_FOLDER:
            link.mkdir(mode=0o700, exist_ok=True)
            return
        shutil.rmtree(link, ignore_errors=True)
        # Not TMPDIR, which can be as deep as the home.
        link.symlink_to(tempfile.mkdtemp(prefix=self._outside_prefix(), dir="/tmp"))

    def remove_sockets(self) -> None:
        """Call it only when no process of this home is left."""
        link = self.run / "sockets"
        if self._owns_outside_folder() or not link.is_symlink():
            shutil.rmtree(self.sockets, ignore_errors=True)
        link.unlink(missing_ok=True)

    def _outside_prefix(self) -> str:
        return f"tokenbooth-{hashlib.sha256(os.fsencode(self.root)).hexdigest()[:8]}-"

    def _owns_outside_folder(self) -> bool:
        # A copied home links to the original's folder, and /tmp is open to other users.
        folder = self.sockets
        return (
            folder.parent == Path("/tmp").resolve()
            and folder.name.startswith(self._outside_prefix())
            and folder.is_dir()
            and folder.stat().st_uid == os.geteuid()
        )


def user_cache() -> Path:
    """Engine environments and weights, shared by all of a user's homes."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    named = os.environ.get("TOKENBOOTH_CACHE") or Path(cache, "tokenbooth")
    return typed_path(named)
