"""Commands that root runs on an installed box act as the service's user, with root's reach.

So what they make belongs to the service, and they can still read the operator's own files. A
program that they start is the service's user and nothing more.
"""

import ctypes
import os
import pwd
from collections.abc import Iterator
from contextlib import contextmanager

from appliance.errors import Forbidden
from appliance.host.service.layout import USER

_PR_SET_SECUREBITS = 28
_KEEP_CAPABILITIES_ON_SETUID = 1 << 2


@contextmanager
def as_service_user() -> Iterator[None]:
    user = pwd.getpwnam(USER)
    if ctypes.CDLL(None).prctl(_PR_SET_SECUREBITS, _KEEP_CAPABILITIES_ON_SETUID, 0, 0, 0):
        raise _needs_root()
    with _as(user.pw_uid, user.pw_gid, os.getgrouplist(USER, user.pw_gid), 0o027):
        yield


@contextmanager
def as_root() -> Iterator[None]:
    with _as(0, 0, [0], 0o022):
        yield


@contextmanager
def _as(user: int, group: int, groups: list[int], umask: int) -> Iterator[None]:
    before = os.getuid(), os.getgid(), os.getgroups()
    try:
        _switch(user, group, groups)
    except PermissionError as error:
        raise _needs_root() from error
    earlier_umask = os.umask(umask)
    try:
        yield
    finally:
        os.umask(earlier_umask)
        _switch(*before)


def _switch(user: int, group: int, groups: list[int]) -> None:
    os.setgroups(groups)
    os.setresgid(group, group, group)
    os.setresuid(user, user, user)


def _needs_root() -> Forbidden:
    return Forbidden("This changes the system, and needs root. Run it with sudo.")
