"""Joins choices that follow each other in a stream, where that loses nothing."""

from collections.abc import Iterable

from appliance.protocol.chunks import AnyChoice, AnyChunk, ChatChoice, Delta, TextChoice


def join_text(batch: list[AnyChunk]) -> list[AnyChunk]:
    """Neighbours become one chunk, with the later one's running counts."""
    joined = [last := batch[0]]
    for chunk in batch[1:]:
        if (
            len(chunk.choices) == len(last.choices) == 1
            and chunk.error is last.error is None
            and chunk.usage is not None
            and last.usage is not None
            and last.usage.prompt_tokens_details is None
            and (old := last.choices[0]).index == (new := chunk.choices[0]).index
            and _join(old, new)
        ):
            last.usage = chunk.usage
        else:
            joined.append(last := chunk)
    return joined


def merge(choices: Iterable[AnyChoice]) -> list[AnyChoice]:
    """The first choice of each run is changed in place."""
    merged: list[AnyChoice] = []
    latest: dict[int, AnyChoice] = {}
    for choice in choices:
        last = latest.get(choice.index)
        if last is None or not _join(last, choice):
            merged.append(choice)
            latest[choice.index] = choice
    return merged


def has_output(choice: AnyChoice) -> bool:
    if isinstance(choice, TextChoice):
        return bool(choice.text)
    return bool(choice.delta.content or choice.delta.reasoning or choice.delta.tool_calls)


def take_ending(choice: AnyChoice) -> AnyChoice:
    """Moves its `finish_reason` to a new choice, which is to follow it."""
    reason, choice.finish_reason = choice.finish_reason, None
    if isinstance(choice, TextChoice):
        return TextChoice(choice.index, "", finish_reason=reason)
    return ChatChoice(choice.index, Delta(), finish_reason=reason)


def _join(last: AnyChoice, choice: AnyChoice) -> bool:
    if last.logprobs or choice.logprobs or last.finish_reason or choice.finish_reason:
        return False
    if type(last) is TextChoice and type(choice) is TextChoice:
        last.text += choice.text
        return True
    assert type(last) is ChatChoice
    assert type(choice) is ChatChoice
    old, new = last.delta, choice.delta
    if old.tool_calls or new.tool_calls:
        return not (new.content or new.reasoning) and _join_call(last, choice)
    if new.reasoning:
        if old.content or new.content:
            return False
        old.reasoning = (old.reasoning or "") + new.reasoning
    elif new.content:
        if old.reasoning:
            return False
        old.content = (old.content or "") + new.content
    return True


def _join_call(last: ChatChoice, choice: ChatChoice) -> bool:
    """Only more arguments of the same call."""
    earlier, later = last.delta.tool_calls, choice.delta.tool_calls
    if not (earlier and later) or len(later) > 1:
        return False
    old, new = earlier[-1], later[0]
    if old.index != new.index or new.id or not (old.function and new.function) or new.function.name:
        return False
    old.function.arguments = (old.function.arguments or "") + (new.function.arguments or "")
    return True
