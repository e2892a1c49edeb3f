"""What a model is and how it is served. One TOML file a model holds both."""

import re
from decimal import Decimal
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, structs

from appliance.billing.money import parse_amount
from appliance.errors import Invalid

Positive = Annotated[int, Meta(gt=0)]
Capability = Literal["tools", "schemas", "reasoning"]
Sha256 = Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]

# vLLM's names. A checkpoint that is quantized already says so itself, and needs none.
Quantization = Literal[
    "awq",
    "awq_marlin",
    "compressed-tensors",
    "fp8",
    "gptq",
    "gptq_marlin",
    "modelopt",
    "modelopt_fp4",
    "mxfp4",
]
KvDtype = Literal["auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2"]

# These become paths in the mirror.
FILE_NAME = re.compile(r"(additional_chat_templates/|\d_(Pooling|Dense)/)?\w[\w.-]*", re.ASCII)
MODEL_NAME = re.compile(r"[A-Za-z0-9][\w.:/-]{0,199}", re.ASCII)
_SHA256 = re.compile(r"[0-9a-f]{64}")
_PARSER = re.compile(r"[a-z0-9][a-z0-9_-]*")
# In `chat_template_kwargs` these would change the prompt in ways that counting does not follow.
_ENGINE_TEMPLATE_ARGUMENTS = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversation",
        "documents",
        "max_length",
        "messages",
        "padding",
        "sanitize_control_tokens",
        "tokenize",
        "tokenizer_kwargs",
        "tools",
        "truncation",
    }
)


class _Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Source(_Section, frozen=True, kw_only=True):
    """A hub repository at a revision, or a local folder."""

    repo: str | None = None
    revision: str | None = None
    folder: str | None = None

    def __post_init__(self) -> None:
        if self.folder is not None and (self.repo or self.revision):
            raise ValueError("give either a folder, or a repo and its revision, but not both")


class ListPrice(_Section, frozen=True, kw_only=True):
    """Currency units a million tokens. It becomes the model's first price; later ones are set."""

    input: Decimal
    cached: Decimal
    output: Decimal

    def __post_init__(self) -> None:
        for name in ("input", "cached", "output"):
            try:
                nano = parse_amount(Decimal(getattr(self, name)))
            except Invalid as error:
                raise ValueError(f"{name}: {error}") from None
            if nano < 0:
                raise ValueError(f"{name} must be 0 or more")
        # A hold prices the whole prompt as input, and must cover the worst case.
        if self.cached > self.input:
            raise ValueError("cached must not be more than input")


class Speculative(_Section, frozen=True, kw_only=True):
    """`ngram` drafts from the prompt, and `mtp` with prediction layers in the model's weights."""

    method: Literal["ngram", "mtp"] = "ngram"
    # Drafted at each step.
    tokens: Annotated[int, Meta(gt=0, le=32)] = 4
    # The longest run of tokens that `ngram` looks for.
    lookup_max: Positive = 4


class Lora(_Section, frozen=True, kw_only=True):
    max_rank: Literal[1, 8, 16, 32, 64, 128, 256, 320, 512] = 16
    # In one batch, and held by one engine.
    max_active: Positive = 4
    max_loaded: Positive = 16

    def __post_init__(self) -> None:
        if self.max_loaded < self.max_active:
            raise ValueError("max_loaded must not be less than max_active")


class Images(_Section, frozen=True, kw_only=True):
    max_a_request: Positive = 8
    # The most that the model's processor makes of one image. It is held for, not charged.
    max_tokens_each: Positive


class Profile(_Section, frozen=True, kw_only=True):
    """How an engine is started. There are no free-form arguments."""

    context_length: Positive
    max_sequences: Positive = 64
    max_batched_tokens: Positive | None = None
    tensor_parallel: Positive = 1
    pipeline_parallel: Positive = 1
    # Copies of the attention layers inside one engine. For whole copies, use replicas.
    data_parallel: Positive = 1
    expert_parallel: bool = False
    allow_pcie: bool = False
    quantization: Quantization | None = None
    kv_dtype: KvDtype = "auto"
    gpu_memory_share: Annotated[float, Meta(gt=0, le=1)] | None = None
    kv_cache_bytes: Positive | None = None
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    # Runs the publisher's Python in the engine, beside tenants' prompts.
    remote_code: bool = False
    speculative: Speculative | None = None
    lora: Lora | None = None
    # Set on a model that takes images. Otherwise it is not stored, so older releases read the rest.
    images: Images | UnsetType | None = UNSET

    def __post_init__(self) -> None:
        if self.images is None:
            structs.force_setattr(self, "images", UNSET)
        for name in ("tool_parser", "reasoning_parser"):
            parser = getattr(self, name)
            if parser is not None and not _PARSER.fullmatch(parser):
                raise ValueError(f"{name} must be vLLM's name for one, in lower case, like qwen3")
        if self.expert_parallel and self.tensor_parallel * self.data_parallel == 1:
            raise ValueError("expert_parallel needs tensor_parallel or data_parallel above 1")

    @property
    def gpu_count(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel * self.data_parallel


class Manifest(_Section, frozen=True, kw_only=True):
    name: str
    engine: Literal["vllm", "simulator"] = "vllm"
    engine_version: str = "0.35.0"
    task: Literal["generation", "embedding"] = "generation"
    licence: str | None = None
    # Of each of an engine's GPUs, in 10^9 bytes.
    min_gpu_gb: Annotated[float, Meta(gt=0)] | None = None
    max_output_tokens: Positive | None = None
    capabilities: tuple[Capability, ...] = ()
    # The keys that a tenant may set in `chat_template_kwargs`.
    chat_template_kwargs: tuple[str, ...] = ()
    source: Source
    price: ListPrice
    profile: Profile
    # The SHA-256 of every file that is served. `model add` fills it in; no other file is accepted.
    files: dict[str, str] = {}

    def __post_init__(self) -> None:
        if not MODEL_NAME.fullmatch(self.name):
            raise ValueError(
                "name must start with a letter or digit, and hold only those and ._:/-"
            )
        if taken := sorted(_ENGINE_TEMPLATE_ARGUMENTS.intersection(self.chat_template_kwargs)):
            raise ValueError(f"chat_template_kwargs cannot list '{taken[0]}', which vLLM sets")
        if odd := [name for name in self.files if not FILE_NAME.fullmatch(name)]:
            raise ValueError(f"files cannot list '{odd[0]}', which is not a plain file name")
        if odd := [name for name, digest in self.files.items() if not _SHA256.fullmatch(digest)]:
            raise ValueError(f"files needs a SHA-256 for {odd[0]}: 64 hex digits, in lower case")
