"""Reads token counts off an engine's stream."""

from msgspec import Struct

from appliance.protocol.chunks import AnyChunk, BrokenStream, Usage

_ENDINGS = frozenset({"stop", "length", "tool_calls", "content_filter", "function_call"})
_LARGEST = 2**62


class Counts(Struct, frozen=True, array_like=True, gc=False):
    """None where the engine has not said. `prompt` includes `cached`."""

    prompt: int | None = None
    cached: int | None = None
    completion: int = 0


class Meter:
    """Running counts are per choice, and each names only its own prompt. The last chunk sums."""

    __slots__ = (
        "_cached",
        "_final",
        "_n",
        "_outputs",
        "_prompts",
        "_unfinished",
        "begun",
        "finish_reason",
        "output",
    )

    def __init__(self, prompts: int, n: int) -> None:
        self._n = n
        self._prompts: list[int | None] = [None] * prompts
        self._outputs = [0] * (prompts * n)
        self._unfinished = set(range(prompts * n))
        self._cached: int | None = None
        self._final: Usage | None = None
        self.begun = False
        self.output = 0
        self.finish_reason: str | None = None

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def unfinished_choice(self) -> int | None:
        return min(self._unfinished, default=None)

    @property
    def reasoning_tokens(self) -> int | None:
        details = self._final and self._final.completion_tokens_details
        return details.reasoning_tokens if details else None

    def note(self, chunk: AnyChunk) -> None:
        self.begun = True
        usage = chunk.usage
        if usage is not None and usage.prompt_tokens_details is not None:
            self._cached = usage.prompt_tokens_details.cached_tokens
        if not chunk.choices:
            if usage is not None:
                self._final, self.output = usage, usage.completion_tokens
            return
        for choice in chunk.choices:
            index = choice.index
            if not 0 <= index < len(self._outputs):
                raise BrokenStream
            so_far = self._outputs[index]
            if usage is None:
                count = so_far + 1
            else:
                count = usage.completion_tokens
                self._prompts[index // self._n] = usage.prompt_tokens
            self._outputs[index] = count
            self.output += count - so_far
            if choice.finish_reason is not None:
                # No client takes `abort` for a failure, so it must not reach one as an ending.
                if choice.finish_reason not in _ENDINGS:
                    raise BrokenStream
                self._unfinished.discard(index)
                self.finish_reason = choice.finish_reason

    def note_plain(self, prompt_tokens: int, output: int) -> None:
        """Of an answer that has one choice, and has begun."""
        self._prompts[0] = prompt_tokens
        self.output = self._outputs[0] = output

    def counts(self, output: int | None = None) -> Counts:
        """`output` replaces the output counted so far."""
        prompt, cached = None, self._cached
        if self._final is not None:
            prompt, cached = self._final.prompt_tokens, cached or 0
        elif len(self._prompts) == 1:
            prompt = self._prompts[0]
        elif None not in self._prompts:
            prompt = sum(count or 0 for count in self._prompts)
        if len(self._prompts) > 1:
            # vLLM reports one prompt's cached tokens for the whole list.
            cached = 0
        return Counts(
            None if prompt is None else _bounded(prompt),
            None if cached is None else _bounded(cached),
            _bounded(self.output if output is None else output),
        )


def _bounded(count: int) -> int:
    """An absurd count stays absurd, and still fits the message that reports it to the desk."""
    return count if 0 <= count < _LARGEST else max(-_LARGEST, min(count, _LARGEST))
