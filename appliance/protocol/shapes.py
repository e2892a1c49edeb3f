"""The nested parts of a request. Decoding drops unknown keys, and encoding drops nulls."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

Name = Annotated[str, Meta(min_length=1, max_length=256)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_INLINE_IMAGE = re.compile(r"data:image/(?:png|jpeg|jpg|webp|gif);base64,[A-Za-z0-9+/]")


class TextPart(Struct, tag="text", tag_field="type"):
    text: str


class RefusalPart(Struct, tag="refusal", tag_field="type"):
    refusal: str


class ImageUrl(Struct):
    url: str

    @property
    def is_inline(self) -> bool:
        """Anything else would have the engine fetch it."""
        return _INLINE_IMAGE.match(self.url) is not None


class ImagePart(Struct, tag="image_url", tag_field="type"):
    image_url: ImageUrl | str

    def __post_init__(self) -> None:
        if isinstance(self.image_url, str):
            self.image_url = ImageUrl(self.image_url)


class AudioPart(Struct, tag="input_audio", tag_field="type"):
    pass


class FilePart(Struct, tag="file", tag_field="type"):
    pass


class FunctionCall(Struct):
    name: Name
    arguments: str


class ToolCall(Struct, kw_only=True):
    id: str
    type: Literal["function"] | None = None
    function: FunctionCall

    def __post_init__(self) -> None:
        self.type = "function"


class Message(Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | RefusalPart | ImagePart | AudioPart | FilePart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    # Asks the model to go on with this message. It is never passed on.
    prefix: bool | None = None

    def __post_init__(self) -> None:
        if self.content is None and self.role != "assistant":
            raise ValueError("Object missing required field `content`")
        if self.tool_call_id is None and self.role == "tool":
            raise ValueError("Object missing required field `tool_call_id`")
        self.tool_calls = self.tool_calls or None
        self.reasoning, self.reasoning_content = self.reasoning or self.reasoning_content, None


class Function(Struct, omit_defaults=True):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


class FunctionName(Struct):
    name: Name


class NamedTool(Struct, tag="function", tag_field="type"):
    function: FunctionName


class Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class AllowedTools(Struct, tag="allowed_tools", tag_field="type"):
    allowed_tools: Allowed


class Reasoning(Struct):
    effort: Effort | None = None
    enabled: bool | None = None
    # Neither can be honoured.
    max_tokens: int | None = None
    exclude: bool | None = None


class JsonSchema(Struct, omit_defaults=True):
    name: Name
    schema: dict[str, Any] = field(default_factory=lambda: {"type": "object"})
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    # Where huggingface_hub puts the schema.
    value: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.type == "json_object" and self.value is not None:
            self.type, self.json_schema = "json_schema", JsonSchema("response", self.value)
        self.value = None
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("Object missing required field `json_schema`")


class StreamOptions(Struct):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None
