"""The `[responses]` section of the settings."""

from typing import Annotated

from msgspec import Meta, Struct

_Bytes = Annotated[int, Meta(ge=0)]


class ResponseSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What each worker remembers for `previous_response_id` and `item_reference`."""

    # 0: nothing is remembered.
    memory_bytes: _Bytes = 256 * 2**20
    memory_bytes_a_tenant: _Bytes = 64 * 2**20
    # Since a response was made or last named.
    remember_seconds: Annotated[float, Meta(gt=0)] = 3600.0
