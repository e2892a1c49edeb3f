"""Whatever order an engine says things in, each dialect's events are in order and lose nothing."""

import json

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from appliance.protocol.chunks import ChatChoice, Delta, FunctionDelta, ToolCallDelta
from appliance.protocol.messages.answer import MessageWriter
from appliance.protocol.meter import Counts
from appliance.protocol.responses.answer import Heading, ResponseWriter
from appliance.protocol.responses.items import read_items
from appliance.protocol.responses.tools import Offered, Toolbox
from appliance.protocol.usage import Billed
from tests.support.dialects import named_events, replayed_message, replayed_response

BILLED = Billed(
    prompt_tokens=9,
    cached_tokens=4,
    completion_tokens=3,
    reasoning_tokens=None,
    cost_nano=1,
    cost=msgspec.Raw(b"0.000000001"),
)
TOOLS = {"space__f": Offered("f", "space"), "patch": Offered("patch", custom=True)}
PIECES = st.sampled_from(["a", " b", "\n\n", '"é}', "\\"])
PARTS = st.lists(
    st.tuples(st.sampled_from(["content", "reasoning", "space__f", "patch"]), PIECES), max_size=6
)


def choices_of(parts, finish_reason="stop"):
    """A call comes in three pieces, with a line break of the content among them."""
    deltas, calls = [Delta(role="assistant", content="")], 0
    for kind, piece in parts:
        if kind in TOOLS:
            arguments = json.dumps({"input": piece})
            opening = ToolCallDelta(
                calls, f"c{calls}", "function", FunctionDelta(kind, arguments[:4])
            )
            rest = ToolCallDelta(calls, function=FunctionDelta(None, arguments[4:]))
            deltas += [Delta(tool_calls=[opening]), Delta(content="\n"), Delta(tool_calls=[rest])]
            calls += 1
        else:
            deltas.append(Delta(**{kind: piece}))
    return [
        *(ChatChoice(0, delta) for delta in deltas),
        ChatChoice(0, Delta(), None, finish_reason),
    ]


def said(parts, *kinds):
    return [piece for kind, piece in parts if kind in kinds]


def without_blanks(pieces):
    return "".join("".join(pieces).split())


def response_of(choices):
    heading = Heading(
        stem="0" * 40,
        model="m",
        created=1,
        settings={},
        tools=TOOLS,
        stream=True,
        brief_opening=False,
    )
    writer = ResponseWriter(heading)
    frames = b"".join(writer.frames([choice]) for choice in choices) + writer.last_frames(BILLED, 2)
    return replayed_response(named_events(frames.decode())), writer


def message_of(choices, *, shows_thinking=True):
    writer = MessageWriter("r", "m", 9, Counts, stream=True, shows_thinking=shows_thinking)
    frames = writer.frames(()) + writer.frames(choices) + writer.last_frames(BILLED)
    return replayed_message(named_events(frames.decode()))


@given(PARTS)
def test_a_response(parts):
    response, writer = response_of(choices_of(parts))
    output = response["output"]

    def texts(kind):
        return [item["content"][0]["text"] for item in output if item["type"] == kind]

    assert without_blanks(texts("message")) == without_blanks(said(parts, "content"))
    assert "".join(texts("reasoning")) == "".join(said(parts, "reasoning"))
    calls = [item for item in output if "call_id" in item]
    inputs = [call.get("input") or json.loads(call["arguments"])["input"] for call in calls]
    assert inputs == said(parts, *TOOLS)
    assert {(c.get("namespace"), c["name"]) for c in calls} <= {("space", "f"), (None, "patch")}
    # So a history that is sent again shares its memory with the one that was kept.
    assert read_items(output, Toolbox([]), []) == writer.steps()


@given(PARTS)
def test_a_message(parts):
    message = message_of(choices_of(parts))

    def of(key):
        return [block[key] for block in message["content"] if key in block]

    assert without_blanks(of("text")) == without_blanks(said(parts, "content"))
    assert "".join(of("thinking")) == "".join(said(parts, "reasoning"))
    assert all(of("signature"))
    assert [arguments["input"] for arguments in of("input")] == said(parts, *TOOLS)
    assert message["stop_reason"] == ("tool_use" if of("input") else "end_turn")


def test_text_is_exact_and_the_blank_lines_around_calls_are_no_message():
    words = [("reasoning", "Hm."), ("content", "\n\n"), ("content", "Hi"), ("content", " ")]
    assert message_of(choices_of(words), shows_thinking=False)["content"] == [
        {"type": "text", "text": "\n\nHi "}
    ]
    response, _ = response_of(choices_of([("content", "\n\n"), ("space__f", "a")]))
    assert [item["type"] for item in response["output"]] == ["function_call"]


def test_a_call_that_is_cut_short_says_so():
    role, opening, *_, ending = choices_of([("space__f", "a")], "length")
    response, _ = response_of([role, opening, ending])
    assert response["status"] == response["output"][0]["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
