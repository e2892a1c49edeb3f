"""Every body that real clients were seen to send, and its answer against OpenAI's spec."""

import json

import jsonschema
import pytest

from tests.support.box import Box, events
from tests.support.dialects import named_events, replayed_message, replayed_response
from tests.support.libraries import Chat, Messages, Responses
from tests.support.openai_spec import assert_valid_answer, assert_valid_events
from tests.support.shared_data import ROOT, shared

ROUTES = {route.path: route for route in (Chat(), Responses(), Messages())}


@pytest.fixture(scope="module")
def captured():
    return [json.loads(line) for line in shared("client-requests.jsonl").read_text().splitlines()]


def has_image(line):
    return "iVBORw0KGgo" in json.dumps(line["body"])


def expected_refusal(line):
    body = json.dumps(line["body"])
    if '"previous_response_id"' in body or '"item_reference"' in body:
        return "stored_item_not_found"
    return "unsupported_feature" if has_image(line) else None


def replay(tenant, line):
    headers = {name: value.replace("<key>", tenant.key) for name, value in line["headers"].items()}
    body = line["body"]
    if body:
        body = body | {"model": {"demo-embed": "sim-embed"}.get(body["model"], tenant.box.model)}
    return tenant.box.http.request(line["method"], line["path"], headers=headers, json=body)


def folded_chat(chunks):
    deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
    calls = {}
    for piece in (piece for delta in deltas for piece in delta.get("tool_calls", ())):
        function = {"name": piece["function"].get("name"), "arguments": ""}
        call = calls.setdefault(piece["index"], {"id": piece.get("id"), "function": function})
        call["function"]["arguments"] += piece["function"].get("arguments", "")
    text = "".join(delta.get("content") or "" for delta in deltas)
    return {"choices": [{"message": {"content": text, "tool_calls": [*calls.values()]}}]}


def valid_answer(line, response):
    path = line["path"]
    if not (line["body"] or {}).get("stream"):
        if not path.startswith("/v1/messages"):
            assert_valid_answer(path, response.json())
        return response.json()
    if path == "/v1/messages":
        return replayed_message(named_events(response.text))
    assert_valid_events(path, events(response))
    if path == "/v1/responses":
        return replayed_response(named_events(response.text))
    *chunks, last = events(response)
    assert last == "[DONE]"
    return folded_chat(chunks)


def assert_answers(line, answer):
    """The simulated model calls a tool unless it was just given a result, and follows a schema."""
    body, route = line["body"], ROUTES[line["path"]]
    last_turn = json.dumps(body[route.history][-1])
    has_result = any(word in last_turn for word in ("tool_call_id", "tool_result", "_call_output"))
    wanted = body.get("response_format") or body.get("text", {}).get("format")
    if body.get("tools") and not has_result:
        tool = body["tools"][0].get("function", body["tools"][0])
        _, name, arguments = route.calls(answer)[0]
        assert name == tool["name"]
        jsonschema.validate(arguments, tool.get("parameters") or tool["input_schema"])
    elif wanted:
        schema = wanted.get("json_schema", wanted).get("schema") or wanted.get("value")
        jsonschema.validate(json.loads(route.text(answer)), schema or {"type": "object"})
    else:
        assert route.text(answer).strip()


def check(tenant, line, refusal):
    response = replay(tenant, line)
    if refusal:
        assert (response.status_code, response.json()["error"]["code"]) == (400, refusal)
        return
    assert response.status_code == 200, response.text
    answer = valid_answer(line, response)
    if line["path"] in ROUTES:
        assert_answers(line, answer)
    else:
        assert answer.get("data") or answer.get("input_tokens") or answer["choices"][0]["text"]


def check_each(tenant, lines, refusal_of):
    faults = []
    for line in lines:
        try:
            check(tenant, line, refusal_of(line))
        except (AssertionError, jsonschema.ValidationError) as error:
            faults.append(f"{line['client']} {line['scenario']}: {str(error)[:300]}")
    assert lines
    assert not faults, "\n".join(faults)


def test_every_body_is_answered_or_told_what_is_lacking(box, captured):
    check_each(box.tenant(), captured, expected_refusal)


@pytest.mark.slow
def test_those_with_images_are_answered_by_a_model_that_takes_them(tmp_path, captured):
    with Box(tmp_path, "sim-vision", "--simulate", 1) as box:
        box.inject(tokens_per_second=2000)
        check_each(box.tenant(), [*filter(has_image, captured)], lambda _: None)


def test_the_manual_lists_those_that_are_refused(captured):
    rows = (ROOT / "docs/clients.md").read_text().splitlines()
    for line in filter(expected_refusal, captured):
        words = (line["client"], f"`{line['scenario']}`", expected_refusal(line))
        assert any(all(word in row for word in words) for row in rows), words
