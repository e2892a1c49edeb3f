"""How an embedding model makes one vector of its tokens, as Sentence Transformers' files say."""

import json
from pathlib import Path

from appliance.errors import Invalid
from appliance.registry.model_folder import read_json

MODULES = "modules.json"
_FILES_OF = {"Pooling": ("config.json",), "Dense": ("config.json", "model.safetensors")}


def check_pooling(model: str, folder: Path, served: list[str]) -> None:
    """vLLM would guess at what is missing, and its vectors would look sound and be wrong."""
    advice = "Choose a Sentence Transformers release of the model, in safetensors."
    try:
        modules = json.loads((folder / MODULES).read_bytes())
        steps = [(module["type"].rpartition(".")[2], module["path"]) for module in modules]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        steps = []
    if all(kind != "Pooling" for kind, _ in steps):
        raise Invalid(f"{model} has no {MODULES} that says how to pool its tokens. {advice}")
    needed = (f"{path}/{name}" for kind, path in steps for name in _FILES_OF.get(kind, ()))
    if missing := [name for name in needed if name not in served]:
        raise Invalid(f"{model} lacks {missing[0]}, which its {MODULES} calls for. {advice}")


def lowers_text(folder: Path) -> bool:
    """vLLM does so itself, before the tokenizer sees the text."""
    return bool(_sentence_config(folder).get("do_lower_case"))


def longest_input(folder: Path) -> int | None:
    longest = _sentence_config(folder).get("max_seq_length")
    return longest if isinstance(longest, int) and longest > 0 else None


def _sentence_config(folder: Path) -> dict[str, object]:
    config = read_json(folder / "sentence_bert_config.json")
    return config if "max_seq_length" in config else {}
