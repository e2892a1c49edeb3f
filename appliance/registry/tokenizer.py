"""Loads a model's tokenizer, once for all the models whose files are the same."""

import hashlib
import threading
from collections.abc import Sequence
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec
import tokenizers

from appliance.errors import Invalid
from appliance.registry.conversation import Json

# Otherwise a long prompt takes every core, and each of those threads keeps 2 MiB for good.
tokenizers.set_max_threads(1)


class _Added(msgspec.Struct):
    added_tokens: list[Json] = []


class Tokenizer:
    """Threads can share it."""

    def __init__(self, document: bytes) -> None:
        described = tokenizers.Tokenizer.from_str(document.decode())
        # Some files carry the settings of a training run, which would falsify counts.
        described.truncation = None
        described.padding = None
        self._compiled = described.compile()
        self.vocabulary_size: int = self._compiled.get_vocab_size()
        self.added_tokens = msgspec.json.decode(document, type=_Added).added_tokens

    def encode(self, text: str) -> Sequence[int]:
        return self._compiled.encode(text).ids

    def encode_rendered(self, prompt: str) -> Sequence[int]:
        """A chat template writes the special tokens itself."""
        return self._compiled.encode(prompt, add_special_tokens=False).ids


_in_use: WeakValueDictionary[bytes, Tokenizer] = WeakValueDictionary()
_loading = threading.Lock()


def load_tokenizer(folder: Path) -> Tokenizer:
    """A rollout's versions, and the models of one family, mostly have the same."""
    path = folder / "tokenizer.json"
    try:
        document = path.read_bytes()
        digest = hashlib.sha256(document).digest()
        with _loading:
            return _in_use.get(digest) or _in_use.setdefault(digest, Tokenizer(document))
    except (OSError, ValueError) as error:
        raise Invalid(f"Cannot load {path} ({error}). Prompts are counted with it.") from error
