"""Pads events to a multiple of one size, so that a packet says nothing of the text in it."""

from collections.abc import Callable

# Random text of a given length, which a compressing proxy cannot shrink back.
Noise = Callable[[int], bytes]

_OPEN, _CLOSE = b',"obfuscation":"', b'"}\n\n'


def pad_events(frames: bytes, size: int, noise: Noise) -> bytes:
    padded = []
    for event in frames.split(b"\n\n")[:-1]:
        if event.endswith(b"}"):
            short = -(len(event) - 1 + len(_OPEN) + len(_CLOSE)) % size
            padded += [event[:-1], _OPEN, noise(short), _CLOSE]
        else:
            padded += [event, b"\n\n"]
    return b"".join(padded)


def comment(size: int, noise: Noise) -> bytes:
    """For a beat with nothing to say, in a dialect that has no empty event."""
    return b": %b\n\n" % noise(size - 4)
