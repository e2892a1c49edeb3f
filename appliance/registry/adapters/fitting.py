"""Whether an adapter's files fit a base model. One that does not can crash a shared engine."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from appliance.errors import Invalid
from appliance.registry.adapters.files import CONFIG, WEIGHTS
from appliance.registry.model_folder import read_json
from appliance.registry.version_rows import Version

_LARGEST_HEADER = 100 * 2**20
_HALF = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<half>[AB])\.weight")
_FLOATS = frozenset({"F32", "F16", "BF16", "F8_E4M3", "F8_E5M2"})
# PEFT's options that vLLM does not serve.
_UNSUPPORTED = (
    *("modules_to_save", "layer_replication", "lora_bias", "alora_invocation_tokens"),
    *("use_dora", "use_qalora", "use_bdlora"),
)
# The other ways to start training, such as PiSSA, change the base model's weights too.
_HARMLESS_STARTS = frozenset({"gaussian", "eva", "orthogonal", "mica", "lora_ga"})


class _Tensor(Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def checked_rank(folder: Path, base: Version, *, any_base_name: bool) -> int:
    """Its largest rank, read from the tensors, since the config's word is not what is loaded."""
    config = read_json(folder / CONFIG)
    stated = config.get("r")
    if config.get("peft_type", "LORA") != "LORA" or not isinstance(stated, int) or stated < 1:
        raise Invalid(f"{CONFIG} does not describe a LoRA adapter with a rank `r`.")
    _check_options(config)
    if not any_base_name:
        _check_base_name(str(config.get("base_model_name_or_path") or ""), base)
    modules = _modules(_tensors(folder / WEIGHTS))
    if base.manifest.engine == "vllm":
        _check_shapes(modules, base)
    return max(stated, *(rank for rank, _, _ in modules.values()))


def _check_options(config: dict[str, Any]) -> None:
    for option in filter(config.get, _UNSUPPORTED):
        raise Invalid(f"{CONFIG} sets {option}, which vLLM cannot serve. Train it without.")
    if config.get("bias", "none") != "none":
        raise Invalid(f'{CONFIG} sets bias, which vLLM cannot serve. Train it with bias="none".')
    for missing in sorted({"lora_alpha", "target_modules"} - config.keys()):
        raise Invalid(f"{CONFIG} has no {missing}. Give a folder that PEFT saved.")
    start = config.get("init_lora_weights")
    if isinstance(start, str) and start.lower() not in _HARMLESS_STARTS:
        raise Invalid(
            f"{CONFIG} sets init_lora_weights to {start[:40]!r}, which changes the base model. "
            "Save it as plain LoRA, with PEFT's path_initial_model_for_weight_conversion."
        )


def _check_base_name(trained_on: str, base: Version) -> None:
    def last(name: str) -> str:
        return name.rstrip("/").rpartition("/")[2].lower()

    if last(trained_on) not in (last(base.name), last(base.manifest.source.repo or base.name)):
        raise Invalid(
            f"{CONFIG} says that it was trained on {trained_on[:100]!r}, not on {base.name}. "
            "If those are the same weights, add --any-base-name."
        )


def _modules(tensors: dict[str, _Tensor]) -> dict[str, tuple[int, int, int]]:
    """The rank, outputs and inputs of each adapted module."""
    halves: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if not (match := _HALF.fullmatch(name)) or len(tensor.shape) != 2:
            raise Invalid(f"{WEIGHTS} holds {name[:100]!r}, which is not LoRA of a linear layer.")
        halves[match["module"]][match["half"]] = tensor.shape
    if not halves:
        raise Invalid(f"{WEIGHTS} holds no tensors.")
    for module, pair in halves.items():
        if len(pair) != 2 or pair["A"][0] != pair["B"][1]:
            raise Invalid(f"{WEIGHTS} has no matching lora_A and lora_B for {module[:100]!r}.")
    return {name: (pair["A"][0], pair["B"][0], pair["A"][1]) for name, pair in halves.items()}


def _check_shapes(modules: dict[str, tuple[int, int, int]], base: Version) -> None:
    weights = {
        name: tensor
        for file in base.folder.glob("*.safetensors")
        for name, tensor in _tensors(file).items()
    }
    present = {name.rpartition(".")[0] for name in weights}
    for module, (_, outputs, inputs) in modules.items():
        # A head that shares the embedding's weights has none of its own.
        if module not in present and module != "lm_head":
            raise Invalid(
                f"The adapter changes {module[:100]!r}, which {base.label} does not have."
            )
        weight = weights.get(f"{module}.weight")
        # A quantized layer is stored packed, in another shape.
        if weight and weight.dtype in _FLOATS and weight.shape != [outputs, inputs]:
            raise Invalid(
                f"The adapter's {module} is {[outputs, inputs]}, and that of {base.label} is "
                f"{weight.shape}. It was trained on another model."
            )


def _tensors(path: Path) -> dict[str, _Tensor]:
    damaged = Invalid(f"{path.name} is cut short or is not safetensors. Get the file again.")
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _LARGEST_HEADER:
            raise damaged
        try:
            header = msgspec.json.decode(file.read(length), type=dict[str, object])
            header.pop("__metadata__", None)
            tensors = msgspec.convert(header, dict[str, _Tensor])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise damaged from None
    end = max((tensor.data_offsets[1] for tensor in tensors.values()), default=0)
    if 8 + length + end != path.stat().st_size:
        raise damaged
    return tensors
