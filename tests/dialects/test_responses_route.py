"""/v1/responses on a box with two workers."""

import json
import os
import signal
import socket
import struct

import pytest

from appliance.isolation.traces import Search
from appliance.protocol.responses.ids import response_address
from tests.support.box import Box
from tests.support.dialects import CITY, named_events, replayed_response
from tests.support.openai_spec import assert_valid_events
from tests.support.waiting import wait_for

PATH = "/v1/responses"
CODEX = {
    "instructions": "You are a coding agent.",
    "stream": True,
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread-1",
    "reasoning": {"effort": "low", "summary": "auto"},
    "client_metadata": {"session_id": "1"},
    "tool_choice": "auto",
    "tools": [
        {"type": "web_search", "external_web_access": False},
        {"type": "image_generation"},
        {"type": "custom", "name": "apply_patch", "format": {"type": "text"}},
        {
            "type": "namespace",
            "name": "mcp__maps__",
            "description": "Maps.",
            "tools": [{"type": "function", "name": "locate", "parameters": CITY}],
        },
    ],
}


def ask(tenant, headers=None, **fields):
    return tenant.post(PATH, {"model": tenant.box.model, "input": "Hello.", **fields}, headers)


def made(tenant, **fields):
    answer = ask(tenant, **{"max_output_tokens": 4, **fields})
    assert answer.is_success, answer.text
    return replayed_response(named_events(answer.text)) if fields.get("stream") else answer.json()


def finds(tenant, response, **fields):
    """By both kinds of name, which must agree."""
    reference = [{"type": "item_reference", "id": response["output"][0]["id"]}]
    names = ({"previous_response_id": response["id"]}, {"input": reference})
    answers = [ask(tenant, max_output_tokens=1, **name, **fields) for name in names]
    for answer in (answer for answer in answers if answer.is_error):
        error = answer.json()["error"]
        assert (answer.status_code, error["code"]) == (400, "stored_item_not_found")
        assert "Resend the whole history" in error["message"]
    [found] = {answer.is_success for answer in answers}
    return found


def worker_of(response):
    return response_address(response["id"]).worker


def test_a_conversation_goes_on_whichever_worker_answers(box):
    tenant = box.tenant()
    box.inject(record_requests=True)
    last, told, changes = made(tenant, input="Turn 0.", instructions="Only once."), ["Turn 0."], 0
    while changes < 3:
        assert len(told) < 400, "one worker took every request"
        told += [last["output"][0]["content"][0]["text"], f"Turn {len(told)} of {tenant.name}."]
        before, stream = last, len(told) % 4 == 1
        last = made(tenant, input=told[-1], previous_response_id=before["id"], stream=stream)
        changes += worker_of(last) != worker_of(before)
    [seen] = [request.body for request in box.received() if told[-1] in json.dumps(request.body)]
    assert [message["content"] for message in seen["messages"]] == told


def test_references_stand_for_reasoning_text_and_calls(box):
    tenant = box.tenant()
    box.inject(record_requests=True)
    thought = made(tenant, reasoning={"effort": "low"}, max_output_tokens=60, stream=True)
    call = made(tenant, tools=CODEX["tools"][3:], max_output_tokens=60)
    references = [{"id": item["id"]} for item in thought["output"] + call["output"]]
    mark = f"Result for {tenant.name}."
    result = {
        "type": "function_call_output",
        "call_id": call["output"][0]["call_id"],
        "output": mark,
    }
    made(tenant, input=[{"role": "user", "content": "Hello."}, *references, result])
    [seen] = [request.body for request in box.received() if mark in json.dumps(request.body)]
    turn = seen["messages"][1]
    assert [turn["reasoning"], turn["content"]] == [
        i["content"][0]["text"] for i in thought["output"]
    ]
    assert turn["tool_calls"][0]["function"]["arguments"] == call["output"][0]["arguments"]


def test_memory_is_for_one_trust_group(box):
    tenant, sharing = box.tenant(), box.tenant(share_cache=True)
    response = made(tenant)
    assert finds(tenant, response)
    assert not finds(tenant.another_key(), response)
    assert not finds(sharing, response)
    assert finds(sharing.another_key(), made(sharing))


def test_a_split_cache_splits_the_memory(box):
    tenant = box.tenant(split_cache="user")
    response = made(tenant, user="ann")
    assert [finds(tenant, response, user=user) for user in ("ann", "bob", None)] == [
        True,
        False,
        False,
    ]
    assert made(tenant)["store"] is made(box.tenant(split_cache="request"))["store"] is False


def test_nothing_is_kept_when_the_request_or_the_tenant_says_so(box):
    for tenant, store in ((box.tenant(), False), (box.tenant(remember_responses=False), True)):
        response = made(tenant, store=store)
        assert (response["store"], finds(tenant, response)) == (False, False)


