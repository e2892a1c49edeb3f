"""Who hits whose cache, as tenants see it in `cached_tokens`."""

import secrets
from datetime import UTC, datetime, timedelta

import pytest

from appliance.client.connection import Connection
from appliance.client.isolation import rotate_salt
from appliance.errors import Conflict, Forbidden, NotFound
from appliance.isolation.hits import new_text
from tests.support.box import Box, Tenant

ROUTES = {
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}]},
    "/v1/completions": lambda text: {"prompt": text},
    "/v1/messages": lambda text: {"messages": [{"role": "user", "content": text}]},
    "/v1/responses": lambda text: {"input": text},
}


def cached(tenant, text, route="/v1/chat/completions", **fields):
    limit = {"max_output_tokens": 16} if route == "/v1/responses" else {"max_tokens": 1}
    response = tenant.post(
        route, {"model": tenant.box.model, **ROUTES[route](text), **limit, **fields}
    )
    assert response.is_success, response.text
    usage = response.json()["usage"]
    if route == "/v1/messages":
        return usage["cache_read_input_tokens"]
    return (usage.get("prompt_tokens_details") or usage["input_tokens_details"])["cached_tokens"]


def shares_a_cache(first, second, first_fields=None, second_fields=None):
    """By the salts that engines get: with two engines, a miss alone would show nothing."""
    return salt_of(first, **first_fields or {}) == salt_of(second, **second_fields or {})


def salt_of(tenant, **fields):
    tenant.box.inject(record_requests=True)
    cached(tenant, text := secrets.token_hex(8), **fields)
    [salt] = [r.body["cache_salt"] for r in tenant.box.received() if text in str(r.body)]
    return salt


def assert_only_the_owner_hits(box, route):
    owner = box.tenant()
    strangers = [owner.another_key(), box.tenant()]
    text = new_text(64)
    assert cached(owner, text, route) == 0
    # The same end user and cache key are no way in.
    named = {} if route == "/v1/messages" else {"user": "ann"}
    assert [cached(stranger, text, route, **named) for stranger in strangers] == [0, 0]
    assert cached(owner, text, route) >= 48
    assert len({r["engine_id"] for t in (owner, *strangers) for r in t.records()}) == 1


@pytest.fixture(scope="module")
def one_engine(tmp_path_factory):
    with Box(tmp_path_factory.mktemp("one"), "sim-chat", "--simulate", 1) as box:
        box.inject(tokens_per_second=2000)
        yield box


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_only_its_own_key_hits_a_prefix(one_engine, route):
    assert_only_the_owner_hits(one_engine, route)


@pytest.mark.vllm
@pytest.mark.parametrize("route", ROUTES)
def test_only_its_own_key_hits_a_prefix_on_vllm(real_box, route):
    assert_only_the_owner_hits(real_box, route)


@pytest.mark.slow
def test_the_count_check_fails_on_an_engine_that_drops_the_salt(one_engine):
    one_engine.inject(ignore_salt=True)
    try:
        with pytest.raises(AssertionError):
            assert_only_the_owner_hits(one_engine, "/v1/completions")
    finally:
        one_engine.inject(ignore_salt=False)


@pytest.mark.slow
def test_a_rotation_is_in_force_when_the_command_returns(one_engine):
    tenant, text = one_engine.tenant(), new_text(64)
    other = tenant.another_key()
    for key in (tenant, other):
        assert (cached(key, text), cached(key, text) > 0) == (0, True)
    done = one_engine.cli("isolation", "rotate", "--key", tenant.key_id)
    assert [*done["generations"].values()] == [2]
    assert (cached(tenant, text), cached(other, text) > 0) == (0, True)
    one_engine.admin("POST", "/isolation/rotations", {"tenant": tenant.name})
    assert (cached(tenant, text), cached(other, text)) == (0, 0)


@pytest.mark.slow
def test_a_replaced_key_keeps_its_cache_only_if_asked(one_engine):
    first, text = one_engine.tenant(key={"name": "ci", "rpm": 500}), new_text(64)
    cached(first, text)
    issued = one_engine.cli("key", "replace", first.key_id, "--keep-cache", "--overlap", "1h")
    assert (issued["name"], issued["rpm"], issued["expires_at"]) == ("ci", 500, None)
    second = Tenant(one_engine, first.name, issued["id"], issued["key"])
    assert cached(second, text) > 0
    assert first.chat().is_success
    old = one_engine.admin("GET", "/keys")[-2]
    assert datetime.fromisoformat(old["expires_at"]) < datetime.now(UTC) + timedelta(hours=1)
    issued = one_engine.admin("POST", f"/keys/{second.key_id}/replace")
    assert cached(Tenant(one_engine, first.name, issued["id"], issued["key"]), text) == 0
    assert second.chat().status_code == 401
    with pytest.raises(Conflict, match="has ended"):
        one_engine.admin("POST", f"/keys/{second.key_id}/replace")


def test_sharing_joins_a_tenants_keys_and_never_two_tenants(box):
    one, other = box.tenant(share_cache=True), box.tenant(share_cache=True)
    sibling = one.another_key()
    assert shares_a_cache(one, sibling)
    assert not shares_a_cache(one, other)
    before = salt_of(sibling)
    box.admin("POST", "/isolation/rotations", {"key": one.key_id})
    assert salt_of(one) == salt_of(sibling) != before
    box.admin("PATCH", f"/tenants/{one.name}", {"share_cache": False})
    assert not shares_a_cache(one, sibling)


@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key"])
def test_a_clients_value_only_splits_its_own_group(box, field):
    market, rival = box.tenant(split_cache="user"), box.tenant(split_cache="user")
    plain, ann = box.tenant(), {field: "ann"}
    assert shares_a_cache(market, market, ann, ann)
    assert shares_a_cache(plain, plain, ann, {field: "bob"})
    group = box.query("SELECT trust_group FROM keys WHERE id = ?", plain.key_id)[0]["trust_group"]
    salts = [
        *(
            salt_of(market, **{field: name})
            for name in ("ann", "bob", f"{group}|1", salt_of(plain))
        ),
        salt_of(market),
        salt_of(market),
        salt_of(market.another_key(), **ann),
        salt_of(rival, **ann),
        salt_of(plain),
    ]
    assert len(set(salts)) == len(salts)


def test_split_by_request_never_repeats_a_salt(box):
    tenant = box.tenant(split_cache="request")
    assert not shares_a_cache(tenant, tenant, {"user": "ann"}, {"user": "ann"})


def test_only_an_admin_rotates_and_only_so_often(box):
    tenant = box.tenant(key={"scopes": ["inference", "manage"]})
    assert tenant.post("/isolation/rotations", {"tenant": tenant.name}).status_code == 404
    token = box.admin("POST", "/operators", {"name": f"op-{tenant.name}", "role": "billing"})[
        "token"
    ]
    with Connection(box.home, token) as clerk, pytest.raises(Forbidden):
        rotate_salt(clerk, tenant=tenant.name)
    with Connection(box.home) as admin:
        with pytest.raises(NotFound):
            rotate_salt(admin, key="key-0")
        for _ in range(10):
            rotate_salt(admin, tenant=tenant.name)
        with pytest.raises(Conflict, match="10 times in an hour"):
            rotate_salt(admin, key=tenant.key_id)
    alerts = "SELECT kind FROM events WHERE severity = 'alert' AND subject = ?"
    assert box.query(alerts, f"tenant {tenant.name}") == [{"kind": "rotation_abuse"}]
