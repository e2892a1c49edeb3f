"""The admin API of a real controller process."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from appliance.billing.credit import TopUp
from appliance.client import credit, keys, operators, tenants
from appliance.client.connection import Connection
from appliance.controller.app import create_app
from appliance.controller.backend import Backend
from appliance.errors import Conflict, Forbidden, Invalid, NotFound, StoreUnavailable
from appliance.host.locks import Lock
from appliance.host.settings import Settings
from appliance.observe.desks import desk_lock_name
from appliance.tenants.operators import Unauthenticated
from appliance.tenants.tenants import NewTenant, TermsChange
from tests.support.accounts import account
from tests.support.controller import admin_connection
from tests.support.shared_data import ROOT
from tests.support.waiting import wait_for

# Written out, so that opening a route to a lesser role takes a change here too.
PAYMENTS_MAY = {"POST /tenants/{name}/top-ups", "POST /refunds"}
BILLING_MAY = PAYMENTS_MAY | {
    "PATCH /tenants/{name}",
    "POST /tenants/{name}/adjustments",
    "POST /tenants/{name}/write-offs",
    "POST /tenants/{name}/fees",
    "POST /tenants/{name}/fees/end",
    "POST /ledger/accept-clock",
    "POST /gpu-costs",
    "POST /prices",
    "POST /prices/end",
    "POST /prices/{price_id}/approve",
    "POST /prices/{price_id}/withdraw",
}


@pytest.fixture(scope="module")
def routes(served):
    app = create_app(Backend(served.home, Settings()))
    return sorted(
        f"{method} {route.path_format}"
        for route in app.routes
        for method in route.methods - {"OPTIONS"}
    )


@pytest.fixture(scope="module")
def http(served):
    transport = httpx.HTTPTransport(uds=str(served.home.admin_socket), verify=False)
    with httpx.Client(transport=transport, base_url="http://controller", timeout=60) as client:
        yield client


def bearer(token):
    return {"authorization": f"Bearer {token.strip()}"}


def walk(http, routes, headers):
    """Each route's status, for things that do not exist and a body that no route takes."""
    statuses = {}
    for route in routes:
        method, path = re.sub(r"\{\w+\}", "999", route).split()
        statuses[route] = http.request(method, path, headers=headers, content=b"{").status_code
    return statuses


def test_every_route_refuses_without_a_valid_token(served, http, routes):
    tenants.add_tenant(served.admin, NewTenant(name="keyed"))
    removed = operators.add_operator(served.admin, "removed", "admin")
    operators.remove_operator(served.admin, "removed")
    assert set(routes) > BILLING_MAY
    for headers in ({}, bearer(keys.add_key(served.admin, "keyed").key), bearer(removed.token)):
        assert set(walk(http, routes, headers).values()) == {401}


@pytest.mark.parametrize("role", ["read-only", "billing", "payments", "admin"])
def test_every_route_lets_in_exactly_its_roles(served, http, routes, role):
    reads = {route for route in routes if route.startswith("GET")} | {"POST /usage/sql"}
    expected = {
        "read-only": reads,
        "billing": reads | BILLING_MAY,
        "payments": PAYMENTS_MAY,
        "admin": set(routes),
    }
    token = operators.add_operator(served.admin, f"walks-{role}", role).token
    statuses = walk(http, routes, bearer(token))
    assert {route for route, status in statuses.items() if status != 403} == expected[role]
    assert set(statuses.values()) <= {200, 400, 403, 404}


def test_the_manual_lists_the_routes_of_tenants_and_money(routes):
    manual = (ROOT / "docs/operators.md").read_text()
    listed = set(re.findall(r"`((?:GET|POST|PATCH|DELETE) /[^`?]*)", manual))
    ours = r"\w+ /(tenants|keys|leaked-keys|refunds|prices|operators|audit)"
    assert {route for route in routes if re.match(ours, route)} <= listed <= set(routes)


def test_billing_sets_only_the_money_terms(served):
    tenants.add_tenant(served.admin, NewTenant(name="terms"))
    token = operators.add_operator(served.admin, "accounts", "billing").token
    with Connection(served.home, token) as billing:
        assert tenants.change_tenant(billing, "terms", TermsChange(budget_nano=5)).budget_nano == 5
        with pytest.raises(Forbidden, match="billing role"):
            tenants.change_tenant(billing, "terms", TermsChange(budget_nano=6, rpm=None))
    [entry] = operators.list_audit(served.admin, operator="accounts")
    assert (entry.before, entry.after) == ({"budget_nano": None}, {"budget_nano": 5})


def test_errors_come_back_as_what_was_raised(served):
    tenants.add_tenant(served.admin, NewTenant(name="twice"))
    with pytest.raises(Conflict, match="exists already"):
        tenants.add_tenant(served.admin, NewTenant(name="twice"))
    with pytest.raises(NotFound, match="no tenant 'nobody'"):
        tenants.show_tenant(served.admin, "nobody")
    with pytest.raises(NotFound, match="no such route"):
        served.admin.get("/nowhere", object)
    with pytest.raises(Invalid, match="limit"):
        credit.list_entries(served.admin, "twice", limit=0)
    with pytest.raises(Invalid, match="before"):
        credit.list_entries(served.admin, "twice", before=2**64)
    with Connection(served.home, "tbop-wrong") as stranger, pytest.raises(Unauthenticated):
        tenants.list_tenants(stranger)


