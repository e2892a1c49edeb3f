"""What each answer holds at least. These only describe: the routes build their own bodies."""

from datetime import date, datetime
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, defstruct

Json = dict[str, Any]


def wrapped(name: str, data: Any) -> type[Struct]:
    return defstruct(name, [("data", data)])


def page(name: str, items: Any) -> type[Struct]:
    return defstruct(name, [("data", items), ("has_more", bool)])


class Problem(Struct):
    message: str
    type: str
    code: str
    param: str | None
    retryable: bool


class Error(Struct):
    """On /v1/messages it has Anthropic's `type` and `request_id` beside `error`."""

    error: Problem


class Health(Struct):
    status: Literal["live", "ready"]


class Charge(Struct):
    """`cost` is in the box's currency, and `cost_nano` is exact."""

    cost: float
    cost_nano: int


class EmbeddingUsage(Charge):
    prompt_tokens: int
    total_tokens: int


class Usage(EmbeddingUsage):
    completion_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]


class TranslatedUsage(Charge):
    input_tokens: int
    output_tokens: int


class Said(Struct):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | UnsetType | None = UNSET
    tool_calls: list[Json] | UnsetType = UNSET


class ChatChoice(Struct):
    index: int
    message: Said
    finish_reason: str
    logprobs: Json | None = None


class TextChoice(Struct):
    index: int
    text: str
    finish_reason: str
    logprobs: Json | None = None


class ChatCompletion(Struct):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage


class Completion(Struct):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[TextChoice]
    usage: Usage


class Embedding(Struct):
    index: int
    embedding: list[float] | str


class Embeddings(Struct):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage


class ModelResponse(Struct):
    """OpenAI's Response object."""

    id: str
    object: Literal["response"]
    model: str
    status: Literal["completed", "incomplete"]
    output: list[Json]
    usage: TranslatedUsage


class ModelMessage(Struct):
    """Anthropic's Message object."""

    id: str
    type: Literal["message"]
    model: str
    content: list[Json]
    stop_reason: str
    usage: TranslatedUsage


class TokenCount(Struct):
    input_tokens: int


class Price(Struct):
    """For a million tokens."""

    currency: str
    input: float
    cached: float
    output: float
    input_nano: int
    cached_nano: int
    output_nano: int


class Model(Struct):
    """`pricing` is in US dollars for a million tokens, where the box knows the rate."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: str | None
    version: str
    task: Literal["generation", "embedding"]
    context_length: int
    max_output_tokens: int
    capabilities: list[Literal["tools", "schemas", "reasoning", "images"]]
    disabled: bool
    sunset: datetime | None
    simulated: bool
    price: Price | None
    pricing: dict[Literal["input", "output"], float] | UnsetType = UNSET


class Catalog(Struct):
    name: str
    contact: str | None
    data: list[Model]


class Key(Struct):
    id: str
    name: str | None
    scopes: list[str]
    models: list[str] | None
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None
    limit_nano: int | None
    limit_reset: Literal["monthly"] | None


class KeyStanding(Key):
    limit_remaining_nano: int | None
    usage_nano: int
    usage_daily_nano: int
    usage_weekly_nano: int
    usage_monthly_nano: int


class ChangedKey(Struct):
    data: Key
    in_force: bool


class MadeKey(ChangedKey):
    key: str


class Credits(Struct):
    currency: str
    total_credits_nano: int
    total_usage_nano: int
    balance_nano: int
    arrears_nano: int
    credit_line_nano: int
    available_nano: int


class Generation(Struct):
    id: str
    model: str
    created_at: datetime
    total_cost_nano: int
    tokens_prompt: int
    tokens_completion: int
    native_tokens_cached: int
    estimated: bool
    outcome: str


class UsageRow(Charge):
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    day: date | UnsetType = UNSET
    model: str | UnsetType = UNSET
    key_id: str | UnsetType = UNSET


class UsageRows(Struct):
    data: list[UsageRow]
    start: date
    end: date
    scope: Literal["key", "tenant"]


class Score(Struct):
    id: str
    score: float
    counted: bool


class File(Struct):
    id: str
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str


class DeletedFile(Struct):
    id: str
    deleted: bool


class Batch(Struct):
    id: str
    object: Literal["batch"]
    endpoint: str
    input_file_id: str
    status: str
    created_at: int
    request_counts: dict[Literal["total", "completed", "failed"], int]
    usage: TranslatedUsage
    output_file_id: str | UnsetType = UNSET
    error_file_id: str | UnsetType = UNSET
