"""What becomes of each top-level field of a request. An engine gets only what is listed here."""

import re
from enum import Enum
from functools import lru_cache
from typing import Annotated, Any, Literal

from msgspec import Meta

from appliance.protocol import shapes


class Endpoint(Enum):
    CHAT = "/v1/chat/completions"
    TEXT = "/v1/completions"
    EMBED = "/v1/embeddings"

    # Enum's own is written in Python, and each request looks up several tables.
    __hash__ = object.__hash__


MAX_SEQUENCES = 256
MAX_FIELDS = 128
MAX_DEPTH = 64
# Counted before their items are decoded, which is what takes the time.
MAX_ITEMS = {"messages": 16_384, "tools": 2_048}
# Schemas are compiled by the engine, which takes its time over a large one.
MAX_BYTES = {"tools": 4 * 2**20, "response_format": 512 * 2**10}
MAX_EMBEDDED_INPUTS = 2_048
MAX_EMBEDDED_TOKENS = 300_000
# What one answer that is not streamed may gather in memory.
MAX_FOLDED_LOGPROBS = 1_000_000
# To vLLM, `echo` with `logprobs` is `prompt_logprobs`: a row of logits for each prompt token.
MAX_ECHOED_LOGPROBS = 2_048

_NOT_EMPTY = Meta(min_length=1)
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Tokens = Annotated[int, Meta(ge=1, le=2**53)]
_Choices = Annotated[int, Meta(ge=1, le=MAX_SEQUENCES)]
_TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
_TokenId = Annotated[int, Meta(ge=0, le=2**31 - 1)]
_TokenIdText = Annotated[str, Meta(pattern=r"\A[0-9]{1,9}\Z")]
_Stop = Annotated[str, Meta(max_length=1024)]
_Prompts = str | Annotated[list[str | _TokenId | list[_TokenId]], _NOT_EMPTY]

_BOTH: dict[str, Any] = {
    "model": str,
    "max_tokens": _Tokens,
    "n": _Choices,
    "best_of": _Choices,
    "stream": bool,
    "prompt_cache_key": str,
    "stream_options": shapes.StreamOptions,
    "temperature": Annotated[float, Meta(ge=0, le=2)],
    "top_p": Annotated[float, Meta(ge=0, le=1)],
    "top_k": Annotated[int, Meta(ge=-1, le=2**31 - 1)],
    "min_p": Annotated[float, Meta(ge=0, le=1)],
    "presence_penalty": _Penalty,
    "frequency_penalty": _Penalty,
    "repetition_penalty": Annotated[float, Meta(ge=0.01, le=10)],
    "seed": Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)],
    "stop": _Stop | Annotated[list[_Stop], Meta(max_length=64)],
    "logit_bias": Annotated[
        dict[_TokenIdText, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)
    ],
    "response_format": shapes.ResponseFormat,
}

# Validated against these types, then passed on or acted on by the gateway.
TYPED: dict[Endpoint, dict[str, Any]] = {
    Endpoint.CHAT: {
        **_BOTH,
        "messages": Annotated[list[shapes.Message], _NOT_EMPTY],
        "max_completion_tokens": _Tokens,
        "logprobs": bool,
        "top_logprobs": _TopLogprobs,
        "tools": list[shapes.Tool],
        "tool_choice": Literal["none", "auto", "required"] | shapes.NamedTool | shapes.AllowedTools,
        "parallel_tool_calls": bool,
        "reasoning_effort": shapes.Effort,
        # OpenRouter's form of the same.
        "reasoning": shapes.Reasoning,
        "modalities": list[Literal["text"]],
        "verbosity": Literal["low", "medium", "high"],
        "chat_template_kwargs": dict[str, bool | int | float | str | None],
    },
    Endpoint.TEXT: {
        **_BOTH,
        "prompt": _Prompts,
        "logprobs": _TopLogprobs,
        "echo": bool,
    },
    Endpoint.EMBED: {
        "model": str,
        "input": _Prompts,
        "encoding_format": Literal["float", "base64"],
        "dimensions": Annotated[int, Meta(ge=1, le=65_536)],
    },
}

REQUIRED = {
    Endpoint.CHAT: ("model", "messages"),
    Endpoint.TEXT: ("model", "prompt"),
    Endpoint.EMBED: ("model", "input"),
}

# Known to change nothing: accepted, and not forwarded.
IGNORED = frozenset(
    {
        "user",
        "metadata",
        "store",
        "service_tier",
        "keep_alive",
        "safety_identifier",
        "prompt_cache_retention",
        "prompt_cache_options",
        "prediction",
        "usage",
    }
)

# The gateway's own, or able to hide usage, replace the prompt or reach into the engine.
RESERVED = frozenset(
    {
        "cache_salt",
        "priority",
        "request_id",
        "session_id",
        "kv_transfer_params",
        "ec_transfer_params",
        "vllm_xargs",
        "stream_interval",
        "include_reasoning",
        "use_beam_search",
        "prompt_logprobs",
        "truncate_prompt_tokens",
        "return_prompt_text",
        "ignore_eos",
        "chat_template",
        "mm_processor_kwargs",
        "media_io_kwargs",
        "prompt_embeds",
    }
)

_SEPARATORS = re.compile(r"[\W_]")
_RESERVED_LETTERS = frozenset(name.replace("_", "") for name in RESERVED)
_EVERYDAY_WORDS = frozenset({"priority", "requestid", "sessionid"})
_LONGEST_REMEMBERED = 64


def is_reserved(name: str) -> bool:
    """In any casing: `cacheSalt` and `Cache-Salt` too."""
    short = len(name) <= _LONGEST_REMEMBERED
    return (_remembered_letters(name) if short else _letters(name)) in _RESERVED_LETTERS


def is_engines_own(name: str) -> bool:
    """Reserved, and no word that a client would choose for a label of its own."""
    return is_reserved(name) and _letters(name) not in _EVERYDAY_WORDS


def _letters(name: str) -> str:
    return _SEPARATORS.sub("", name).casefold()


_remembered_letters = lru_cache(maxsize=4096)(_letters)
