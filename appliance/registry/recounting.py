"""Remembers the tokens of conversations' histories, so that a next turn counts only what is new.

A tokenizer cuts its text at special tokens before anything else. So the text up to one gives the
same tokens whatever follows it.
"""

import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any

Encode = Callable[[str], Sequence[int]]

# Shorter prompts are counted faster than they are looked up.
_LEAST_CHARACTERS = 16_384
_HISTORIES_A_GROUP = 16
_MOST_BYTES = 64 * 2**20
_EDGES = ("", " ", "\n", "a", "a ", " a", "\n\n1", "é.")


def find_seam(added_tokens: list[dict[str, Any]], prompt: str, encode: Encode) -> str | None:
    """The last special token of a sample prompt, if cutting before it can change no count."""
    texts = [token["content"] for token in added_tokens]
    plain = [
        token["content"]
        for token in added_tokens
        if not any(map(token.get, ("lstrip", "single_word", "normalized")))
    ]
    seam: str | None = max((t for t in plain if t and t in prompt), key=prompt.rfind, default=None)
    # A token that holds the seam's first character further in could reach across the cut.
    if seam is None or any(seam[0] in text[1:] for text in texts):
        return None
    pairs = [(f"a{before}", seam + after) for before in _EDGES for after in _EDGES]
    is_exact = all([*encode(a + b)] == [*encode(a), *encode(b)] for a, b in pairs)
    return seam if is_exact else None


class Histories:
    """Each trust group has its own, so a quick count tells one nothing of another's prompts."""

    def __init__(self, seam: str, encode: Encode) -> None:
        self._seam = seam.encode()
        self._encode = encode
        self._lock = threading.Lock()
        # By group, and then by the length and the digest of the text. The oldest come first.
        self._groups: OrderedDict[bytes, dict[tuple[int, bytes], array[int]]] = OrderedDict()
        self._bytes = 0

    def encode(self, prompt: str, group: bytes) -> Sequence[int]:
        if (
            len(prompt) < _LEAST_CHARACTERS
            or (cut := (text := prompt.encode()).rfind(self._seam)) < 1
        ):
            return self._encode(prompt)
        with self._lock:
            known = dict(self._groups.get(group, {}))
        ends = {end for end, _ in known if end <= cut and text.startswith(self._seam, end)}
        digest, done, found = blake2b(digest_size=16), 0, None
        for end in sorted({*ends, cut}):
            digest.update(memoryview(text)[done:end])
            done = end
            if (name := (end, digest.digest())) in known:
                found = name
        history = array("I", known[found]) if found else array("I")
        history.extend(self._encode(text[found[0] if found else 0 : cut].decode()))
        self._keep(group, found, name, history)
        return history + array("I", self._encode(text[cut:].decode()))

    def _keep(
        self,
        group: bytes,
        outgrown: tuple[int, bytes] | None,
        name: tuple[int, bytes],
        ids: "array[int]",
    ) -> None:
        with self._lock:
            own = self._groups.pop(group, {})
            self._bytes -= _size(own)
            own.pop(outgrown or name, None)
            own[name] = ids
            if len(own) > _HISTORIES_A_GROUP:
                del own[next(iter(own))]
            self._groups[group] = own
            self._bytes += _size(own)
            while self._bytes > _MOST_BYTES:
                self._bytes -= _size(self._groups.popitem(last=False)[1])


def _size(histories: dict[tuple[int, bytes], "array[int]"]) -> int:
    return sum(len(ids) * ids.itemsize + 1024 for ids in histories.values())