@pytest.mark.parametrize(
    "body",
    [
        b'{"amount_nano": 5.00}',
        b'{"amount_nano": "5"}',
        b'{"amount_nano": 5, "ref": "misspelt"}',
        b'{"amount_nano": 100000000000000000000}',
        b'{"amount_nano": 5, "reason": "\xff"}',
        b"",
    ],
)
def test_a_doubtful_top_up_is_refused_and_not_guessed_at(served, http, body):
    name = tenants.add_tenant(served.admin, NewTenant(name=f"doubt-{body.hex()}")).name
    headers = bearer(served.home.admin_token.read_text())
    answer = http.post(f"/tenants/{name}/top-ups", content=body, headers=headers)
    assert (answer.status_code, answer.json()["error"]["code"]) == (400, "invalid")
    assert account(served.store, name) == (0, 0)


@pytest.mark.parametrize("name", ["Müller & Söhne", "=1+1", "a%41?b#c", "a%2Fb", "x'; --", "日本"])
def test_any_name_that_is_accepted_can_be_reached(served, name):
    tenants.add_tenant(served.admin, NewTenant(name=name))
    assert tenants.show_tenant(served.admin, name).name == name
    made = keys.add_key(served.admin, name)
    assert [key.id for key in keys.list_keys(served.admin, name)] == [made.id]


def test_concurrent_top_ups_book_each_reference_once(served):
    tenants.add_tenant(served.admin, NewTenant(name="busy"))

    def pay(number):
        with admin_connection(served.home) as own:
            return credit.top_up(own, "busy", TopUp(amount_nano=3, reference=f"pay-{number % 4}"))

    with ThreadPoolExecutor(12) as pool:
        assert sum(not receipt.repeated for receipt in pool.map(pay, range(24))) == 4
    assert account(served.store, "busy") == (12, 0)
    newest = credit.list_entries(served.admin, "busy", limit=3)
    assert len(credit.list_entries(served.admin, "busy", before=newest[-1].id)) == 1


def test_a_change_waits_for_a_live_gateway_and_says_when_it_lags(served):
    store = served.store
    columns = dict.fromkeys(["pid", "gateway_pid", "started_at", "seen_at", "applied_revision"], 0)
    tenants.add_tenant(served.admin, NewTenant(name="waits"))
    store.insert("desks", id="d", url="", **columns)
    with Lock.take(served.home.lock(desk_lock_name("d"))):
        keys.add_key(served.admin, "waits")
        assert served.admin.gateway_lagging
        credit.top_up(served.admin, "waits", TopUp(amount_nano=1))
        assert not served.admin.gateway_lagging

        def is_picked_up_in_time():
            revision = store.revision()
            with ThreadPoolExecutor(1) as pool:
                pool.submit(keys.add_key, served.admin, "waits")
                wait_for(lambda: store.revision() > revision, "the commit")
                store.execute("UPDATE desks SET applied_revision = (SELECT revision FROM box)")
            return not served.admin.gateway_lagging

        wait_for(is_picked_up_in_time, "a change that the desk picks up")
    keys.add_key(served.admin, "waits")
    assert not served.admin.gateway_lagging


@pytest.mark.slow
def test_a_locked_store_refuses_changes_and_still_answers_reads(served):
    tenants.add_tenant(served.admin, NewTenant(name="locked"))

    def pay():
        with admin_connection(served.home) as own:
            credit.top_up(own, "locked", TopUp(amount_nano=1))

    with served.store.write(), ThreadPoolExecutor(16) as pool:
        payments = [pool.submit(pay) for _ in range(16)]
        for _ in range(10):
            assert tenants.show_tenant(served.admin, "locked").balance_nano == 0
        assert not all(payment.done() for payment in payments)
        for payment in payments:
            with pytest.raises(StoreUnavailable, match="locked"):
                payment.result()
    pay()
    assert account(served.store, "locked") == (1, 0)


def test_an_operator_removed_while_its_change_waits_changes_nothing(served):
    tenants.add_tenant(served.admin, NewTenant(name="late"))
    token = operators.add_operator(served.admin, "leaver", "billing").token
    with Connection(served.home, token) as leaver, ThreadPoolExecutor(1) as pool:
        with served.store.write():
            served.store.execute("UPDATE operators SET removed_at = 1 WHERE name = 'leaver'")
            payment = pool.submit(credit.top_up, leaver, "late", TopUp(amount_nano=1))
            # Enough round trips for the payment to pass the guard, which reads the old state.
            for _ in range(10):
                tenants.show_tenant(served.admin, "late")
        with pytest.raises((Unauthenticated, StoreUnavailable)):
            payment.result()
    assert account(served.store, "late") == (0, 0)
