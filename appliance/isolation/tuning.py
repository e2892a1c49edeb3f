"""The `[isolation]` section of the settings."""

from msgspec import Struct


class IsolationSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass
