"""The screen and the `request` commands against a real simulated box."""

import pytest

from appliance.client import requests
from appliance.client.connection import Connection
from appliance.errors import Forbidden
from appliance.tenants import audit
from tests.support.box import events
from tests.support.screen_driver import LARGE, on_a_loop, opened


@on_a_loop
async def test_an_operator_finds_a_tenant_tops_it_up_and_cancels_its_request(box):
    tenant = box.tenant(credit="7")
    tenant.chat().raise_for_status()
    box.inject(tokens_per_second=5)
    with Connection(box.home) as admin, tenant.stream(max_tokens=2000) as response:
        frames = events(response)
        next(frames)
        async with opened(admin, size=LARGE) as screen:
            await screen.until("Simulated GPU")
            assert "SIMULATED" in screen.text
            for key, shows in (("2", "● ready"), ("5", "simulated "), ("4", "Settlement lag")):
                await screen.press(key)
                await screen.until(shows)
            await screen.press("3")
            screen.app.pane.panels()[0].select(lambda row: row.name == tenant.name)
            await screen.until(response.headers["x-request-id"][-12:])
            await screen.press("t", "5", "enter")
            await screen.until("Add 5.00 USD")
            await screen.press("enter")
            await screen.until("12.00")
            await screen.press("tab", "tab", "x", "enter")
            await screen.until("None is running.")
        assert list(frames)[-1]["error"]["code"] == "request_cancelled"
    last = "SELECT action FROM audit WHERE operator != ? ORDER BY id DESC LIMIT 2"
    done = [entry["action"] for entry in box.query(last, audit.BOX)]
    assert done == ["request.cancel", "credit.top_up"]
    box.assert_books_balance()


def test_the_commands_list_and_cancel_and_only_an_admin_may_cancel(box):
    tenant = box.tenant()
    reader = box.admin("POST", "/operators", {"name": "screen-reader", "role": "read-only"})
    box.inject(tokens_per_second=5)
    with (
        Connection(box.home, reader["token"]) as read_only,
        tenant.stream(max_tokens=2000) as response,
    ):
        [running] = requests.list_running(read_only, tenant.name)
        assert running.id == response.headers["x-request-id"]
        with pytest.raises(Forbidden):
            requests.cancel_request(read_only, running.id)
        assert running.id in box.run("request", "list", "--tenant", tenant.name).stdout
        assert box.cli("request", "cancel", running.id)["cancelled"]
        assert list(events(response))[-1]["error"]["code"] == "request_cancelled"


def test_without_a_terminal_the_command_says_so_or_prints_json(box):
    assert "needs a terminal" in box.run("tui").stderr
    assert box.cli("tui")["pulse"]["mode"] == "simulated"
