"""The admin API's calls about maintenance. An order returns at once: follow it with `show`."""

from appliance.client.connection import Connection
from appliance.fleet.maintenance import Maintenance, OffTerms, OnTerms


def show(connection: Connection) -> Maintenance:
    return connection.get("/maintenance", Maintenance)


def begin(connection: Connection, reason: str | None = None) -> Maintenance:
    return connection.post("/maintenance/on", Maintenance, OnTerms(reason))


def end(connection: Connection, *, at_once: bool = False) -> Maintenance:
    return connection.post("/maintenance/off", Maintenance, OffTerms(at_once))
