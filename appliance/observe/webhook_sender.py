"""Signs a message and posts it, in the form of the Standard Webhooks specification."""

import asyncio
import base64
import functools
import hmac
import ssl

import httpx
from msgspec import Struct

from appliance import __version__, clock
from appliance.observe.webhooks import SECRET_PREFIX, Message, Receiver

_ANSWER_SECONDS = 10.0


class Attempt(Struct, frozen=True):
    id: str
    delivered: bool
    trouble: str | None


def signed_headers(secret: str, message: Message, now: clock.Micros) -> dict[str, str]:
    timestamp = str(now // clock.SECOND)
    key = base64.b64decode(secret.removeprefix(SECRET_PREFIX))
    digest = hmac.digest(key, f"{message.id}.{timestamp}.{message.body}".encode(), "sha256")
    return {
        "webhook-id": message.id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{base64.b64encode(digest).decode()}",
    }


async def send(receiver: Receiver, message: Message) -> Attempt:
    trouble = await _post(receiver, message)
    return Attempt(message.id, trouble is None, trouble)


async def _post(receiver: Receiver, message: Message) -> str | None:
    """What went wrong, in words that quote neither the URL nor the answer."""
    headers = signed_headers(receiver.secret, message, clock.now()) | {
        "content-type": "application/json",
        "user-agent": f"tokenbooth/{__version__}",
    }
    is_plain = receiver.url.lower().startswith("http://")
    try:
        trusted = False if is_plain else await asyncio.to_thread(_trusted_certificates)
    except OSError:
        return "the box's SSL_CERT_FILE is not a readable PEM file of certificates"
    try:
        async with (
            asyncio.timeout(_ANSWER_SECONDS),
            httpx.AsyncClient(verify=trusted, trust_env=False, timeout=None) as client,
            # Streamed, so that an answer's body is never read.
            client.stream("POST", receiver.url, content=message.body, headers=headers) as answer,
        ):
            return None if answer.is_success else f"it answered {answer.status_code}"
    except TimeoutError:
        return f"it did not answer in {_ANSWER_SECONDS:g} s"
    except httpx.ConnectError as error:
        certificate = "CERTIFICATE_VERIFY_FAILED" in str(error)
        return "its certificate is not trusted" if certificate else "it could not be reached"
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        return f"the call failed ({type(error).__name__})"


@functools.cache
def _trusted_certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()
