"""Chat and completions in full, against OpenAI's spec and against the engine's own answers."""

import json

import pytest

from tests.support.box import events
from tests.support.dialects import ONE_CITY
from tests.support.engine_client import EngineClient, new_salt
from tests.support.openai_spec import assert_valid_answer, assert_valid_events

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": ONE_CITY, "strict": True}}
    for name in ("weather", "clock")
]
ASKING = [{"role": "user", "content": "The weather and the clock in Oslo?"}]
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
SECOND_TURN = [
    *ASKING,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "Cold."},
]
FORCED = {"type": "function", "function": {"name": "clock"}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "place", "schema": ONE_CITY}}
CASES = {
    "plain": (CHAT, {"max_tokens": 6}),
    "stop": (CHAT, {"max_tokens": 12, "stop": ["e"]}),
    "logprobs": (CHAT, {"max_tokens": 3, "logprobs": True, "top_logprobs": 2}),
    "schema": (CHAT, {"response_format": SCHEMA}),
    "forced": (CHAT, {"tools": TOOLS, "tool_choice": FORCED}),
    "required": (CHAT, {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}),
    "second-turn": (CHAT, {"tools": TOOLS, "messages": SECOND_TURN, "max_tokens": 6}),
    "prompts": (TEXT, {"prompt": ["Once upon a", "The end of the"], "max_tokens": 4}),
    "text-logprobs": (TEXT, {"prompt": "Once upon a", "max_tokens": 3, "logprobs": 1}),
}
SIMULATED_ONLY = {
    "parallel": (CHAT, {"tools": TOOLS, "max_tokens": 200}),
    "reasoning": (CHAT, {"reasoning_effort": "low"}),
}


def body_of(box, path, fields):
    asked = {"messages": ASKING} if path == CHAT else {}
    return {"model": box.model, "max_tokens": 64, "temperature": 0, **asked, **fields}


def essence(answer):
    """Ids are random, and vLLM has both "" and null for the content of a call."""
    choices = []
    for choice in answer["choices"]:
        message, logprobs = choice.get("message", {}), choice["logprobs"] or {}
        choices.append(
            {
                "text": message.get("content") or choice.get("text"),
                "reasoning": message.get("reasoning"),
                "calls": [call["function"] for call in message.get("tool_calls") or ()],
                "tokens": logprobs.get("tokens")
                or [t["token"] for t in logprobs.get("content", ())],
                "finish_reason": choice["finish_reason"],
            }
        )
    return choices, [
        answer["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")
    ]


@pytest.mark.parametrize(
    ("served", "case"),
    [
        *(("box", case) for case in CASES | SIMULATED_ONLY),
        *(pytest.param("real_box", case, marks=pytest.mark.vllm) for case in CASES),
    ],
)
def test_a_folded_answer_equals_the_engine_s_own_and_both_modes_fit_the_spec(request, served, case):
    box = request.getfixturevalue(served)
    path, fields = (CASES | SIMULATED_ONLY)[case]
    body, tenant = body_of(box, path, fields), box.tenant()
    with EngineClient(box.engine_socket(), None).http as http:
        name = http.get("/v1/models").json()["data"][0]["id"]
        own = http.post(path, json=body | {"model": name, "cache_salt": new_salt()}).json()
    ours = tenant.post(path, body).json()
    assert essence(ours) == essence(own)
    assert bool(essence(ours)[0][0]["calls"]) == (case in ("forced", "required", "parallel"))
    assert_valid_answer(path, ours)
    streamed = tenant.post(path, body | {"stream": True, "stream_options": {"include_usage": True}})
    assert [*events(streamed)][-1] == "[DONE]"
    assert_valid_events(path, events(streamed))


def test_reasoning_comes_out_is_counted_and_goes_back_in(box):
    tenant = box.tenant()
    answer = tenant.chat(reasoning_effort="high", max_tokens=60).json()
    message = answer["choices"][0]["message"]
    assert answer["usage"]["completion_tokens_details"]["reasoning_tokens"] == 24
    box.inject(record_requests=True)
    for key in ("reasoning", "reasoning_content"):
        thought = f"{key}: {message['reasoning']}"
        turn = {"role": "assistant", "content": message["content"], key: thought}
        assert tenant.chat(messages=[*ASKING, turn, *ASKING]).is_success
        [seen] = [r.body for r in box.received() if thought in json.dumps(r.body)]
        assert seen["messages"][1]["reasoning"] == thought


def test_each_prompt_of_a_list_gets_n_choices(box):
    body = {"model": box.model, "prompt": ["One", "Two", "Three"], "n": 2, "max_tokens": 5}
    answer = box.tenant().post(TEXT, body).json()
    assert [choice["index"] for choice in answer["choices"]] == [*range(6)]
    assert answer["usage"]["completion_tokens"] == 30
    assert_valid_answer(TEXT, answer)
