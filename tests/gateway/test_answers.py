"""What an unmodified OpenAI client gets, and is charged. The same tests run on real vLLM."""

import json
import os
import signal
import uuid
from contextlib import contextmanager

import openai
import pytest

from tests.support.box import events
from tests.support.waiting import wait_for
from tests.support.watching import (
    engine_metric,
    only_record,
    price_of,
    raw_request,
    wait_until_running,
)

HELLO = [{"role": "user", "content": "Say hello."}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "enum": ["Oslo"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


@pytest.fixture(params=["box", pytest.param("real_box", marks=pytest.mark.vllm)])
def served(request):
    return request.getfixturevalue(request.param)


@contextmanager
def first_token_held_back(box):
    if box.model == "sim-chat":
        box.inject(first_token_delay=600)
        yield
        return
    [core] = [pid for pid, title in box.processes().items() if "EngineCore" in title]
    os.kill(core, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(core, signal.SIGCONT)


def counters(box):
    return [engine_metric(box, f"{side}_tokens_total") for side in ("prompt", "generation")]


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("chat", [True, False])
def test_the_balance_drops_by_the_price_of_the_engine_s_counts(served, chat, stream, n):
    tenant = served.tenant("1")
    client, (_, generated) = tenant.openai(), counters(served)
    ask = {"model": served.model, "max_tokens": 5, "n": n, "seed": 1, "stream": stream}
    if stream:
        ask["stream_options"] = {"include_usage": True}
    if chat:
        raw = client.chat.completions.with_raw_response.create(messages=HELLO, **ask)
    else:
        raw = client.completions.with_raw_response.create(prompt="Once upon a", **ask)
    parts = list(raw.parse()) if stream else [raw.parse()]
    choices = [choice for part in parts for choice in part.choices]
    assert sorted(choice.index for choice in choices if choice.finish_reason) == [*range(n)]
    assert any((c.delta if stream else c.message).content if chat else c.text for c in choices)

    # A client that saw the end has been billed, so there is nothing to wait for.
    [record], usage = tenant.records(), parts[-1].usage
    assert record["id"] == raw.headers["x-request-id"] == parts[0].id.partition("-")[2]
    assert uuid.UUID(record["id"]).version == 7
    assert (record["outcome"], record["estimated"]) == ("completed", 0)
    assert (usage.prompt_tokens, usage.completion_tokens) == (
        record["prompt_tokens"],
        record["completion_tokens"],
    )
    assert usage.completion_tokens == counters(served)[1] - generated
    assert usage.cost_nano == record["cost_nano"] == price_of(record) > 0
    assert usage.cost == usage.cost_nano / 10**9
    account = tenant.account()
    assert (account["balance_nano"], account["held_nano"]) == (10**9 - record["cost_nano"], 0)


CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"a": 1}'}}
PARTS = [{"type": "text", "text": "Héllo 世界"}, {"type": "text", "text": "and more"}]


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": HELLO},
        {
            "messages": [
                {"role": "developer", "content": "Be brief."},
                {"role": "user", "content": PARTS},
            ]
        },
        {
            "tools": [WEATHER],
            "messages": [
                *HELLO,
                {"role": "assistant", "content": None, "tool_calls": [CALL]},
                {"role": "tool", "tool_call_id": "c1", "content": "Cold."},
            ],
        },
    ],
    ids=["plain", "parts", "tools"],
)
def test_our_prompt_count_is_the_engine_s(served, fields):
    prompted, _ = counters(served)
    answer = served.tenant().chat(max_tokens=1, **fields)
    engine_count = answer.json()["usage"]["prompt_tokens"]
    assert engine_count == counters(served)[0] - prompted
    refused = served.tenant(max_context=2).chat(**fields).json()["error"]
    assert refused["code"] == "context_length_exceeded"
    assert refused["message"] == (
        "This model's maximum context length is 2 tokens; "
        f"prompt is too long: {engine_count} tokens > 2 maximum"
    )


