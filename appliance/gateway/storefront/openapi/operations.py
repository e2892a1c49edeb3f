"""Every route of the gateway, with what it takes and gives."""

from collections.abc import Mapping
from datetime import date
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import UNSET, Meta, Struct, UnsetType, field

from appliance.gateway.batch_routes import BatchOrder
from appliance.gateway.feedback_routes import Feedback
from appliance.gateway.key_routes import NewKey
from appliance.gateway.storefront.marketplace_routes import BillingAnswer, BillingQuestion
from appliance.gateway.storefront.openapi import answers as a
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.messages.request import TO_ANSWER, TO_COUNT
from appliance.protocol.requests import READERS
from appliance.protocol.responses.request import READER

JSON, FORM, EVENTS = "application/json", "multipart/form-data", "text/event-stream"


class Operation(NamedTuple):
    summary: str
    # A msgspec type, or the media type of an answer that is not JSON.
    answer: Any
    # A msgspec type, or a `FieldReader`.
    body: Any = None
    query: Mapping[str, Any] = {}
    key: Literal["required", "optional", "none"] = "required"
    status: int = 200
    streams: bool = False
    body_type: str = JSON
    required_query: tuple[str, ...] = ()


class Upload(Struct, forbid_unknown_fields=True):
    file: Annotated[str, Meta(extra_json_schema={"format": "binary"})]
    purpose: Literal["batch"]
    anchor: Literal["created_at"] | UnsetType = field(default=UNSET, name="expires_after[anchor]")
    seconds: int | UnsetType = field(default=UNSET, name="expires_after[seconds]")


_PAGING = {"limit": Annotated[int, Meta(ge=1)], "after": str, "order": Literal["asc", "desc"]}
_GROUPS = Annotated[str, Meta(pattern="^(day|model|key)(,(day|model|key))*$")]

# By tag, and then by method and path.
OPERATIONS: dict[str, dict[str, Operation]] = {
    "Inference": {
        "POST /v1/chat/completions": Operation(
            "Continue a chat", a.ChatCompletion, READERS[Endpoint.CHAT], streams=True
        ),
        "POST /v1/completions": Operation(
            "Continue a text, or a list of them", a.Completion, READERS[Endpoint.TEXT], streams=True
        ),
        "POST /v1/embeddings": Operation("Embed texts", a.Embeddings, READERS[Endpoint.EMBED]),
        "POST /v1/responses": Operation(
            "Answer in the form of OpenAI's Responses", a.ModelResponse, READER, streams=True
        ),
        "POST /v1/responses/input_tokens": Operation(
            "Count a response's input, free of charge", a.TokenCount, READER
        ),
        "POST /v1/messages": Operation(
            "Answer in the form of Anthropic's Messages", a.ModelMessage, TO_ANSWER, streams=True
        ),
        "POST /v1/messages/count_tokens": Operation(
            "Count a message's input, free of charge", a.TokenCount, TO_COUNT
        ),
    },
    "Models": {
        "GET /v1/models": Operation(
            "List this key's models and prices", a.wrapped("Models", list[a.Model])
        ),
        "GET /v1/models/{name}": Operation("Show one model", a.Model),
        "GET /v1/catalog": Operation("List the models for everyone", a.Catalog, key="none"),
    },
    "Account": {
        "GET /v1/key": Operation(
            "Show this key's terms and spending", a.wrapped("KeyStandingData", a.KeyStanding)
        ),
        "GET /v1/credits": Operation("Show the balance", a.wrapped("CreditsData", a.Credits)),
        "GET /v1/generation": Operation(
            "Show one request's cost",
            a.wrapped("GenerationData", a.Generation),
            query={"id": str},
            required_query=("id",),
        ),
        "GET /v1/usage": Operation(
            "Sum usage by day, model or key",
            a.UsageRows,
            query={"start": date, "end": date, "group_by": _GROUPS},
        ),
        "POST /v1/feedback": Operation(
            "Score an answer", a.wrapped("ScoreData", a.Score), Feedback
        ),
        "GET /v1/keys": Operation(
            "List keys (scope manage)", a.page("KeyPage", list[a.Key]), query={"after": str}
        ),
        "POST /v1/keys": Operation("Make a key (scope manage)", a.MadeKey, NewKey, status=201),
        "DELETE /v1/keys/{key_id}": Operation("Revoke a key (scope manage)", a.ChangedKey),
    },
    "Batches": {
        "POST /v1/files": Operation("Upload a batch's lines", a.File, Upload, body_type=FORM),
        "GET /v1/files": Operation(
            "List files", a.page("FilePage", list[a.File]), query=_PAGING | {"purpose": str}
        ),
        "GET /v1/files/{file_id}": Operation("Show a file", a.File),
        "GET /v1/files/{file_id}/content": Operation("Download a file", "application/octet-stream"),
        "DELETE /v1/files/{file_id}": Operation("Delete a file", a.DeletedFile),
        "POST /v1/batches": Operation("Start a batch", a.Batch, BatchOrder),
        "GET /v1/batches": Operation(
            "List batches", a.page("BatchPage", list[a.Batch]), query=_PAGING
        ),
        "GET /v1/batches/{batch_id}": Operation("Show a batch", a.Batch),
        "POST /v1/batches/{batch_id}/cancel": Operation("Cancel a batch", a.Batch),
    },
    "Marketplaces": {
        "GET /v1/openrouter/models": Operation(
            "List models in OpenRouter's provider schema 2.4",
            a.wrapped("OpenRouterModels", list[a.Json]),
            key="optional",
        ),
        "POST /v1/huggingface/billing": Operation(
            "Price settled requests by their Inference-Id", BillingAnswer, BillingQuestion
        ),
    },
    "Server": {
        "GET /health/live": Operation("Tell that the gateway runs", a.Health, key="none"),
        "GET /health/ready": Operation("Tell that a pool can serve", a.Health, key="none"),
        "GET /openapi.json": Operation("Give this document", a.Json, key="none"),
        "GET /v1/openapi.json": Operation("Give this document", a.Json, key="none"),
        "GET /": Operation("Give the page for tenants, unless it is off", "*/*", key="none"),
        "GET /page/{name}": Operation("Give one of the page's files", "*/*", key="none"),
    },
}
