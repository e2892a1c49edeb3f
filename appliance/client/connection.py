"""A connection to a box's admin API, on its socket or at a URL. Calls raise `appliance.errors`."""

import ipaddress
import os
import ssl
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from appliance.client.failures import LAGGING_HEADER, FailureBody, from_wire
from appliance.errors import Forbidden, Invalid, Unavailable
from appliance.host.home import Home
from appliance.host.service.layout import TARGET, is_service
from appliance.host.user_files import saved_text
from appliance.tenants.operators import Unauthenticated

Shape = TypeVar("Shape")
QueryValue = str | int | bool | None

_NOT_TEXT = "Some of the text given is not valid UTF-8. Check the terminal's encoding."
_TOO_LONG = "A name or a filter is far too long. Check what was typed."
# The server refuses a longer one without saying why.
_LONGEST_URL = 65_000


class ControllerAway(Unavailable):
    """No controller listens there."""


class Connection:
    """Without `token`: TOKENBOOTH_TOKEN, else TOKENBOOTH_TOKEN_FILE, else a home's `admin.token`.

    `home` is a home on this machine, or the URL of an admin port. For a URL, `ca_file` holds the
    certificates to trust in place of the system's.
    """

    def __init__(
        self,
        home: Home | str,
        token: str | None = None,
        *,
        timeout: float = 60,
        ca_file: str | os.PathLike[str] | None = None,
        allow_plain_http: bool = False,
    ) -> None:
        # Whether a live gateway had yet to pick up the last change when its answer came.
        self.gateway_lagging = False
        self._token = token
        self._silence: Unavailable | None = None
        self._home = home if isinstance(home, Home) else None
        self.url = None if isinstance(home, Home) else _checked_url(home, allow_plain_http)
        if isinstance(home, Home):
            # No TLS on a unix socket: loading certificates would only slow each command.
            transport = httpx.HTTPTransport(uds=str(home.admin_socket), verify=False)
        else:
            transport = httpx.HTTPTransport(verify=_trust(ca_file))
        self._http = httpx.Client(
            transport=transport,
            base_url=self.url or "http://controller",
            timeout=timeout,
            trust_env=False,
        )

    @property
    def home(self) -> Home:
        """Raises for a URL. Whoever turns to the home after a failed call gets that failure."""
        if self._home is None:
            raise self._silence or Invalid(
                f"This needs the box's own files, which {self.url} does not give. Run it there."
            )
        return self._home

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def get(self, path: str, shape: type[Shape], **query: QueryValue) -> Shape:
        return self.call("GET", path, shape, None, **query)

    def post(self, path: str, shape: type[Shape], body: object = None) -> Shape:
        return self.call("POST", path, shape, body)

    def patch(self, path: str, shape: type[Shape], body: object) -> Shape:
        return self.call("PATCH", path, shape, body)

    def delete(self, path: str, shape: type[Shape]) -> Shape:
        return self.call("DELETE", path, shape, None)

    def call(
        self, method: str, path: str, shape: type[Shape], body: object, /, **query: QueryValue
    ) -> Shape:
        """`body` is sent as JSON, and a query value of None is left out."""
        try:
            request = self._http.build_request(
                method,
                path,
                params={name: value for name, value in query.items() if value is not None},
                content=None if body is None else msgspec.json.encode(body),
                headers={"content-type": "application/json"},
            )
        except UnicodeEncodeError as error:
            raise Invalid(_NOT_TEXT) from error
        except httpx.InvalidURL as error:
            raise Invalid(_TOO_LONG) from error
        if len(request.url.raw_path) > _LONGEST_URL:
            raise Invalid(_TOO_LONG)
        response = self._send(request)
        try:
            if response.is_error:
                raise from_wire(msgspec.json.decode(response.content, type=FailureBody))
            if method != "GET":
                self.gateway_lagging = LAGGING_HEADER in response.headers
            return msgspec.json.decode(response.content or b"null", type=shape)
        except msgspec.DecodeError as error:
            raise Unavailable(
                f"The controller's answer (status {response.status_code}) is not understood. "
                + (
                    f"Check that {self.url} is the admin port, and not the gateway's."
                    if self.url
                    else "If Tokenbooth was upgraded, run `tokenbooth restart`."
                )
            ) from error

    def _send(self, request: httpx.Request) -> httpx.Response:
        self._silence = None
        try:
            return self._exchange(request)
        except Unavailable as error:
            self._silence = error
            raise

    def _exchange(self, request: httpx.Request) -> httpx.Response:
        # First, since a home that has never run has no token either.
        if self._home and not _has_socket(self._home):
            raise self._away()
        request.headers["authorization"] = f"Bearer {self.find_token()}"
        try:
            return self._http.send(request)
        except httpx.ConnectError as error:
            if self.url:
                raise _unreachable(self.url, error) from error
            if not os.access(self.home.admin_socket, os.W_OK) and self.home.admin_socket.exists():
                raise Forbidden("The admin socket is private. Run this as its owner.") from error
            raise self._away() from error
        except httpx.TransportError as error:
            doubt = "" if request.method == "GET" else " The change may have been made: look first."
            raise Unavailable(f"The controller did not answer. Try again.{doubt}") from error

    def _away(self) -> ControllerAway:
        start = f"systemctl start {TARGET}" if is_service(self.home) else "tokenbooth up"
        return ControllerAway(
            f"No controller is running for {self.home.root}. Start the box with `{start}`, "
            "or name another home with --home."
        )

    def find_token(self) -> str:
        # A variable that is set but empty is an error: it must never fall back to the admin.
        if self._token is not None:
            return _checked(self._token, "The token given")
        if "TOKENBOOTH_TOKEN" in os.environ:
            return _checked(os.environ["TOKENBOOTH_TOKEN"], "TOKENBOOTH_TOKEN")
        if "TOKENBOOTH_TOKEN_FILE" in os.environ:
            return read_token(Path(os.environ["TOKENBOOTH_TOKEN_FILE"]))
        if self._home is None:
            raise Unauthenticated(
                f"{self.url} needs an operator's token. Pass one, or set TOKENBOOTH_TOKEN."
            )
        if not self.home.admin_token.exists():
            raise Unauthenticated(
                f"There is no operator token: {self.home.admin_token} is missing. Set "
                "TOKENBOOTH_TOKEN, or write a new file with `tokenbooth operator recover`."
            )
        return read_token(self.home.admin_token)


def _has_socket(home: Home) -> bool:
    try:
        return home.admin_socket.exists()
    except PermissionError as error:
        raise Forbidden(f"{home.root} is private. Run this as its owner, or with sudo.") from error


def _checked_url(text: str, allow_plain_http: bool) -> str:
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    # Without the text itself, which may be a token given in the URL's place.
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query:
        raise Invalid("The admin API's URL must look like https://box.example.com:8443.")
    if url.scheme == "http" and not (allow_plain_http or _is_loopback(url.host)):
        raise Invalid(
            f"The token would travel to {url.host} unencrypted. Use https://, or pass "
            "allow_plain_http=True on a network you trust."
        )
    return str(url).rstrip("/")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _trust(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise Invalid(f"{ca_file} is not a readable PEM file of certificates.") from error


def _unreachable(url: str, error: httpx.ConnectError) -> Unavailable:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return Unavailable(
            f"The certificate of {url} is not trusted, or is for another name. Use the name that "
            "it was issued for, and give its issuer as ca_file or in SSL_CERT_FILE."
        )
    return ControllerAway(
        f"Cannot reach {url} ({error}). Check the URL, and `admin_port` under [network] on the box."
    )


def read_token(file: Path) -> str:
    try:
        with file.open("rb") as opened:
            return _checked(saved_text(opened.read(4096), "replace"), str(file))
    except OSError as error:
        # Without its name, which may be a token given in the file's place.
        raise Unauthenticated(
            f"The token file cannot be read ({error.strerror}). Name a file that holds the token."
        ) from None


def segment(name: str) -> str:
    """A name that a person typed, as one part of a path."""
    if "/" in name or not name.strip(". "):
        raise Invalid("A name cannot be empty, hold '/' or be only dots. Check what was typed.")
    try:
        return quote(name, safe="")
    except UnicodeEncodeError as error:
        raise Invalid(_NOT_TEXT) from error


def _checked(text: str, source: str) -> str:
    token = text.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise Unauthenticated(f"{source} does not hold an operator token. One begins with `tbop-`.")
    return token
