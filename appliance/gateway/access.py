"""Who is calling, and whether a worker may turn them away without asking the desk."""

import hashlib
from collections.abc import Mapping

from msgspec import Struct, structs

from appliance import clock
from appliance.gateway.catalog import Catalog, KeyEntry, TenantEntry, trust_group
from appliance.gateway.messages import Barred
from appliance.protocol.errors import ApiError, api_error


class Holder(Struct, frozen=True, gc=False):
    """A valid key, and its tenant."""

    key: KeyEntry
    tenant: TenantEntry

    @property
    def trust_group(self) -> tuple[str, int]:
        """With its generation."""
        return trust_group(self.tenant, self.key)

    def has(self, scope: str) -> bool:
        return scope in self.key.scopes.split()

    def require(self, scope: str) -> None:
        if not self.has(scope):
            message = f"This API key lacks the '{scope}' scope. Use one that has it."
            raise api_error("missing_scope", message)


def authenticate(catalog: Catalog, headers: Mapping[bytes, bytes]) -> Holder:
    scheme, _, secret = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() != b"bearer":
        secret = headers.get(b"x-api-key", b"")
    if not (secret := secret.strip()):
        message = "No API key was sent. Send the header 'Authorization: Bearer <key>'."
        raise api_error("invalid_api_key", message)
    key = catalog.keys_by_digest.get(hashlib.sha256(secret).digest())
    if key is None:
        raise api_error("invalid_api_key", "This API key is not valid. Check that it is whole.")
    if fault := catalog.why_barred(key, clock.now()):
        raise ApiError(fault)
    return Holder(key, catalog.tenants[key.tenant_id])


class Bars:
    """Tenants and keys that the desk has found to be over their request or stream cap."""

    def __init__(self) -> None:
        self._by_tenant: dict[int, dict[str | None, tuple[float, Barred]]] = {}

    def add(self, now: float, bar: Barred) -> None:
        self._by_tenant.setdefault(bar.tenant_id, {})[bar.key_id] = (now, bar)

    def lift(self, tenant_id: int) -> None:
        self._by_tenant.pop(tenant_id, None)

    def find(self, now: float, key: KeyEntry) -> Barred | None:
        """With its `Retry-After` brought up to date."""
        if not (bars := self._by_tenant.get(key.tenant_id)):
            return None
        for since, bar in filter(None, (bars.get(None), bars.get(key.id))):
            if (passed := now - since) < bar.seconds:
                wait = max(bar.fault.retry_after or 0, bar.seconds) - passed
                return structs.replace(bar, fault=structs.replace(bar.fault, retry_after=wait))
        return None
