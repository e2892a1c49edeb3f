"""The canary's findings, the rotation of salts, and the measurement behind `prove`."""

from typing import Annotated

from litestar import get, post
from litestar.params import JSONBody, PathParameter

from appliance import clock
from appliance.controller.access import ADMIN, READ, Caller
from appliance.errors import Conflict
from appliance.isolation import health, rotation, runs

RunId = Annotated[int, PathParameter(ge=1, le=2**62)]


@get("/isolation", opt=READ)
async def show_health(call: Caller) -> health.Health:
    return await call.read(lambda store: health.health(store, call.settings.isolation, clock.now()))


@post("/isolation/rotations", opt=ADMIN, status_code=200)
async def rotate(call: Caller, data: JSONBody[rotation.RotationOrder]) -> rotation.Rotation:
    per_hour = call.settings.isolation.rotations_per_hour
    outcome = await call.write(lambda store, act: rotation.rotate(store, act, data, per_hour))
    if isinstance(outcome, Conflict):
        raise outcome
    return outcome


@post("/isolation/measurements", opt=ADMIN)
async def start_measurement(call: Caller, data: JSONBody[runs.Order]) -> runs.Run:
    return await call.write(lambda store, act: runs.start(store, act, data))


@get("/isolation/measurements/{run_id:int}", opt=READ)
async def show_measurement(call: Caller, run_id: RunId) -> runs.Run:
    return await call.read(lambda store: runs.get(store, run_id))


@post("/isolation/measurements/{run_id:int}/cancel", opt=ADMIN, status_code=200)
async def cancel_measurement(call: Caller, run_id: RunId) -> None:
    await call.write(lambda store, act: runs.end(store, run_id, None, act.at))


ROUTES = [show_health, rotate, start_measurement, show_measurement, cancel_measurement]
