"""Engines that fail or stall, and clients that do. The box's deadlines are short."""

import json
from pathlib import Path

import openai
import pytest

from appliance.simulator import faults
from tests.support.box import Box, events
from tests.support.waiting import wait_for
from tests.support.watching import (
    engine_metric,
    only_record,
    price_of,
    raw_request,
    wait_until_running,
)

pytestmark = pytest.mark.slow

SETTINGS = """
[deadlines]
body_seconds = 1
status_line_seconds = 0.3
keep_alive_seconds = 0.3
first_token_seconds = 3
silence_seconds = 2
slow_client_seconds = 1
[engines]
stall_seconds = 600
"""


@pytest.fixture(scope="module")
def hasty_box(tmp_path_factory):
    with Box(
        tmp_path_factory.mktemp("hasty"), "sim-chat", "--simulate", 4, settings=SETTINGS
    ) as box:
        yield box
        box.assert_books_balance()


@pytest.fixture
def box(hasty_box):
    hasty_box.inject(tokens_per_second=500)
    yield hasty_box
    hasty_box.reset_faults()


def streamed(tenant, **fields):
    with tenant.stream(**{"max_tokens": 50, **fields}) as response:
        assert response.status_code == 200
        return [*events(response)]


@pytest.mark.parametrize("fault", ["cut_after_tokens", "error_after_tokens"])
def test_a_failure_in_mid_stream_is_an_error_event_and_bills_what_was_delivered(box, fault):
    box.inject(tokens_per_second=50, **{fault: 5})
    tenant = box.tenant()
    *chunks, last = streamed(tenant)
    assert (last["error"]["code"], last["error"]["partial"]) == ("engine_failed", True)
    record = only_record(tenant)
    assert record["outcome"] == "engine_failed"
    assert (
        record["completion_tokens"]
        == sum(bool(c["choices"][0]["delta"].get("content")) for c in chunks)
        > 0
    )
    assert record["cost_nano"] == price_of(record)
    with pytest.raises(openai.APIError, match="engine failed"):
        list(
            tenant.openai().chat.completions.create(
                **tenant.body("Other.", stream=True, max_tokens=50)
            )
        )


def test_a_failed_answer_that_was_not_streamed_is_a_free_502(box):
    box.inject(cut_after_tokens=5)
    tenant = box.tenant()
    assert tenant.chat(max_tokens=50).status_code == 502
    assert only_record(tenant)["cost_nano"] == 0


@pytest.mark.parametrize("fail", [{"fail_status": 503}, {"fail_with": "frame"}])
def test_a_failure_before_the_first_token_is_retried_elsewhere_under_one_id(box, fail):
    tenant = box.tenant()
    tenant.chat()
    usual = tenant.records()[0]["engine_id"]
    [address] = [engine["address"] for engine in box.engines() if engine["id"] == usual]
    faults.inject(Path(address), fail_next=1, **fail)
    response = tenant.chat()
    _, record = tenant.records()
    assert (record["id"], record["outcome"]) == (response.headers["x-request-id"], "completed")
    assert record["engine_id"] != usual


@pytest.mark.parametrize("misreport", ["negative", "huge", "missing"])
def test_an_engine_s_impossible_counts_are_not_charged(box, misreport):
    tenant = box.tenant()
    honest = tenant.chat().json()["usage"]
    box.inject(misreport_usage=misreport)
    usage = tenant.chat().json()["usage"]
    assert 0 < usage["cost_nano"] <= honest["cost_nano"] + 4400
    assert tenant.records()[1]["estimated"]


def test_a_slow_first_token_gets_keep_alives_and_then_a_free_timeout(box):
    box.inject(first_token_delay=600)
    tenant = box.tenant()
    with tenant.stream() as response:
        lines = [line for line in response.iter_lines() if line]
    assert set(lines[:-1]) == {": keep-alive"}
    last = json.loads(lines[-1].removeprefix("data: "))["error"]
    assert (last["code"], last["partial"]) == ("first_token_timeout", False)
    assert (only_record(tenant)["outcome"], only_record(tenant)["cost_nano"]) == ("deadline", 0)
    wait_until_running(box, 0)


def test_silence_from_an_engine_that_stands_still_is_a_stall(box):
    box.inject(pause_after_tokens=3)
    tenant = box.tenant()
    assert streamed(tenant)[-1]["error"]["code"] == "engine_stalled"
    assert only_record(tenant)["completion_tokens"] == 3


def test_silence_from_an_engine_that_makes_progress_is_not(box):
    box.inject(tokens_per_second=10)
    with box.tenant().stream(max_tokens=200) as response:
        frames = events(response)
        next(frames)
        box.inject(hold_output=True)
        # Four seconds' worth, which is twice the silence allowed.
        enough = engine_metric(box, "generation_tokens_total") + 40
        wait_for(lambda: engine_metric(box, "generation_tokens_total") >= enough, "hidden tokens")
        box.inject(hold_output=None, tokens_per_second=500)
        assert [*frames][-1] == "[DONE]"


def test_a_client_s_own_deadline_is_billed_as_if_it_had_left(box):
    box.inject(tokens_per_second=20)
    tenant = box.tenant()
    response = tenant.chat(max_tokens=2000, headers={"x-request-timeout": "2"})
    assert (response.status_code, response.json()["error"]["code"]) == (504, "deadline_exceeded")
    record = only_record(tenant)
    assert record["outcome"] == "client_left"
    assert record["cost_nano"] == price_of(record) > 0


def test_a_body_that_never_ends_is_a_408(box):
    with raw_request(box.tenant(), b"{", length=100) as client:
        assert client.recv(12) == b"HTTP/1.1 408"


def test_a_client_that_stops_reading_is_treated_as_gone_and_told_so(box):
    box.inject(tokens_per_second=2000)
    tenant = box.tenant()
    body = tenant.body(stream=True, max_tokens=2000, n=8, logprobs=True, top_logprobs=20)
    with raw_request(tenant, json.dumps(body).encode(), receive_buffer=4096) as client:
        record = only_record(tenant)
        wait_until_running(box, 0)
        received = b"".join(iter(lambda: client.recv(2**20), b""))
    assert (record["outcome"], record["error_code"]) == ("client_left", "client_too_slow")
    assert 0 < record["completion_tokens"] < 16_000
    assert b'"client_too_slow"' in received.rpartition(b"data: ")[2]


def test_leaving_a_request_that_is_not_streamed_frees_the_engine(box):
    box.inject(tokens_per_second=5)
    tenant = box.tenant()
    with raw_request(tenant, json.dumps(tenant.body(max_tokens=2000)).encode()):
        counted = "SELECT 1 FROM open_requests WHERE completion_tokens"
        wait_for(lambda: box.query(counted), "a checkpoint")
    wait_until_running(box, 0)
    record = only_record(tenant)
    assert record["outcome"] == "client_left"
    assert record["cost_nano"] == price_of(record)
    assert record["completion_tokens"]


def test_suspension_can_cut_running_streams(box):
    box.inject(tokens_per_second=5)
    tenant = box.tenant()
    with tenant.stream(max_tokens=2000) as response:
        box.admin("POST", f"/tenants/{tenant.name}/suspend", {"cut_streams": True})
        assert [*events(response)][-1]["error"]["code"] == "tenant_suspended"
    assert only_record(tenant)["outcome"] == "cut"
