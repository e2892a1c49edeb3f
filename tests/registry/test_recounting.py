import gc
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.registry.counting import PromptCounter
from appliance.registry.recounting import Histories, find_seam
from appliance.simulator.models import prepare_model

LONG = "word " * 4000
SEAM = "<|im_start|>"
turns = st.lists(st.sampled_from(["a", " ", "\n", "é", "<|", SEAM, "<|im_end|>", "12"]), max_size=5)


@pytest.fixture(scope="module")
def counter(trial_weights):
    return PromptCounter(trial_weights.folder)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(st.tuples(turns, st.booleans()), min_size=1, max_size=4))
def test_a_conversation_that_grows_or_is_edited_counts_the_same(counter, steps):
    assert counter._histories is not None
    messages = [{"role": "user", "content": LONG}]
    for pieces, edits in steps:
        messages = messages[: max(1, len(messages) - edits)]
        messages += [{"role": role, "content": "".join(pieces)} for role in ("assistant", "user")]
        assert [*counter.chat(messages, group=b"g")] == [*counter.chat(messages)]


def test_only_what_is_new_is_counted_and_only_within_its_group():
    counted = []
    histories = Histories(SEAM, lambda text: counted.append(text) or [*text.encode()])
    first, second = f"{LONG}{SEAM}a", f"{LONG}{SEAM}a b{SEAM}c"
    histories.encode(first, b"ours")
    counted.clear()
    assert bytes([*histories.encode(second, b"ours")]) == second.encode()
    assert "".join(counted) == second.removeprefix(LONG)
    counted.clear()
    histories.encode(second, b"theirs")
    assert "".join(counted) == second


def test_a_tokenizer_that_a_cut_could_change_is_never_cut():
    token = {"content": SEAM}
    assert find_seam([token], SEAM, str.encode) == SEAM
    assert find_seam([{**token, "lstrip": True}], SEAM, str.encode) is None
    assert find_seam([token, {"content": "a<"}], SEAM, str.encode) is None
    assert find_seam([token], SEAM, lambda text: f" {text}".encode()) is None


def test_a_counter_that_is_dropped_is_freed_without_the_cycle_collector(tmp_path):
    """A worker drops one with each rollout, and seldom collects."""
    prepare_model("sim-chat", tmp_path)
    gc.disable()
    try:
        counter = PromptCounter(tmp_path)
        assert counter._histories is not None
        histories, counter = weakref.ref(counter._histories), weakref.ref(counter)
        assert (counter(), histories()) == (None, None)
    finally:
        gc.enable()
