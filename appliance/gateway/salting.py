"""Which prefix cache a request may use."""

import hmac
import secrets
from functools import lru_cache, partial

from appliance.gateway.access import Holder
from appliance.tenants.salts import cache_salt


class Salts:
    def __init__(self, master_secret: bytes) -> None:
        self._derive = lru_cache(maxsize=65_536)(partial(cache_salt, master_secret))

    def of_group(self, holder: Holder) -> str:
        return self._derive(*holder.trust_group)

    def of_request(self, holder: Holder, end_user: bytes | None) -> str:
        """A client's value is only ever a message under its own group's salt, so whatever it is,
        it splits that group and reaches no other."""
        salt, split = self.of_group(holder), holder.tenant.split_cache
        if split == "none":
            return salt
        # End users who go unnamed would otherwise all share one cache.
        if split == "request" or end_user is None:
            return secrets.token_hex(32)
        return hmac.digest(salt.encode(), b"end-user|" + end_user, "sha256").hex()
