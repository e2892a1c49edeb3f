"""What several checks need to know about the box, each fetched once."""

import sqlite3
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

from appliance.errors import TokenboothError, Unavailable
from appliance.fleet.pool_rows import Pool, enabled_pools
from appliance.host.home import Home
from appliance.host.running import starting_settings
from appliance.host.service.layout import is_service
from appliance.host.settings import Settings
from appliance.observe.desks import DeskReport, live_desks
from appliance.store.database import Store

Answer = TypeVar("Answer")


class Patient:
    def __init__(self, home: Home) -> None:
        self.home = home
        self.is_service = is_service(home)

    @cached_property
    def settings(self) -> Settings:
        try:
            return starting_settings(self.home)
        except TokenboothError as error:
            raise Unavailable("It depends on the settings, which cannot be read.") from error

    @cached_property
    def desk(self) -> DeskReport | None:
        """The newest, if the gateway runs."""
        return next(reversed(self.ask(lambda store: live_desks(store, self.home)) or []), None)

    @cached_property
    def pools(self) -> list[Pool]:
        return self.ask(enabled_pools) or []

    def ask(self, query: Callable[[Store], Answer]) -> Answer | None:
        """None before the first start."""
        if not self.home.store.exists():
            return None
        try:
            with Store(self.home.store) as store:
                return query(store)
        except (TokenboothError, sqlite3.Error) as error:
            raise Unavailable("It depends on the store, which cannot be read.") from error
