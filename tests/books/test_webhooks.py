import asyncio
import base64
import hashlib
import hmac
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from appliance import clock
from appliance.billing import thresholds
from appliance.errors import Invalid
from appliance.observe import webhook_sender, webhooks
from appliance.observe.webhooks import WebhookTerms
from appliance.tenants.tenants import TermsChange, change_tenant
from tests.support.bookkeeping import COST, act, at, open_tenant, serve, top_up
from tests.support.controller import Command, running_controller
from tests.support.waiting import wait_for

DAY = "2031-01-05"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["content-length"])), self.server.status
        self.server.received.append((self.headers, body))
        self.server.may_answer.wait()
        self.send_response(status)
        self.send_header("location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.status, server.may_answer = [], 204, threading.Event()
        server.may_answer.set()
        server.url = f"http://127.0.0.1:{server.server_port}/hook?token=in-the-url"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.may_answer.set()
        server.shutdown()


def add_hook(store, receiver, **terms):
    return webhooks.set_webhook(store, act(DAY), "billing", WebhookTerms(url=receiver.url, **terms))


def told(store, moment=DAY):
    """What one more round queues."""
    before = store.value("SELECT count(*) FROM deliveries")
    if changes := thresholds.find_changes(store, at(moment)):
        thresholds.apply_changes(store, changes, at(moment))
    bodies = store.execute("SELECT body FROM deliveries LIMIT -1 OFFSET ?", [before])
    return [json.loads(body)["data"] for (body,) in bodies]


def is_signed(secret, headers, body):
    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
    digest = hmac.new(base64.b64decode(secret[6:]), signed, hashlib.sha256).digest()
    fresh = abs(time.time() - int(headers["webhook-timestamp"])) < 300
    return fresh and headers["webhook-signature"] == f"v1,{base64.b64encode(digest).decode()}"


def test_low_balance_fires_once_a_crossing_and_a_top_up_arms_it_again(store, receiver):
    add_hook(store, receiver, low_balance_nano=5_000_000)
    open_tenant(store, DAY)
    assert told(store) == []
    top_up(store, DAY, "0.01")
    for _ in range(2):
        assert told(store) == []
        serve(store, DAY)
        assert [data["tenant"] for data in told(store)] == ["acme"]
        assert told(store) == []
        top_up(store, DAY, "0.01")


def test_budget_thresholds_fire_once_and_again_after_a_raise_or_a_new_month(store, receiver):
    add_hook(store, receiver, budget_percents=(100, 50))
    open_tenant(store, DAY, budget_nano=2 * COST, credit_line_nano=10**9)

    def after_a_request(moment):
        serve(store, moment)
        return [data["threshold_percent"] for data in told(store, moment)]

    assert [after_a_request(DAY) for _ in range(3)] == [[50], [100], []]
    change_tenant(store, act(DAY), "acme", TermsChange(budget_nano=4 * COST))
    assert (told(store), after_a_request(DAY)) == ([], [100])
    assert [after_a_request("2031-02-01") for _ in range(2)] == [[], [50]]


def test_retries_back_off_and_end_in_an_alert(store, receiver):
    add_hook(store, receiver)
    now, waits = at(DAY), []
    webhooks.enqueue(store, 1, "alert", now, {})
    while due := webhooks.due_messages(store, now, 9):
        [(hook, [message])] = due
        webhooks.note_attempt(store, hook, message, now, "it answered 500")
        next_at = store.value("SELECT next_at FROM deliveries")
        assert not webhooks.due_messages(store, next_at - 1, 9)
        waits.append((next_at - now) // clock.SECOND)
        now = next_at
    assert (waits[:4], waits[-1], len(waits)) == ([1, 2, 4, 8], 3600, webhooks.MOST_ATTEMPTS)
    assert store.value("SELECT kind FROM events WHERE severity = 'alert'") == "webhook_failed"


def test_a_message_queued_by_a_clock_far_ahead_is_not_stuck(store, receiver):
    add_hook(store, receiver)
    webhooks.enqueue(store, 1, "alert", at("2041-01-01"), {})
    assert webhooks.due_messages(store, at(DAY), 9)


@pytest.mark.parametrize("url", ["", "hook", "ftp://127.0.0.1/", "http://", "http://127.0.0.1:x/"])
def test_a_bad_url_is_refused(store, url):
    with pytest.raises(Invalid, match="URL"):
        webhooks.set_webhook(store, act(DAY), "billing", WebhookTerms(url=url))


@pytest.mark.parametrize("name", ["absent.pem", "rubbish.pem"])
def test_a_bad_certificate_file_is_named_and_stops_only_https(
    store, receiver, tmp_path, monkeypatch, name
):
    (tmp_path / "rubbish.pem").write_text("no certificate")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / name))
    webhook_sender._trusted_certificates.cache_clear()

    def attempt():
        add_hook(store, receiver)
        message = webhooks.new_message("webhook.test", at(DAY), {})
        return asyncio.run(webhook_sender.send(webhooks.get_receiver(store, "billing"), message))

    assert attempt().delivered
    receiver.url = receiver.url.replace("http:", "https:")
    assert "SSL_CERT_FILE is not a readable" in attempt().trouble


@pytest.mark.slow
def test_a_signed_message_outlives_a_failing_receiver_and_a_killed_controller(
    home, store, receiver
):
    command, receiver.status = Command(home), 307
    with running_controller(home):
        made = command.json(
            "webhook", "set", "billing", "--url", receiver.url, "--low-balance", "5"
        )
        assert "it answered 307" in command.error("webhook", "test", "billing")
        [test_message] = receiver.received
        assert is_signed(made["secret"], *test_message)
        open_tenant(store, DAY)
        top_up(store, DAY, "4")
        wait_for(lambda: store.value("SELECT attempts FROM deliveries"), "a failed attempt")
        receiver.may_answer.clear()
        so_far = len(receiver.received)
        wait_for(lambda: len(receiver.received) > so_far, "a retry, which hangs")
        shown = command.text("webhook", "set", "billing", "--budget", "80")
    receiver.status = 200
    receiver.may_answer.set()
    with running_controller(home):
        wait_for(lambda: store.value("SELECT state = 'delivered' FROM deliveries"), "delivery")
        for words in (["webhook", "list"], ["webhook", "deliveries", "billing"], ["audit"]):
            shown += command.text(*words, "--json")
        assert command.json("webhook", "test", "billing")["delivered"]
        command.text("webhook", "remove", "billing")
    attempts = receiver.received[1:-1]
    assert len({(headers["webhook-id"], body) for headers, body in attempts}) == 1
    assert all(is_signed(made["secret"], *attempt) for attempt in attempts)
    assert json.loads(attempts[0][1])["data"]["balance_nano"] == 4 * 10**9
    shown += (home.logs / "controller.log").read_text()
    assert made["secret"] not in shown
    assert "in-the-url" not in shown
