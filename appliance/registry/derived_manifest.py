"""A manifest for a model that has none, worked out from its own files."""

from decimal import Decimal
from pathlib import Path

from appliance.errors import Invalid
from appliance.host.cache_work import size_text
from appliance.registry.capacity.estimate import RESERVE_BYTES, UTILIZATION
from appliance.registry.manifest import Capability, ListPrice, Manifest, Profile, Source
from appliance.registry.model_folder import ModelConfig, chat_templates
from appliance.registry.pooling import MODULES, longest_input

# A placeholder that the operator is expected to change.
DEFAULT_PRICE = ListPrice(input=Decimal("0.20"), cached=Decimal("0.05"), output=Decimal("0.80"))
_EMBEDDING_PRICE = ListPrice(input=Decimal("0.02"), cached=Decimal("0.02"), output=Decimal(0))

_LONGEST_CONTEXT = {"cpu": 4096, "gpu": 32_768}
_SEQUENCES = {"cpu": 8, "gpu": 64}
_SHORTEST_CONTEXT = 2048


def derive_manifest(
    name: str,
    source: Source,
    folder: Path,
    *,
    weight_bytes: int,
    licence: str | None,
    device: str,
    gpu_bytes: int | None,
) -> Manifest:
    config = ModelConfig(folder)
    embeds = (folder / MODULES).exists()
    if not (config.generates_text or embeds):
        kind = ", ".join(config.architectures) or "no architecture in its config.json"
        raise Invalid(
            f"{name} does not generate text ({kind}). Choose a chat or base model, or an "
            "embedding model in the Sentence Transformers layout."
        )
    if config.context_length is None:
        raise Invalid(
            f"The config.json of {name} states no context length. "
            "Write a manifest that sets context_length (see docs/models.md)."
        )
    context = min(config.context_length, _LONGEST_CONTEXT[device])
    if embeds:
        context = min(context, longest_input(folder) or context)
    if device == "gpu" and gpu_bytes is not None:
        context = _fitted(name, context, config, weight_bytes, gpu_bytes)
    if embeds:
        return Manifest(
            name=name,
            task="embedding",
            licence=licence,
            source=source,
            price=_EMBEDDING_PRICE,
            profile=Profile(context_length=context),
        )
    tool_parser, reasoning_parser = _parsers(config, chat_templates(folder).get("default", ""))
    capabilities: list[Capability] = ["schemas"]
    if tool_parser:
        capabilities.append("tools")
    if reasoning_parser:
        capabilities.append("reasoning")
    return Manifest(
        name=name,
        licence=licence,
        capabilities=tuple(capabilities),
        chat_template_kwargs=("enable_thinking",) if reasoning_parser else (),
        source=source,
        price=DEFAULT_PRICE,
        profile=Profile(
            context_length=context,
            max_sequences=_SEQUENCES[device],
            tool_parser=tool_parser,
            reasoning_parser=reasoning_parser,
        ),
    )


def _fitted(name: str, context: int, config: ModelConfig, weight_bytes: int, gpu_bytes: int) -> int:
    """vLLM does not start unless one whole context fits in its cache."""
    room = gpu_bytes * UTILIZATION - RESERVE_BYTES - weight_bytes
    while context * (config.kv_bytes_per_token or 1) > room:
        context //= 2
        if context < _SHORTEST_CONTEXT:
            raise Invalid(
                f"{name} has {size_text(weight_bytes)} of weights, too much for a GPU of "
                f"{size_text(gpu_bytes)}. Choose a smaller model, or write a manifest that sets "
                "tensor_parallel (see docs/models.md)."
            )
    return context


def _parsers(config: ModelConfig, template: str) -> tuple[str | None, str | None]:
    """Only where the template shows the format: a wrong parser would garble answers."""
    json_calls = "<tool_call>" in template and '"arguments"' in template.replace('\\"', '"')
    switches_thinking = config.model_type.startswith("qwen3") and "enable_thinking" in template
    return "hermes" if json_calls else None, "qwen3" if switches_thinking else None
