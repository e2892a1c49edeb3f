"""Cuts one of a stream's frames into the pattern by which the compiled beat knows the next."""

import re
from typing import TYPE_CHECKING

from appliance.protocol.plain_text import read_plain

if TYPE_CHECKING:
    from appliance.gateway import _beat as compiled
else:
    try:
        from appliance.gateway import _beat as compiled
    except ImportError:
        # It is built at installation, where there is a C compiler.
        compiled = None

__all__ = ["compiled", "learn"]

_FIRST_CHUNK = re.compile(
    rb'\w+\r\n(data:[^\n]*?"delta":\{"content":")(?:[^"\\]|\\.)*+'
    rb'("[^\n]*?"total_tokens":)\d+(,"completion_tokens":)\d+([^\n]*\n\n)\r\n'
)


def learn(data: bytes, socket: int, template: bytes) -> "compiled.Pattern | None":
    """`data` is a read that `read_plain` took, and `template` is the dialect's."""
    if not compiled or max(len(data), len(template)) > compiled.MOST_BYTES:
        return None
    if (found := _FIRST_CHUNK.match(data)) is None:
        return None
    # Decoding other values shows that the gaps are the fields that they seem to be.
    probe = b"%b\\u0007%b2%b987654321987%b" % found.groups()
    if (decoded := read_plain(b"%x\r\n%b\r\n" % (len(probe), probe))) is None:
        return None
    text, output = decoded[0].choices[0].delta.content, decoded[0].usage.completion_tokens
    if (text, output) != ("\a", 987654321987):
        return None
    opening, _, closing = (template % b'"\0"').partition(b"\0")
    return compiled.Pattern(socket, found[1], found[2], found[3], found[4], opening, closing)