def test_nothing_reaches_the_disk(box):
    tenant, secret = box.tenant(), "The swallow nests in the zeppelin."
    assert finds(tenant, made(tenant, input=secret))
    search = Search({"prompt": "zeppelin"}, any_api_key=False)
    search.folder(box.home.root.parent)
    assert search.places
    assert (search.traces, search.unreadable) == ([], [])


def test_one_item_named_many_times_is_bounded_like_a_body(box):
    tenant = box.tenant()
    [item] = made(tenant, max_output_tokens=400)["output"]
    refused = ask(tenant, input=[{"id": item["id"]}] * 16_000)
    assert (refused.status_code, refused.json()["error"]["code"]) == (413, "body_too_large")


def test_codex_gets_its_tools_back_under_their_own_names(box):
    answer = ask(box.tenant(), **CODEX, input="Use apply_patch and mcp__maps__locate.")
    events = named_events(answer.text)
    reasoning, patch, located = replayed_response(events)["output"]
    assert reasoning["content"][0]["text"]
    assert (patch["type"], patch["name"]) == ("custom_tool_call", "apply_patch")
    assert (located["namespace"], located["name"]) == ("mcp__maps__", "locate")
    assert {"tools:web_search", "tools:image_generation"} < {
        *answer.headers["x-ignored-fields"].split(", ")
    }
    assert_valid_events(PATH, events)


def test_an_overflow_is_a_failed_response_for_codex_and_a_400_for_others(box):
    tenant = box.tenant(max_context=2)
    for codex in (ask(tenant, **CODEX), ask(tenant, {"originator": "codex_cli_rs"}, stream=True)):
        last = named_events(codex.text)[-1]
        assert (codex.status_code, last["type"]) == (200, "response.failed")
        assert last["response"]["error"]["code"] == "context_length_exceeded"
    other = ask(tenant, stream=True)
    assert (other.status_code, other.json()["error"]["param"]) == (400, "input")
    assert tenant.records() == []


def test_a_failure_in_mid_stream_ends_in_both_kinds_of_event_and_is_not_remembered(box):
    tenant = box.tenant()
    box.inject(tokens_per_second=200, error_after_tokens=5)
    events = named_events(ask(tenant, stream=True).text)
    box.inject(error_after_tokens=None)
    error, failed = events[-2:]
    assert (error["code"], error["error"]["partial"]) == ("engine_failed", True)
    assert (failed["type"], failed["response"]["status"]) == ("response.failed", "failed")
    assert not finds(tenant, failed["response"])
    assert_valid_events(PATH, events)
    made(tenant)


def test_a_fault_found_in_the_chat_form_names_this_dialect_s_field(box):
    error = ask(
        box.tenant(), text={"format": {"type": "json_schema", "schema": {"title": "x" * 600_000}}}
    ).json()["error"]
    assert error["param"] == "text.format"
    assert error["message"].startswith("'text.format' is over")


def test_metadata_with_line_breaks_is_repeated_within_one_event(box):
    tenant = box.tenant()
    body = {"model": box.model, "input": "Hello.", "stream": True, "metadata": {"a": "b\n\nc"}}
    answer = box.http.post(PATH, content=json.dumps(body, indent=2), headers=tenant.headers)
    assert replayed_response(named_events(answer.text))["metadata"] == body["metadata"]


def test_a_padded_stream_is_whole_blocks_and_the_same_answer(box):
    tenant, fields = box.tenant(), {"temperature": 0, "max_output_tokens": 30}
    answer = ask(tenant, stream=True, stream_options={"include_obfuscation": True}, **fields)
    assert {(len(frame) + 2) % 512 for frame in answer.content.split(b"\n\n")[:-1]} == {0}
    padded = replayed_response(named_events(answer.text))
    assert padded["output"][0]["content"] == made(tenant, **fields)["output"][0]["content"]
    assert finds(tenant, padded)


@pytest.mark.slow
def test_what_a_dead_worker_knew_is_a_miss_and_what_was_carried_on_is_not(tmp_path):
    with Box(tmp_path, "sim-chat", "--simulate", 1, settings="[gateway]\nworkers = 2\n") as box:
        box.inject(tokens_per_second=2000)
        tenant = box.tenant()
        first = made(tenant)

        def carried_on():
            second = made(tenant, previous_response_id=first["id"])
            return worker_of(second) != worker_of(first) and second

        second = wait_for(carried_on, "the other worker to answer")
        pid = listener_of(box.home.sockets / f"memory-{worker_of(first)}")
        assert pid in box.worker_pids()
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: len({*box.worker_pids()} - {pid}) == 2, "a new worker")
        assert (finds(tenant, first), finds(tenant, second)) == (False, True)


def listener_of(path):
    with socket.socket(socket.AF_UNIX) as peer:
        peer.connect(str(path))
        pid, *_ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid
