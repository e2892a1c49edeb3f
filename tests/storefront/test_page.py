"""The page for tenants, in headless Chromium. TOKENBOOTH_SCREENSHOTS is where pictures go."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.box import Tenant
from tests.support.waiting import wait_for

expect = pytest.importorskip("playwright.sync_api", reason="playwright is not installed").expect
expect.set_options(timeout=60_000)

MANAGER = {"scopes": ["inference", "manage"], "name": "main"}
MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b>'


@pytest.fixture
def page(browser, box):
    """Fails its test on a script error, a breach of the policy or a request to another site."""
    context = browser.new_context(viewport={"width": 1200, "height": 900})
    page, troubles = context.new_page(), []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: troubles.append(str(error)))
    page.on("console", lambda line: "Content Security" in line.text and troubles.append(line.text))
    page.on("request", lambda sent: sent.url.startswith(box.url) or troubles.append(sent.url))
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(box.url)
    yield page
    context.close()
    assert troubles == []


def sign_in(page, tenant):
    page.fill("#key", f" {tenant.key} ")
    page.press("#key", "Enter")
    expect(page.locator("#figures")).to_be_visible()


def say(page, text):
    page.fill("#prompt", text)
    page.press("#prompt", "Enter")


def picture(page, name):
    if folder := os.environ.get("TOKENBOOTH_SCREENSHOTS"):
        page.evaluate("scrollTo(0, 0)")
        page.screenshot(path=Path(folder) / f"{name}.png", full_page=True)


def test_a_visitor_sees_prices_and_snippets_that_run(page, box):
    chat = page.locator("#catalog tr", has_text="sim-chat")
    expect(chat.locator("td.number")).to_have_text(["32,768", "$1.40", "$0.26", "$4.40"])
    expect(page.locator("#simulated")).to_be_visible()
    picture(page, "visitor")
    tenant = box.tenant()
    runs = [("sim-chat", each) for each in ("curl", "Python", "Responses", "Anthropic")]
    for model, client in [*runs, ("sim-embed", "curl"), ("sim-embed", "Python")]:
        page.select_option("#snippet-model", model)
        page.get_by_role("button", name=client, exact=True).click()
        runner = "bash" if client == "curl" else sys.executable
        command = [runner, "-c", page.text_content("#snippet")]
        assert subprocess.check_output(command, env=os.environ | {"API_KEY": tenant.key}).strip()
    assert [record["status"] for record in tenant.records()] == [200] * 6


def test_a_wrong_key_is_explained(page):
    for typed, words in (("sk-wrong", "not valid"), ("Bearer “sk”", "Paste the key alone")):
        page.fill("#key", typed)
        page.press("#key", "Enter")
        expect(page.locator("#account-error")).to_contain_text(words)
    expect(page.locator("#figures")).to_be_hidden()


def test_the_playground_streams_stops_and_moves_the_balance(page, box):
    tenant = box.tenant(credit="5")
    sign_in(page, tenant)
    expect(page.locator("#figures dd").first).to_have_text("$5.00")
    expect(page.locator("#keys-locked")).to_be_visible()
    page.fill("#play-tokens", "40")
    box.inject(record_requests=True)
    say(page, "Hello.")
    expect(page.locator(".turn .small")).to_contain_text("40 out")
    expect(page.locator("#usage-rows td.number").nth(2)).to_have_text("40")
    expect(page.locator("#chart .day > div")).to_have_count(1)
    left = tenant.account()["balance_nano"] / 10**9
    expect(page.locator("#figures dd").first).to_have_attribute("title", f"${left}")

    box.inject(pause_after_tokens=5)
    say(page, "Go on.")
    expect(page.locator(".turn .text").nth(3)).not_to_be_empty()
    page.click("#stop")
    expect(page.locator(".turn .small").last).to_have_text("Stopped")
    wait_for(lambda: tenant.records()[-1]["outcome"] == "client_left", "the stop to be billed")
    assert sorted(len(sent.body["messages"]) for sent in box.received()) == [1, 3]


def test_a_refusal_and_a_broken_stream_are_shown(page, box):
    sign_in(page, box.tenant(credit="0"))
    say(page, "Hello.")
    expect(page.locator("#play-error")).to_contain_text("balance")
    expect(page.locator("#prompt")).to_have_value("Hello.")
    page.click("#forget")
    sign_in(page, box.tenant())
    box.inject(error_after_tokens=5, tokens_per_second=20)
    say(page, "Hello.")
    expect(page.locator("#play-error")).to_contain_text("engine failed")
    expect(page.locator(".turn .small")).to_have_text("Incomplete")


def test_markup_from_a_model_or_in_a_name_stays_text(page, box):
    sign_in(page, box.tenant(key=MANAGER | {"name": MARKUP}))
    chunk = {"choices": [{"delta": {"content": MARKUP, "reasoning": MARKUP}}]}
    answer = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=answer))
    say(page, MARKUP)
    expect(page.locator(".turn .text")).to_have_text([MARKUP, MARKUP])
    expect(page.locator("#key-rows")).to_contain_text(MARKUP)
    expect(page.locator("main img, main b")).to_have_count(0)


def test_keys_are_made_and_revoked(page, box):
    tenant = box.tenant(key=MANAGER)
    sign_in(page, tenant)
    page.fill("#new-key [name=label]", "staging")
    page.fill("#new-key [name=limit]", "2.50")
    page.fill("#new-key [name=expires]", "2099-01-31")
    page.get_by_role("button", name="Create key").click()
    row = page.locator("#key-rows tr", has_text="staging")
    expect(row).to_contain_text(re.compile(r"until Jan 31, 2099.*\$2\.50 a month"))
    made = Tenant(box, tenant.name, None, page.text_content("#made-key"))
    box.wait_until_applied()
    assert made.chat().status_code == 200
    row.get_by_role("button", name="Revoke").click()
    expect(row).to_contain_text("revoked")
    box.wait_until_applied()
    assert made.chat().status_code == 401


def test_the_key_is_kept_nowhere_but_in_memory(page, box):
    tenant = box.tenant()
    sign_in(page, tenant)
    assert page.context.storage_state(indexed_db=True) == {"cookies": [], "origins": []}
    assert page.evaluate("sessionStorage.length") == 0
    assert tenant.key not in page.content() + page.url + page.input_value("#key")
    page.reload()
    expect(page.locator("#sign-in")).to_be_visible()


def test_a_month_of_usage_fits_a_desk_and_a_phone(page, box):
    tenant = box.tenant(credit="250", key=MANAGER)

    def with_history(route):
        usage = route.fetch().json()
        month = usage["end"][:8]
        usage["data"] = [
            {"day": f"{month}{day:02d}", "model": model, "requests": 40 * size}
            | {"prompt_tokens": 9000 * size, "completion_tokens": 700 * size * (share > 1)}
            | {"cost_nano": share * size * 10**7}
            for day in range(1, int(usage["end"][8:]) + 1)
            for model, share in (("sim-chat", 4), ("sim-embed", 1))
            for size in [10 + day + day * 7 % 11]
        ]
        route.fulfill(json=usage)

    page.route("**/v1/usage?*", with_history)
    sign_in(page, tenant)
    page.fill("#play-tokens", "70")
    page.check("#play-think")
    say(page, "Tell me about the harbour.")
    expect(page.locator(".turn .small")).to_contain_text("out")
    expect(page.locator(".thought")).not_to_be_empty()
    expect(page.locator("#chart .day")).to_have_count(30)
    picture(page, "account")
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    picture(page, "phone")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.unroute_all(behavior="wait")


def test_the_policy_is_strict_and_files_come_from_one_folder(box):
    answer = box.http.get("/")
    policy = answer.headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    assert box.http.get("/", headers={"if-none-match": answer.headers["etag"]}).status_code == 304
    assert box.http.get("/page/..%2Fpage_routes.py").status_code == 404
