"""`tokenbooth restart` under `up`."""

import http.client
import json
import socket

import pytest

from tests.support.box import Box, events
from tests.support.live_streams import LiveStreams
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

SETTINGS = "[engines]\nstall_seconds = 600\n[deadlines]\nsilence_seconds = 600\n[gateway]\n"


@pytest.fixture(scope="module")
def own_box(tmp_path_factory):
    settings = f"{SETTINGS}workers = 2\ndrain_seconds = 0.5\n"
    with Box(tmp_path_factory.mktemp("restart"), "--simulate", 6, settings=settings) as box:
        box.cli("pool", "set", "sim-chat", "--min", 4, "--max", 4)
        wait_for(lambda: len(box.engines()) == 4, "four engines")
        yield box


@pytest.fixture
def box(own_box):
    settings = own_box.home.settings.read_text()
    yield own_box
    own_box.home.settings.write_text(settings)
    own_box.reset_faults()
    own_box.assert_books_balance()


def wait_until_gone(box, pid):
    wait_for(lambda: pid not in box.processes(), "the old gateway to leave", 120)


def test_200_live_streams_lose_nothing(box):
    tenant, before = box.tenant(), box.cli("status")
    box.inject(tokens_per_second=5, pause_after_tokens=5)
    with LiveStreams(box.url, tenant.key, 200, tokens=10) as load:
        done = box.cli("restart")
        box.inject(pause_after_tokens=None)
        wait_until_gone(box, before["gateway"]["pid"])
    after = box.cli("status")
    assert set(load.outcomes) == {"whole"}
    assert done["finishing"] in (200, 201), "with or without one of the short requests"
    assert after["gateway"]["pid"] == done["gateway_pid"] != before["gateway"]["pid"]
    assert after["controller"]["pid"] not in (None, before["controller"]["pid"])
    assert [e["pid"] for e in after["engines"]] == [e["pid"] for e in before["engines"]]
    records = tenant.records()
    assert [record["outcome"] for record in records] == ["completed"] * load.outcomes["whole"]
    assert sum(record["completion_tokens"] for record in records) == load.tokens


def test_an_old_stream_outlasts_the_drain_counts_against_the_cap_and_new_settings_hold(box):
    tenant, other, old = box.tenant(streams=1), box.tenant(), box.desk()["gateway_pid"]
    box.inject(pause_after_tokens=5)
    with tenant.stream(max_tokens=20) as response:
        box.home.settings.write_text(f"{SETTINGS}workers = 1\nmax_body_bytes = 2000\n")
        assert box.cli("restart")["finishing"] == 1
        assert tenant.chat().status_code == 429
        assert other.chat("long " * 1000).status_code == 413
        assert all(other.chat().is_success for _ in range(8))
        box.inject(pause_after_tokens=None)
        assert [*events(response)][-1] == "[DONE]"
    wait_for(lambda: tenant.chat().is_success, "its stream to be free again")
    wait_until_gone(box, old)


def test_a_connection_kept_alive_is_served_by_the_new_gateway_and_closed(box):
    tenant = box.tenant()
    kept = http.client.HTTPConnection("127.0.0.1", box.port)
    box.inject(pause_after_tokens=5)
    kept.request(
        "POST", "/v1/chat/completions", json.dumps(tenant.body(max_tokens=9)), tenant.headers
    )
    wait_for(lambda: box.query("SELECT 1 FROM open_requests"), "the first request")
    box.cli("restart")
    box.inject(pause_after_tokens=20)
    # Nothing slow may come between the two, since the old gateway leaves once it is quiet.
    assert json.load(kept.getresponse())["usage"]["completion_tokens"] == 9
    body = json.dumps(tenant.body(max_tokens=30, stream=True))
    kept.request("POST", "/v1/chat/completions", body, tenant.headers)
    response = kept.getresponse()
    assert response.getheader("connection") == "close"
    assert box.query("SELECT desk FROM open_requests") == [{"desk": box.desk()["id"]}]
    response.close()
    wait_for(lambda: len(tenant.records()) == 2, "the client's leaving to be passed on")
    assert tenant.records()[1]["outcome"] == "client_left"


def test_the_running_gateway_stays_when_the_new_one_cannot_start(box):
    tenant, before = box.tenant(), box.desk()["gateway_pid"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for settings, said in {
            "[gateway]\nworker = 2": "line 2",
            '[network]\ntls_certificate = "none.pem"\ntls_key = "none.pem"': "Cannot read",
            f"[network]\nadmin_port = {taken.getsockname()[1]}": "admin_port",
            # Only the gateway itself finds out that the port cannot be shared.
            '[network]\naddress = "127.0.0.2"': "The running one stays",
        }.items():
            box.home.settings.write_text(settings)
            with socket.create_server(("127.0.0.2", box.port)):
                done = box.run("restart")
            assert (done.returncode, said in done.stderr) == (1, True), done.stderr
    assert box.desk()["gateway_pid"] == before
    assert tenant.chat().is_success
