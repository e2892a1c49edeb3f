"""The models that simulated engines serve. They have a tokenizer and a template, and no weights."""

import json
from decimal import Decimal
from pathlib import Path

from msgspec import structs

from appliance.errors import NotFound
from appliance.host.private_files import write_private
from appliance.registry.manifest import Images, ListPrice, Manifest, Profile, Source
from appliance.simulator.vocabulary import tokenizer_document

CHAT, EMBED, VISION = SIMULATED_MODELS = ("sim-chat", "sim-embed", "sim-vision")

_CHAT_TEMPLATE = r"""
{%- if tools %}
    {{- '<|start|>system\nYou may call these tools:\n' }}
    {%- for tool in tools %}
        {{- tool | tojson }}{{ '\n' }}
    {%- endfor %}
    {{- '<|end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|start|>' + message.role + '\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>{"name": ' }}{{ call.function.name | tojson }}
        {{- ', "arguments": ' }}{{ call.function.arguments | tojson }}{{ '}</tool_call>' }}
    {%- endfor %}
    {{- '<|end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|start|>assistant\n' }}
    {%- if enable_thinking %}{{ '<think>' }}{% endif %}
{%- endif %}
""".strip()


def default_models(gpus: int) -> tuple[str, ...]:
    return (CHAT, EMBED) if gpus > 1 else (CHAT,)


def prepare_model(name: str, folder: Path) -> Manifest:
    """Writes the model's files into `folder`. Safe to repeat while engines read them."""
    if name not in SIMULATED_MODELS:
        raise NotFound(
            f"There is no simulated model '{name}'. Choose from: {', '.join(SIMULATED_MODELS)}."
        )
    folder.mkdir(parents=True, exist_ok=True)
    template = {} if name == EMBED else {"chat_template": _CHAT_TEMPLATE}
    files = {
        "tokenizer.json": tokenizer_document(),
        "tokenizer_config.json": {"eos_token": "<|end|>", **template},
    }
    for file_name, document in files.items():
        write_private(folder / file_name, json.dumps(document).encode())
    if name == EMBED:
        return Manifest(
            name=name,
            engine="simulator",
            task="embedding",
            source=Source(folder=str(folder)),
            price=ListPrice(input=Decimal("0.02"), cached=Decimal("0.02"), output=Decimal(0)),
            profile=Profile(context_length=8192, max_sequences=64),
        )
    profile = Profile(
        context_length=32_768, max_sequences=64, tool_parser="hermes", reasoning_parser="qwen3"
    )
    if name == VISION:
        profile = structs.replace(profile, images=Images(max_tokens_each=1024))
    return Manifest(
        name=name,
        engine="simulator",
        capabilities=("tools", "schemas", "reasoning"),
        chat_template_kwargs=("enable_thinking",),
        source=Source(folder=str(folder)),
        price=ListPrice(input=Decimal("1.40"), cached=Decimal("0.26"), output=Decimal("4.40")),
        profile=profile,
    )
