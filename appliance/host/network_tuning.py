"""The `[network]` section of the settings."""

import ipaddress
from typing import Annotated

from msgspec import Meta, Struct


class NetworkSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    # Where the gateway listens. "0.0.0.0" is every IPv4 address, and "::" every one of both kinds.
    address: str = "127.0.0.1"
    # PEM files, for the gateway and the admin port alike. A relative path is from the home.
    tls_certificate: str | None = None
    tls_key: str | None = None
    # Listen beyond loopback without TLS.
    allow_plain_http: bool = False
    # Addresses or networks whose X-Forwarded-* headers are believed.
    trusted_proxies: tuple[str, ...] = ("127.0.0.0/8", "::1")
    # Opens the admin API on TCP, beside its unix socket.
    admin_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    admin_address: str = "127.0.0.1"

    def __post_init__(self) -> None:
        if bool(self.tls_certificate) != bool(self.tls_key):
            raise ValueError("tls_certificate and tls_key must be set together")
        self._check_address("address", self.address, listening=True)
        self._check_address("admin_address", self.admin_address, listening=bool(self.admin_port))
        for proxy in self.trusted_proxies:
            try:
                ipaddress.ip_network(proxy, strict=False)
            except ValueError:
                raise ValueError(
                    f"trusted_proxies holds {proxy!r}, and takes addresses and networks, "
                    'like "10.0.0.5" or "10.0.0.0/24"'
                ) from None

    def _check_address(self, name: str, text: str, *, listening: bool) -> None:
        try:
            address = ipaddress.ip_address(text)
        except ValueError:
            raise ValueError(
                f'{name} must be an IP address without a port, like "127.0.0.1" or "0.0.0.0"'
            ) from None
        if listening and not (address.is_loopback or self.tls_certificate or self.allow_plain_http):
            raise ValueError(
                f"{name} {text} is beyond loopback, where keys would travel unencrypted. Set "
                "tls_certificate and tls_key, or allow_plain_http = true on a network you trust"
            )

    def local_url(self, port: int) -> str:
        """Where a process of this machine reaches the gateway."""
        address = ipaddress.ip_address(self.address)
        host = "127.0.0.1" if address.is_unspecified else str(address)
        scheme = "https" if self.tls_certificate else "http"
        return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
