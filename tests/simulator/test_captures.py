"""Replays requests that were captured from real vLLM, and compares the shape of the answers."""

import json

import pytest

from tests.support.engine_client import simulated_engine
from tests.support.shared_data import shared

CAPTURES = """
chat chat-stream-plain chat-stream-usage chat-stream-include-usage chat-stream-interval
chat-stream-n2 completion completion-stream-usage completion-stream-prompt-list
completion-stream-prompt-list-n2 error-bad-json error-bad-schema error-bad-schema-stream
error-in-stream error-missing-field error-unknown-model error-validation-echo tokenize
""".split()  # noqa: SIM905
# These differ because `sim-chat` has a reasoning parser, and a tokenizer of its own.
BY_DESIGN = ("completion_tokens_details", "tokens")


def shape(value):
    """Keys in their order, and the types of values."""
    if isinstance(value, dict):
        return [(name, shape(item)) for name, item in value.items() if name not in BY_DESIGN]
    return [shape(item) for item in value] if isinstance(value, list) else type(value).__name__


def shapes(body):
    lines = (line.removeprefix("data: ") for line in body.splitlines())
    found = [shape(json.loads(line)) for line in lines if line.startswith("{")]
    # Each kind of frame once, since choices interleave differently from run to run.
    return list(dict.fromkeys(map(str, found)))


@pytest.mark.parametrize("name", CAPTURES)
def test_the_answer_has_the_captured_shape(engine, name):
    replay(engine, name, '"smol"', '"sim-chat"')


def test_embeddings_have_the_captured_shapes(tmp_path):
    with simulated_engine(tmp_path, model="sim-embed", context_length=256) as engine:
        for name in ("embeddings", "error-embeddings-too-long"):
            replay(engine, name, '"mini"', '"sim-embed"')


def replay(engine, name, captured_model, model):
    request = shared(f"vllm-captures/{name}.request").read_text()
    response = shared(f"vllm-captures/{name}.response").read_text()
    body = request.partition("\n\n")[2].replace(captured_model, model)
    answer = engine.http.post(request.split()[1], content=body)
    assert answer.status_code == int(response.split()[1])
    assert shapes(answer.text) == shapes(response) != []
