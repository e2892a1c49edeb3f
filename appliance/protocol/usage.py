"""What a client is told of a settled request."""

import msgspec


class Billed(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """`prompt_tokens` includes `cached_tokens`, and `completion_tokens` the reasoning."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int | None
    cost_nano: int
    # In currency units, digit for digit: it never passes through a float here.
    cost: msgspec.Raw
    # The client's stop string that ended the answer, if one did.
    stop_string: str | None = None

    def as_chat_usage(self) -> dict[str, object]:
        usage: dict[str, object] = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "cost": self.cost,
            "cost_nano": self.cost_nano,
        }
        if self.reasoning_tokens is not None:
            usage["completion_tokens_details"] = {"reasoning_tokens": self.reasoning_tokens}
        return usage
