"""The field policy as JSON Schema, for those who are told what we accept."""

from functools import cache
from typing import Any

import msgspec

from appliance.protocol.field_policy import TYPED, Endpoint


@cache
def field_schema(endpoint: Endpoint, name: str) -> dict[str, Any]:
    return msgspec.json.schema(TYPED[endpoint][name])
