"""A small filesystem for the box's home, which only the drill's own processes see."""

import errno
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MEBIBYTES = 512
_UNSHARE = ("unshare", "--map-root-user", "--mount")
_INSIDE = "DRILL_HAS_OWN_MOUNTS"


def enter_own_mounts() -> None:
    """Starts this program again in a mount namespace of its own, if the host allows one."""
    if _INSIDE in os.environ or not shutil.which(_UNSHARE[0]):
        return
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0:
        command = [*_UNSHARE, sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, os.environ | {_INSIDE: "1"})


class SmallDisk:
    """Without mounts of our own it is a plain folder, and refuses to be filled."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(mode=0o700)
        options = f"size={_MEBIBYTES}m,mode=0700"
        mount = ["mount", "--no-mtab", "-t", "tmpfs", "-o", options, "drill", str(folder)]
        self._is_mounted = _INSIDE in os.environ and subprocess.run(mount).returncode == 0

    @contextmanager
    def filled(self) -> Iterator["Filler"]:
        if not self._is_mounted:
            raise OSError("this host gives the drill no mount namespace, and so no disk of its own")
        path = self._folder / "filler"
        try:
            with path.open("wb", buffering=0) as file:
                filler = Filler(file.fileno())
                filler.take_what_is_free()
                yield filler
        finally:
            path.unlink(missing_ok=True)

    def close(self, *, keep: bool) -> None:
        """With `keep`, its files stay in the folder."""
        if not self._is_mounted:
            if not keep:
                shutil.rmtree(self._folder)
            return
        copy = self._folder.with_suffix(".copy")
        if keep:
            shutil.copytree(self._folder, copy, symlinks=True, ignore=_sockets)
        subprocess.run(["umount", "--no-mtab", "--lazy", str(self._folder)], check=True)
        self._folder.rmdir()
        if keep:
            copy.rename(self._folder)


class Filler:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def take_what_is_free(self) -> None:
        about = os.fstatvfs(self._descriptor)
        wanted = about.f_bavail * about.f_frsize
        while wanted >= about.f_frsize:
            try:
                os.posix_fallocate(self._descriptor, os.fstat(self._descriptor).st_size, wanted)
                return
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                # The box wrote something meanwhile.
                wanted //= 2


def _sockets(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if Path(folder, name).is_socket()]
