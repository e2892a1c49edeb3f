import copy

from hypothesis import given
from hypothesis import strategies as st

from appliance.protocol.chunks import ChatChoice, Chunk, Delta, FunctionDelta, ToolCallDelta, Usage
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.folding import Folder
from appliance.protocol.merging import join_text, merge
from appliance.protocol.meter import Meter

texts = st.text("ab", max_size=2)
calls = st.builds(
    ToolCallDelta,
    st.integers(0, 1),
    st.none() | st.just("id"),
    function=st.builds(FunctionDelta, st.none() | st.just("f"), texts),
)
deltas = st.builds(
    Delta,
    content=st.none() | texts,
    reasoning=st.none() | texts,
    tool_calls=st.none() | st.lists(calls, min_size=1, max_size=2),
)
streams = st.lists(st.builds(ChatChoice, st.integers(0, 1), deltas), min_size=1, max_size=12)


def chunks_of(choices):
    return [Chunk((copy.deepcopy(c),), Usage(5, count)) for count, c in enumerate(choices, 1)]


def outcome(chunks):
    folder, meter = Folder(Endpoint.CHAT), Meter(1, 2)
    for chunk in chunks:
        folder.add(chunk)
        meter.note(chunk)
    return folder.choices(), meter.counts()


@given(streams)
def test_joining_changes_neither_the_answer_nor_its_counts(choices):
    whole = outcome(chunks_of(choices))
    assert outcome(join_text(chunks_of(choices))) == whole
    assert outcome(chunks_of(merge(copy.deepcopy(choices))))[0] == whole[0]


def test_plain_text_becomes_one_chunk():
    [joined] = join_text(chunks_of([ChatChoice(0, Delta(content=text)) for text in "abc"]))
    assert (joined.choices[0].delta.content, joined.usage.completion_tokens) == ("abc", 3)
