"""Every place where the product's code is cut off from the host and joined to the simulation."""

import logging
import secrets
import sqlite3
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from appliance.fleet import engine, gpu_watch, reconciler
from appliance.isolation.proof import Proven
from appliance.observe import desks
from appliance.store import database
from bench.whole_box.disk import Disk
from bench.whole_box.machine import Machine
from bench.whole_box.world import World

Seam = tuple[object, str, object]


class _Errors(logging.Handler):
    """The controller logs an exception and carries on. Here that fails the run."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self._world = world

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and not self._world.is_killing:
            trace = "".join(traceback.format_exception(record.exc_info[1]))
            self._world.require(False, "the product must not raise", record.getMessage(), trace)


def store_seams(world: World, disk: Disk) -> list[Seam]:
    """Time, chance, logs and the store."""
    logger = logging.getLogger("appliance")
    return [
        *((module, "time", world) for module in _users_of(time)),
        *((module, "secrets", world) for module in _users_of(secrets)),
        (database, "sqlite3", SimpleNamespace(**vars(sqlite3) | {"connect": disk.connect})),
        (logger, "handlers", [_Errors(world)]),
        (logger, "propagate", False),
    ]


def fleet_seams(machine: Machine, held_locks: Collection[Path]) -> list[Seam]:
    return [
        (engine, "client_for", machine.client_for),
        (engine, "prove_engine", _proven),
        (gpu_watch, "open_source", lambda _: machine),
        (gpu_watch, "in_background", _at_once),
        (reconciler, "available_host_bytes", lambda: 2**40),
        (desks, "is_held", held_locks.__contains__),
    ]


@contextmanager
def joined(seams: list[Seam]) -> Iterator[None]:
    with ExitStack() as undo:
        for owner, name, stand_in in seams:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, stand_in)
        yield


@cache
def _users_of(library: ModuleType) -> list[ModuleType]:
    packages = ("admission", "billing", "clock", "fleet", "gateway.desk", "tenants.keys")
    return [
        module
        for name, module in [*sys.modules.items()]
        if name.startswith(tuple(f"appliance.{package}" for package in packages))
        and vars(module).get(library.__name__) is library
    ]


async def _proven(*_: object) -> Proven:
    return Proven("no_cache", "Its prefix cache is off.", 16)


def _at_once(call: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()
    try:
        future.set_result(call())
    except Exception as error:
        future.set_exception(error)
    return future
