"""Keyed hashes of a prompt's opening blocks: all that routing ever learns of a prompt."""

import struct
from array import array
from collections.abc import Sequence
from hashlib import blake2b

BLOCK_TOKENS = 256
HASH_BYTES = 8
# Two prompts that agree this far belong on the same engine, whatever follows.
MAX_BLOCKS = 512
# The bytes of an array("I"), at a fifth of the cost of making one.
_pack_block = struct.Struct(f"{BLOCK_TOKENS}I").pack


def prefix_hashes(token_ids: Sequence[int], key: bytes) -> bytes:
    """One hash for each whole block, of everything up to that block's end."""
    blocks = min(len(token_ids) // BLOCK_TOKENS, MAX_BLOCKS)
    if not blocks:
        return b""
    if len(key) > blake2b.MAX_KEY_SIZE:
        key = blake2b(key).digest()
    chain = blake2b(key=key, digest_size=HASH_BYTES, person=b"prefix-index")
    hashes, is_packed = [], isinstance(token_ids, array) and token_ids.typecode == "I"
    for start in range(0, blocks * BLOCK_TOKENS, BLOCK_TOKENS):
        block = token_ids[start : start + BLOCK_TOKENS]
        chain.update(block if is_packed else _pack_block(*block))  # type: ignore[arg-type]
        hashes.append(chain.digest())
    return b"".join(hashes)


def stable_hash(name: str) -> int:
    """The same in every process, so that a restarted desk routes as the last one did."""
    return int.from_bytes(blake2b(name.encode(), digest_size=HASH_BYTES).digest())
