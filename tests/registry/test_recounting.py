import gc
import json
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


def counter_with_a_token(folder, token):
    prepare_model("sim-chat", folder)
    path = folder / "tokenizer.json"
    document = json.loads(path.read_bytes())
    last = document["added_tokens"][-1]
    number = max(last["id"], *document["model"]["vocab"].values()) + 1
    document["added_tokens"].append({**last, "id": number, "content": token})
    path.write_text(json.dumps(document))
    return PromptCounter(folder)


def test_a_counter_that_is_dropped_is_freed_without_the_cycle_collector(tmp_path):
    """A worker drops one with each rollout, and seldom collects."""
    gc.disable()
    try:
        counter = counter_with_a_token(tmp_path, "<|dropped|>")
        parts = [weakref.ref(part) for part in (counter, counter._histories, counter._tokenizer)]
        del counter
        assert [part() for part in parts] == [None] * 3
    finally:
        gc.enable()


def test_versions_share_a_tokenizer_only_if_its_file_is_the_same(tmp_path):
    first, same, other = (
        counter_with_a_token(tmp_path / name, token)
        for name, token in [("first", "<|zq|>"), ("same", "<|zq|>"), ("other", "<|qz|>")]
    )
    assert first._tokenizer is same._tokenizer
    assert len(same.text("<|zq|>")) == 1 < len(other.text("<|zq|>"))
