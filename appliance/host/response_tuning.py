"""The `[responses]` section of the settings."""

from msgspec import Struct


class ResponseSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass
