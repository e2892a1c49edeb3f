"""Has the kernel refuse this process's writes, with Landlock (Linux 5.13 and later)."""

import ctypes
import os
import struct
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
# Writing a file, and removing or making anything. Version 3 adds truncation.
_WRITES, _TRUNCATE = 0b1_1111_1111_0010, 1 << 14


def write_only_in(folder: Path) -> bool:
    """For this thread and those that it starts. False where the kernel does not offer it."""
    libc = ctypes.CDLL(None, use_errno=True)

    def call(*arguments: int | bytes | None) -> int:
        return int(
            libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
        )

    if (version := call(_CREATE_RULESET, None, 0, _ASK_VERSION)) < 1:
        return False
    rights = _WRITES | (_TRUNCATE if version >= 3 else 0)
    rules = call(_CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    parent = os.open(folder, os.O_PATH)
    try:
        return not (
            call(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, parent), 0)
            or libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
            or call(_RESTRICT_SELF, rules, 0)
        )
    finally:
        os.close(parent)
        if rules >= 0:
            os.close(rules)
