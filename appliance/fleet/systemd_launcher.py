"""Engines as instances of `tokenbooth-engine@.service`, under a user of their own.

Their records, logs and sockets are where the local launcher's are, so whoever only looks at an
engine need not know which of the two started it.
"""

import contextlib
import json
import os
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path

from appliance.errors import Unavailable
from appliance.fleet.engine_commands import EngineCommand, engine_command
from appliance.fleet.local_launcher import LocalLauncher, LocalProcess
from appliance.fleet.pool_rows import Pool
from appliance.fleet.unit_wrapper import AT_ONCE_FILE, LAUNCH_FILE
from appliance.host.home import Home, user_cache
from appliance.host.locks import is_held
from appliance.host.service.layout import CONTROLLER
from appliance.host.systemctl import systemctl, unit_property
from appliance.registry import checked_start

_CALL_SECONDS = 20.0
_STOP_SECONDS = 60.0
# In the cache: the files that are written for their owner alone, and that an engine reads.
_PRIVATE_IN_CACHE = ("tokenizers/*/*", "engines/*/lib/*/site-packages/vllm_cpu_plugin*/*")


class UnitProcess(LocalProcess):
    def __init__(self, home: Home, name: str) -> None:
        super().__init__(home, name)
        self._unit = f"tokenbooth-engine@{name}.service"
        self._mounted_log = self._record.with_name(f"{name}.log")
        self._withheld = False

    def is_running(self) -> bool:
        if self._withheld:
            return True
        if self._fact("wrapper") is not None or not self._record.exists():
            return super().is_running()
        # For the moment before its wrapper has locked the record.
        with contextlib.suppress(Unavailable):
            return unit_property(self._unit, "ActiveState", _CALL_SECONDS) == "active"
        return True

    def start(self, command: EngineCommand) -> None:
        """The folders' set-group bit gives all of this to the engines' group."""
        self._record.touch(exist_ok=False)
        self._mounted_log.touch()
        self._folder.mkdir()
        for path in (self._record, self._mounted_log):
            path.chmod(0o660)
        self._starting_file.touch()
        launch = {"command": command.arguments, "environment": command.environment}
        (self._folder / LAUNCH_FILE).write_text(json.dumps(launch), encoding="ascii")
        self._folder.chmod(0o770)
        self._log.unlink(missing_ok=True)
        self._log.hardlink_to(self._mounted_log)
        try:
            # During a drain, systemd would start it once all else has stopped, and leave it.
            jobs = systemctl("list-jobs", "--no-legend", CONTROLLER, seconds=_CALL_SECONDS)
            self._withheld = bool({"stop", "restart"} & set(jobs.split()))
            if not self._withheld:
                systemctl("start", self._unit, seconds=_CALL_SECONDS)
        except Unavailable as error:
            # Not lasting: D-Bus or polkit may only be restarting.
            raise OSError(0, str(error).rstrip(".")) from error

    def end(self, grace_seconds: float) -> bool:
        """How long a grace lasts is the unit's `TimeoutStopSec`."""
        group = self.pid if is_held(self._record) else None
        if not grace_seconds:
            with contextlib.suppress(OSError):
                (self._folder / AT_ONCE_FILE).touch(exist_ok=False)
        # It fails for a unit that has gone already.
        with contextlib.suppress(Unavailable):
            systemctl("stop", self._unit, seconds=_STOP_SECONDS)
        if is_held(self._record) or (group and _is_occupied(group)):
            return False
        self._fact("exit")
        shutil.rmtree(self._folder, ignore_errors=True)
        for path in (self._mounted_log, self._record):
            with contextlib.suppress(OSError):
                path.unlink()
        return True


class SystemdLauncher(LocalLauncher):
    def __init__(self, home: Home) -> None:
        super().__init__(home, _command)

    def find(self, address: str) -> UnitProcess:
        return UnitProcess(self._home, Path(address).parent.name)


def _command(pool: Pool, gpus: Sequence[str], socket: Path) -> EngineCommand:
    command, cache = engine_command(pool, gpus, socket), user_cache()
    private = [path for pattern in _PRIVATE_IN_CACHE for path in cache.glob(pattern)]
    for path in (*private, *pool.model_folder.rglob("*")):
        with contextlib.suppress(OSError):
            if stat.S_ISREG(mode := path.lstat().st_mode) and not mode & stat.S_IRGRP:
                path.chmod(stat.S_IMODE(mode) | stat.S_IRGRP)
    if order := command.environment.get(checked_start.ORDER):
        # The mirror's own notes are read-only to an engine.
        own_notes = {"notes": str(cache / "engine-home" / "notes")}
        command.environment[checked_start.ORDER] = json.dumps(json.loads(order) | own_notes)
    return command


def _is_occupied(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
