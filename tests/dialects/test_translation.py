"""Bodies of Responses and Messages, and the chats that they become."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.protocol.errors import ApiError
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.fields import FieldRules
from appliance.protocol.messages.request import MessagesRequest
from appliance.protocol.requests import parse_request
from appliance.protocol.responses.recalling import encoded, history
from appliance.protocol.responses.request import ResponsesRequest
from appliance.protocol.translation.history import Said
from tests.support.dialects import CITY, PIXEL

HI = {"role": "user", "content": "Hi."}
IMAGE_URL = f"data:image/png;base64,{PIXEL}"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}}


def passed(chat_body):
    return parse_request(Endpoint.CHAT, msgspec.json.encode(chat_body)).passed


def responses(**fields):
    """What the engine gets, and what is named as left out."""
    body = json.dumps({"model": "m", "input": "Hi.", **fields}).encode()
    asked = ResponsesRequest(body, FieldRules())
    steps = [item for item in asked.items if item not in asked.references]
    return passed(asked.chat_body(steps)), asked.dropped


def messages(reasons=True, **fields):
    body = json.dumps({"model": "m", "max_tokens": 9, "messages": [HI], **fields}).encode()
    asked = MessagesRequest(body, FieldRules())
    return passed(asked.chat_body(model_reasons=reasons)), asked.dropped


def text(words):
    return {"type": "text", "text": words}


def function(name):
    return {"type": "function", "name": name, "parameters": CITY}


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def test_the_items_of_one_answer_become_one_message():
    chat, dropped = responses(
        instructions="Be brief.",
        input=[
            {"role": "developer", "content": [{"type": "input_text", "text": "And kind."}]},
            HI,
            {"type": "reasoning", "summary": [{"text": "Hm."}], "content": None},
            {"type": "web_search_call", "id": "ws_1", "action": {}},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
            {
                "type": "function_call",
                "call_id": "1",
                "name": "f",
                "arguments": "{}",
                "namespace": "n",
            },
            {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "a\nb"},
            {
                "type": "function_call_output",
                "call_id": "1",
                "output": [{"type": "input_image", "image_url": IMAGE_URL}],
            },
            {"type": "custom_tool_call_output", "call_id": "2", "output": "Done."},
        ],
    )
    calls = [call("1", "n__f", "{}"), call("2", "patch", '{"input":"a\\nb"}')]
    assert chat["messages"] == [
        {"role": "system", "content": [text("Be brief."), text("And kind.")]},
        HI,
        {"role": "assistant", "content": "Looking.", "reasoning": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": ""},
        {"role": "tool", "tool_call_id": "2", "content": "Done."},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE_URL}}]},
    ]
    assert dropped == ["input:web_search_call"]


def test_tools_of_namespaces_never_share_a_name():
    spaces = [{"type": "namespace", "name": n, "tools": [function("f")]} for n in ("a", "a_", "b")]
    choice = {"type": "function", "name": "f", "namespace": "a_"}
    chat, _ = responses(tools=[function("a__f"), *spaces], tool_choice=choice)
    names = [tool["function"]["name"] for tool in chat["tools"]]
    assert (len(set(names)), chat["tool_choice"]["function"]["name"]) == (4, names[2])


def test_allowed_tools_narrow_what_is_shown():
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [function("b")]}
    chat, _ = responses(tools=[function("a"), function("b")], tool_choice=allowed)
    assert ([t["function"]["name"] for t in chat["tools"]], chat["tool_choice"]) == (
        ["b"],
        "required",
    )


def test_options_without_effect_are_named():
    _, dropped = responses(truncation="auto", text={"verbosity": "low"}, context_management=[{}])
    assert sorted(dropped) == ["context_management", "text.verbosity", "truncation"]
    assert (
        responses(truncation="disabled", include=[], client_metadata={"session_id": "1"})[1] == []
    )


def test_reasoning_options_without_effect_are_named():
    _, dropped = responses(reasoning={"generate_summary": "auto", "mode": "pro", "context": "auto"})
    assert dropped == ["reasoning.summary", "reasoning.mode"]


def responses_request(**fields):
    return ResponsesRequest(json.dumps({"model": "m", **fields}).encode(), FieldRules())


def test_an_item_is_named_once_however_its_id_is_spelled():
    ids = [f"msg_{'a' * 40}0", f"rs_{'a' * 40}00"]
    recalled = dict.fromkeys(ids, encoded([Said("assistant", ["Long."])]))
    assert len(history(responses_request(input=[{"id": ids[0]}]), recalled)) == 1
    with pytest.raises(ApiError) as raised:
        history(responses_request(input=[{"id": each} for each in ids]), recalled)
    assert (raised.value.fault.code, raised.value.fault.param) == ("invalid_value", "input[1]")


def test_huge_tools_that_no_model_is_shown_are_not_held_for_the_answer():
    tools = [function("a") | {"description": "x" * 2**21}, function("b")]
    allowed = {"type": "allowed_tools", "tools": [function("b")]}
    asked = responses_request(input="Hi.", tools=tools, tool_choice=allowed)
    assert len(asked.chat_body(asked.items)["tools"]) == 1
    assert len(msgspec.json.encode(asked.settings())) < 1000


def test_warming_the_cache_and_options_of_anthropic_s_own_servers():
    chat, dropped = messages(max_tokens=0, fallbacks="default")
    assert (chat["messages"], dropped) == ([HI], ["fallbacks", "max_tokens"])


def test_system_messages_that_pass_or_only_set_options():
    passing = {"role": "system", "content": "For now.", "clear_at": "next_user_message"}
    effort = {"role": "system", "output_config": {"effort": "low"}}
    chat, dropped = messages(
        messages=[HI, passing, effort, HI | {"role": "assistant"}, HI, passing]
    )
    assert [m["role"] for m in chat["messages"]] == ["user", "assistant", "user", "system"]
    assert dropped == ["messages.output_config"]


def test_a_conversation_of_claude_code():
    use = {"type": "tool_use", "id": "t1", "name": "Read", "input": {"priority": 1}, "caller": None}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": "No file.", "is_error": True}
    chat, dropped = messages(
        system=[text("x-anthropic-billing-header: cch=1;"), text("Code.") | {"cache_control": {}}],
        messages=[
            HI,
            {"role": "system", "content": "Plan first."},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, use]},
            {"role": "user", "content": [text("Go on."), result]},
        ],
        tools=[
            {"name": "Read", "input_schema": CITY, "defer_loading": True},
            {"type": "web_search_20250305", "name": "web_search"},
        ],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        context_management={"edits": []},
    )
    assert chat["messages"] == [
        {"role": "system", "content": "Code."},
        HI,
        {"role": "system", "content": "Plan first."},
        {
            "role": "assistant",
            "reasoning": "Hm.",
            "tool_calls": [call("t1", "Read", '{"priority":1}')],
        },
        {"role": "tool", "tool_call_id": "t1", "content": [text("Error:"), text("No file.")]},
        {"role": "user", "content": "Go on."},
    ]
    assert (len(chat["tools"]), chat["tool_choice"], chat["parallel_tool_calls"]) == (
        1,
        "required",
        False,
    )
    assert dropped == ["context_management", "tools:web_search_20250305"]


@pytest.mark.parametrize(
    ("thinking", "reasons", "effort", "dropped"),
    [
        (None, True, "none", []),
        (None, False, None, []),
        ({"type": "adaptive"}, True, "medium", []),
        ({"type": "adaptive"}, False, None, ["thinking"]),
        ({"type": "enabled", "budget_tokens": 1024}, False, "low", ["thinking.budget_tokens"]),
        ({"type": "enabled", "budget_tokens": 30_000}, True, "high", ["thinking.budget_tokens"]),
    ],
)
def test_thinking(thinking, reasons, effort, dropped):
    chat, named = messages(reasons, thinking=thinking)
    assert (chat.get("reasoning_effort"), named) == (effort, dropped)


def test_an_end_user_is_the_same_on_every_route():
    def body(**fields):
        return json.dumps({"model": "m", **fields}).encode()

    rules = FieldRules()
    chat = parse_request(Endpoint.CHAT, body(messages=[HI], user="ann"))
    message = MessagesRequest(body(messages=[HI], max_tokens=1, metadata={"user_id": "ann"}), rules)
    response = ResponsesRequest(body(input="Hi.", user="ann"), rules)
    assert chat.end_user == message.end_user == response.end_user is not None


def saying(*parts):
    return [{"role": "user", "content": [*parts]}]


SEARCH = {"type": "web_search", "name": "web_search"}
REMOTE = "http://127.0.0.1:9/a.png"
PDF = {"type": "document", "source": {"type": "base64", "data": "JVBE"}}
CROWDED = {"type": "namespace", "name": "n", "tools": [SEARCH] * 2048}
INVALID, UNSUPPORTED = "invalid_value", "unsupported_feature"


@pytest.mark.parametrize(
    ("dialect", "fields", "code", "param"),
    [
        (responses, {"input": []}, INVALID, "input"),
        (responses, {"input": [{"role": "robot"}]}, INVALID, "input[0].role"),
        (responses, {"input": [HI, {"type": "function_call"}]}, INVALID, "input[1]"),
        (responses, {"input": [{"type": "compaction"}]}, UNSUPPORTED, "input[0]"),
        (responses, {"input": saying({"type": "input_file"})}, UNSUPPORTED, "input[0].content[0]"),
        (
            responses,
            {"input": saying({"type": "input_image", "image_url": REMOTE})},
            UNSUPPORTED,
            "input[0].content[0].image_url",
        ),
        (responses, {"tools": [SEARCH], "tool_choice": SEARCH}, UNSUPPORTED, "tool_choice"),
        (responses, {"tools": [SEARCH], "tool_choice": "required"}, UNSUPPORTED, "tool_choice"),
        (responses, {"tool_choice": function("f")}, INVALID, "tool_choice"),
        (responses, {"tools": [CROWDED]}, INVALID, "tools"),
        (responses, {"text": {"format": {"type": "json_schema"}}}, INVALID, "text.format"),
        (responses, {"metadata": "label"}, INVALID, "metadata"),
        (responses, {"background": True}, UNSUPPORTED, "background"),
        (responses, {"conversation": "conv_1"}, "stored_item_not_found", "conversation"),
        (responses, {"prompt": {"id": "pmpt_1"}}, "stored_item_not_found", "prompt"),
        (responses, {"messages": [HI]}, "unknown_field", "messages"),
        (messages, {"messages": [{"role": "user"}]}, INVALID, "messages[0]"),
        (messages, {"max_tokens": None}, INVALID, "max_tokens"),
        (messages, {"messages": [HI, HI | {"role": "assistant"}]}, UNSUPPORTED, "messages"),
        (messages, {"messages": saying(PDF)}, UNSUPPORTED, "messages[0].content[0].source"),
        (
            messages,
            {"messages": saying(IMAGE | {"source": {"type": "url", "url": REMOTE}})},
            UNSUPPORTED,
            "messages[0].content[0].source",
        ),
        (messages, {"messages": saying({"type": "tool_use"})}, INVALID, "messages[0].content[0]"),
        (messages, {"tools": [{"name": "f"}]}, INVALID, "tools[0]"),
        (
            messages,
            {"tools": [SEARCH], "tool_choice": SEARCH | {"type": "tool"}},
            UNSUPPORTED,
            "tool_choice",
        ),
    ],
)
def test_a_refusal_names_the_client_s_own_field(dialect, fields, code, param):
    with pytest.raises(ApiError) as raised:
        dialect(**fields)
    assert (raised.value.fault.code, raised.value.fault.param) == (code, param)
    assert param in raised.value.fault.message


WORDS = st.sampled_from(
    [
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "item_reference",
        "additional_tools",
        "function",
        "custom",
        "namespace",
        "allowed_tools",
        "input_text",
        "input_image",
        "text",
        "image",
        "document",
        "search_result",
        "tool_use",
        "tool_result",
        "thinking",
        "user",
        "assistant",
        "system",
        "content",
        "any",
    ]
)
KEYS = st.sampled_from(
    [
        "role",
        "content",
        "text",
        "name",
        "id",
        "call_id",
        "arguments",
        "input",
        "output",
        "tools",
        "source",
        "data",
        "summary",
        "tool_use_id",
        "input_schema",
        "namespace",
        "format",
    ]
)
ODD = st.recursive(
    st.none() | st.integers(0, 1) | WORDS,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.builds(
            lambda kind, rest: {"type": kind, **rest},
            WORDS | inner,
            st.dictionaries(KEYS, inner, max_size=3),
        )
    ),
    max_leaves=8,
)


@given(ODD)
def test_an_odd_value_is_translated_or_refused_and_never_a_crash(odd):
    places = [
        (responses, {"input": [odd]}),
        (responses, {"input": saying(odd)}),
        (responses, {"tools": [odd]}),
        (responses, {"tools": [function("user")], "tool_choice": odd}),
        (messages, {"messages": saying(odd)}),
        (messages, {"messages": [{"role": "assistant", "content": [odd]}, HI]}),
        (messages, {"system": [odd]}),
        (messages, {"tools": [odd]}),
    ]
    for dialect, fields in places:
        try:
            outcome = 200 if dialect(**fields)[0]["messages"] else None
        except ApiError as error:
            outcome = error.fault.status
        assert outcome in (200, 400)


def test_an_answer_that_is_sent_back_parsed_may_use_any_name():
    parsed = {"role": "assistant", "content": [text("{}") | {"parsed_output": {"priority": 1}}]}
    assert messages(messages=[HI, parsed, HI])[0]["messages"][1]["content"] == "{}"