def test_a_prompt_is_cached_for_its_key_and_for_no_other(served):
    tenant, prompt = served.tenant(), "Tell me about the green river. " * 40

    def cached(asker):
        usage = asker.chat(prompt, max_tokens=1).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached(tenant) == 0
    assert cached(tenant) > 200
    assert cached(tenant.another_key()) == cached(served.tenant()) == 0
    first, second, _ = tenant.records()
    assert second["cost_nano"] == price_of(second) < first["cost_nano"]


def test_a_list_of_prompts(served):
    tenant = served.tenant()
    prompts = ["Once upon a", "The capital city of France is"]
    answer = tenant.openai().completions.create(
        model=served.model, prompt=prompts, n=2, max_tokens=2
    )
    assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
    assert answer.usage.cost_nano == price_of(only_record(tenant))


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_the_engine_refuses_is_a_free_400_that_quotes_nothing(served, stream):
    tenant = served.tenant()
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "SECRET"}}}
    with pytest.raises(openai.BadRequestError) as raised:
        tenant.openai().chat.completions.create(
            model=served.model, messages=HELLO, response_format=schema, stream=stream
        )
    assert raised.value.param == "response_format"
    assert "SECRET" not in raised.value.response.text
    assert only_record(tenant)["cost_nano"] == 0
    assert not any(b"SECRET" in log.read_bytes() for log in served.home.logs.iterdir())


def test_frames_hold_only_public_fields_and_usage_only_when_asked(served):
    with served.tenant().stream() as response:
        *chunks, last = events(response)
    assert last == "[DONE]"
    assert {key for chunk in chunks for key in chunk} == {
        "id",
        "object",
        "created",
        "model",
        "choices",
    }
    assert {key for chunk in chunks for key in chunk["choices"][0]} == {
        "index",
        "delta",
        "logprobs",
        "finish_reason",
    }
    with served.tenant(always_usage=True).stream() as response:
        assert [*events(response)][-2]["usage"]["completion_tokens"]


def test_leaving_before_the_first_token_bills_the_prompt_and_frees_the_engine(served):
    tenant, penniless = served.tenant(), served.tenant("0")
    body = json.dumps(tenant.body(stream=True, max_tokens=200)).encode()
    with first_token_held_back(served):
        with raw_request(tenant, body):
            dispatched = "SELECT * FROM open_requests WHERE key_id = ? AND engine_id"
            [held] = wait_for(lambda: served.query(dispatched, tenant.key_id), "its dispatch")
            if served.model == "sim-chat":
                wait_until_running(served, 1)
            # A frozen core moves no gauge. The desk answers these after that dispatch.
            assert [penniless.chat().status_code for _ in range(5)] == [402] * 5
        wait_for(tenant.records, "it to settle")
    record = only_record(tenant)
    assert (record["outcome"], record["estimated"]) == ("client_left", 1)
    assert (record["prompt_tokens"], record["completion_tokens"]) == (
        held["counted_prompt_tokens"],
        0,
    )
    assert record["cost_nano"] == price_of(record) > 0
    wait_until_running(served, 0)


def test_leaving_in_mid_stream_bills_the_output_so_far_and_frees_the_engine(served):
    tenant = served.tenant()
    if served.model == "sim-chat":
        served.inject(tokens_per_second=20)
    _, generated = counters(served)
    with tenant.stream(max_tokens=1500, logit_bias={"300": 100}) as response:
        assert response.status_code == 200
        frames = events(response)
        for _ in range(4):
            next(frames)
    record = only_record(tenant)
    wait_until_running(served, 0)
    assert record["outcome"] == "client_left"
    assert 3 <= record["completion_tokens"] <= counters(served)[1] - generated < 1500
    assert record["cost_nano"] == price_of(record)


def test_models_are_listed_and_found_by_their_whole_name(served):
    client = served.tenant().openai()
    assert [model.id for model in client.models.list()] == served.welcome["models"]
    card = client.models.retrieve(served.model)
    assert (card.id, card.simulated) == (served.model, served.model == "sim-chat")
    assert served.tenant().get(f"/v1/models/{served.model}").json()["id"] == served.model
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("some/other")
