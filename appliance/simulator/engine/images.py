"""Images in a simulated chat: each becomes tokens by its size, which the gateway cannot know."""

import base64
import binascii
import zlib
from typing import Any

from appliance.registry.manifest import Images
from appliance.simulator.engine.refusals import Refusal

_LEAST_TOKENS, _BYTES_A_TOKEN = 16, 64
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF")

Message = dict[str, Any]


def take_images(messages: list[Message], limits: Images) -> tuple[list[Message], list[int]]:
    """The messages without their images, and the tokens that those become."""
    urls, plain = [], []
    for message in messages:
        if isinstance(parts := message.get("content"), list):
            urls += [part.get("image_url") for part in parts if _is_image(part)]
            plain.append({**message, "content": [part for part in parts if not _is_image(part)]})
        else:
            plain.append(message)
    if len(urls) > limits.max_a_request:
        raise Refusal(f"At most {limits.max_a_request} image(s) may be provided.", "image")
    return plain, [token for url in urls for token in _tokens(url, limits.max_tokens_each)]


def _is_image(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url"


def _tokens(image: object, most: int) -> list[int]:
    url = image.get("url") if isinstance(image, dict) else None
    if not (isinstance(url, str) and url.startswith("data:")):
        raise Refusal(f"The URL must be from one of the allowed domains. Input: {url}")
    try:
        content = base64.b64decode(url.partition(",")[2], validate=True)
    except (binascii.Error, ValueError):
        content = b""
    if not content.startswith(_SIGNATURES):
        raise Refusal("Failed to load image: cannot identify image file")
    # Other images give other tokens, so they miss the prefix cache as they do in vLLM.
    mark = [*zlib.crc32(content).to_bytes(4)]
    count = min(most, _LEAST_TOKENS + len(content) // _BYTES_A_TOKEN)
    return (mark * count)[:count]
