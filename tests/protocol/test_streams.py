"""Reading, metering and folding what real vLLM sent."""

import json
import random

import msgspec
import pytest

from appliance.protocol.chunks import BrokenStream, ChunkReader
from appliance.protocol.envelope import Envelope
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.folding import Folder
from appliance.protocol.meter import Counts, Meter
from tests.support.shared_data import shared

INTERNAL = ("token_ids", "stop_reason", "fingerprint", "kv_transfer", "weight_versions", "usage")


def replay(name):
    """The request, its endpoint, and its chunks, read in random pieces."""
    head, _, body = shared(f"vllm-captures/{name}.request").read_bytes().partition(b"\r\n\r\n")
    endpoint = Endpoint(head.split()[1].decode())
    lines = shared(f"vllm-captures/{name}.response").read_bytes().split(b"\n")
    data = b"".join(line + b"\n\n" for line in lines if line.startswith(b"data:"))
    reader, chunks, pick = ChunkReader(endpoint), [], random.Random(0)
    while data:
        cut = pick.randint(1, 200)
        chunks, data = chunks + reader.feed(data[:cut]), data[cut:]
    assert reader.done
    return json.loads(body), endpoint, chunks


def chat(*frames):
    return ChunkReader(Endpoint.CHAT).feed(
        b"".join(b"data: %b\n\n" % json.dumps(f).encode() for f in frames)
    )


def delta(finish_reason=None, index=0, logprobs=None, **fields):
    choice = {"index": index, "delta": fields, "finish_reason": finish_reason, "logprobs": logprobs}
    return {"choices": [choice]}


@pytest.mark.parametrize(
    "name",
    [
        "chat-stream-usage",
        "chat-stream-n2",
        "chat-stream-eos",
        "chat-stream-stop-string",
        "chat-stream-tool-call",
        "completion-stream-usage",
        "completion-stream-prompt-list-n2",
    ],
)
def test_running_counts_add_up_to_the_closing_ones_and_no_internal_field_goes_on(name):
    request, endpoint, (*running, closing) = replay(name)
    prompt = request.get("prompt")
    meter = Meter(len(prompt) if isinstance(prompt, list) else 1, request.get("n", 1))
    envelope = Envelope(endpoint, "id", "model", 0, stream=True)
    for chunk in running:
        meter.note(chunk)
        assert not any(field.encode() in envelope.frame(chunk.choices) for field in INTERNAL)
    assert meter.finished
    assert meter.counts().prompt == closing.usage.prompt_tokens
    assert meter.counts().completion == closing.usage.completion_tokens


def test_a_list_of_prompts_gets_no_cache_discount():
    usage = {"prompt_tokens": 64, "completion_tokens": 2}
    [closing] = chat({"usage": {**usage, "prompt_tokens_details": {"cached_tokens": 16}}})
    for prompts, cached in ((1, 16), (2, 0)):
        meter = Meter(prompts, 1)
        meter.note(closing)
        assert meter.counts() == Counts(64, cached, 2)


@pytest.mark.parametrize("frame", [delta("abort"), delta(index=1), delta(index=-1)])
def test_an_abort_or_a_stray_choice_is_a_broken_stream(frame):
    with pytest.raises(BrokenStream):
        Meter(1, 1).note(chat(frame)[0])


def test_folding_keeps_choices_calls_reasoning_and_logprobs_apart():
    call = {"index": 0, "id": "c", "function": {"name": "f"}}
    folder = Folder(Endpoint.CHAT)
    for chunk in chat(
        delta(index=1, content="He", logprobs={"content": [1]}),
        delta(reasoning="Hm"),
        delta(tool_calls=[call]),
        delta(tool_calls=[{"index": 0, "function": {"arguments": "{"}}]),
        delta("tool_calls", tool_calls=[{"index": 0, "function": {"arguments": "}"}}]),
        delta("length", index=1, content="llo", logprobs={"content": [2]}),
    ):
        folder.add(chunk)
    first, second = json.loads(msgspec.json.encode(folder.choices()))
    assert first["message"] == {
        "role": "assistant",
        "content": None,
        "refusal": None,
        "reasoning": "Hm",
        "reasoning_content": "Hm",
        "tool_calls": [
            {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
        ],
    }
    assert second["message"]["content"] == "Hello"
    assert second["logprobs"] == {"content": [1, 2], "refusal": None}
    assert [first["finish_reason"], second["finish_reason"]] == ["tool_calls", "length"]
