"""Responses and Messages say what chat says, on the simulator and on real vLLM."""

import json

import pytest

from tests.support.dialects import ONE_CITY, anthropic_of
from tests.support.openai_spec import assert_valid_answer, assert_valid_events

SYSTEM = "You are a careful assistant who answers every question in one short, plain line."
HELLO = [{"role": "user", "content": "What is the capital of Norway?"}]


@pytest.fixture(params=["box", pytest.param("real_box", marks=pytest.mark.vllm)])
def served(request):
    return request.getfixturevalue(request.param)


def as_chat(box, **fields):
    """By a tenant of its own, whose cache is as cold."""
    messages = [{"role": "system", "content": SYSTEM}, *HELLO]
    answer = box.tenant().chat(messages=messages, temperature=0, max_tokens=8, **fields).json()
    usage = answer["usage"]
    text = answer["choices"][0]["message"]["content"]
    return text, usage["prompt_tokens"], usage["completion_tokens"]


def test_a_response_and_the_one_that_follows_it(served):
    client = served.tenant().openai()
    ask = {"model": served.model, "instructions": SYSTEM, "temperature": 0, "max_output_tokens": 8}
    first = client.responses.create(input=HELLO, **ask)
    assert (first.output_text, first.usage.input_tokens, first.usage.output_tokens) == as_chat(
        served
    )
    assert_valid_answer("/v1/responses", first.to_dict())

    more = {"input": "And of France?", "previous_response_id": first.id}
    events = [event.to_dict() for event in client.responses.create(stream=True, **more, **ask)]
    assert_valid_events("/v1/responses", events)
    usage = events[-1]["response"]["usage"]
    assert (
        usage["input_tokens"]
        == client.responses.input_tokens.count(
            model=served.model, instructions=SYSTEM, **more
        ).input_tokens
        > first.usage.total_tokens
    )
    assert usage["input_tokens_details"]["cached_tokens"] >= 16


def test_a_response_with_a_schema_and_logprobs(served):
    wanted = {"format": {"type": "json_schema", "name": "place", "schema": ONE_CITY}}
    ask = {"model": served.model, "input": HELLO, "max_output_tokens": 40, "temperature": 0}
    responses = served.tenant().openai().responses
    events = [
        e.to_dict() for e in responses.create(stream=True, text=wanted, top_logprobs=2, **ask)
    ]
    assert_valid_events("/v1/responses", events)
    [part] = events[-1]["response"]["output"][0]["content"]
    assert json.loads(part["text"]) == {"city": "Oslo"}
    assert "".join(entry["token"] for entry in part["logprobs"]).startswith(part["text"])
    assert {len(entry["top_logprobs"]) for entry in part["logprobs"]} == {2}


def test_a_message_its_count_and_its_cache_under_a_changing_attribution_line(served):
    client = anthropic_of(served.tenant())

    def ask(turn):
        line = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={turn};"}
        rules = {"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}
        return {"model": served.model, "system": [line, rules], "messages": HELLO}

    first = client.messages.create(**ask("a1"), max_tokens=8, extra_body={"temperature": 0})
    usage = first.usage
    assert (first.content[0].text, usage.input_tokens, usage.output_tokens) == as_chat(served)
    assert client.messages.count_tokens(**ask("b22")).input_tokens == usage.input_tokens
    with client.messages.stream(**ask("c333"), max_tokens=2) as stream:
        again = stream.get_final_message()
    assert again.stop_reason == "max_tokens"
    assert again.usage.cache_read_input_tokens == (usage.input_tokens - 1) // 16 * 16 > 0
    assert again.usage.input_tokens + again.usage.cache_read_input_tokens == usage.input_tokens


def test_a_message_names_its_stop_sequence(served):
    text, *_ = as_chat(served)
    word = text.split()[2]
    message = anthropic_of(served.tenant()).messages.create(
        model=served.model,
        system=SYSTEM,
        messages=HELLO,
        max_tokens=8,
        stop_sequences=[f" {word}"],
        extra_body={"temperature": 0},
    )
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", f" {word}")
    assert message.content[0].text == text.partition(f" {word}")[0]
