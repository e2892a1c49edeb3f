"""Checks answers against OpenAI's published spec."""

import base64
import json
from array import array
from functools import cache

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from tests.support.shared_data import shared


def _with_nulls(node):
    """The spec has the older `nullable`, which JSON Schema ignores."""
    if isinstance(node, list):
        return [_with_nulls(item) for item in node]
    if not isinstance(node, dict):
        return node
    schema = {key: _with_nulls(value) for key, value in node.items()}
    if schema.get("nullable") is True:
        del schema["nullable"]
        return {"anyOf": [schema, {"type": "null"}]}
    return schema


@cache
def _schemas():
    spec = json.loads(shared("openai-openapi/openapi.json").read_text())
    return _with_nulls(spec["components"]["schemas"])


@cache
def _validator(name):
    root = {"$ref": f"#/components/schemas/{name}", "components": {"schemas": _schemas()}}
    return Draft202012Validator(root)


@cache
def _event_schemas():
    names = [one["$ref"].rpartition("/")[2] for one in _schemas()["ResponseStreamEvent"]["anyOf"]]
    return {_schemas()[name]["properties"]["type"]["enum"][0]: name for name in names}


def assert_valid(name, document):
    error = best_match(_validator(name).iter_errors(document))
    assert error is None, f"{name} at {error.json_path}: {error.message[:300]}"


def assert_valid_answer(path, answer):
    names = {
        "/v1/chat/completions": "CreateChatCompletionResponse",
        "/v1/completions": "CreateCompletionResponse",
        "/v1/embeddings": "CreateEmbeddingResponse",
        "/v1/responses": "Response",
        "/v1/models": "ListModelsResponse",
    }
    if path == "/v1/embeddings":
        answer = answer | {"data": [_as_floats(entry) for entry in answer["data"]]}
    assert_valid(names[path], answer)


def _as_floats(entry):
    """The spec offers base64 in a request, and has no schema for it in an answer."""
    if not isinstance(entry["embedding"], str):
        return entry
    return entry | {"embedding": [*array("f", base64.b64decode(entry["embedding"], validate=True))]}


def assert_valid_events(path, events):
    for event in events:
        if path == "/v1/responses":
            assert_valid(_event_schemas()[event["type"]], event)
        elif event == "[DONE]":
            continue
        elif path == "/v1/chat/completions":
            assert_valid("CreateChatCompletionStreamResponse", event)
        else:
            # The spec has one schema for both modes, which forgets that a stream's chunks have
            # a null `finish_reason`, as OpenAI's own do.
            choices = [
                c | {"finish_reason": c["finish_reason"] or "stop"} for c in event["choices"]
            ]
            assert_valid("CreateCompletionResponse", event | {"choices": choices})
