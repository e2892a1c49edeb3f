"""What tenants see of the registry, on a simulated box."""

from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from pathlib import Path

import pytest

from appliance import clock
from appliance.errors import Conflict, NotFound
from appliance.fleet.version_pools import open_pools
from appliance.observe.desks import is_applied
from appliance.registry import versions
from appliance.registry.simulated_versions import simulated_version
from appliance.simulator import faults
from appliance.store.database import Store
from appliance.tenants.audit import Act
from tests.support.box import Box, events
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

CHAT = "sim-chat"


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with Box(tmp_path_factory.mktemp("offers"), "sim-chat", "--simulate", 2) as box:
        yield box


def change(box, route, **body):
    """Returns once the gateway has it, or else waits for that."""
    view = box.admin("POST", f"/model/{route}", body)
    applied(box)
    return view


def applied(box):
    with Store(box.home.store) as store:
        revision = store.revision()
        wait_for(lambda: is_applied(store, box.home, revision), "the gateway to catch up")


def listed(tenant):
    return [card["id"] for card in tenant.get("/v1/models").json()["data"]]


def assert_does_not_exist(tenant, name):
    def refusal(asked):
        answers = tenant.chat(model=asked), tenant.get(f"/v1/models/{asked}")
        return [
            (
                answer.status_code,
                sorted(answer.headers),
                answer.text.replace(asked, "").replace(answer.headers["x-request-id"], ""),
            )
            for answer in answers
        ]

    assert refusal(name) == refusal("no-such-thing")
    assert refusal(name)[0][0] == 404
    assert name not in listed(tenant)


def test_a_disabled_model_admits_nothing_and_its_running_stream_ends_well(box):
    tenant = box.tenant()
    box.inject(pause_after_tokens=2)
    with tenant.stream(max_tokens=6) as running:
        frames = events(running)
        next(frames)
        box.cli("model", "disable", CHAT)
        refused = tenant.chat()
        box.reset_faults()
        assert list(frames)[-1] == "[DONE]"
    assert (refused.status_code, "retry-after" in refused.headers) == (503, True)
    box.cli("model", "enable", CHAT)
    assert tenant.chat().status_code == 200
    assert [record["outcome"] for record in tenant.records()] == ["completed"] * 2
    actions = {row["action"] for row in box.query("SELECT action FROM audit")}
    assert {"model.disable", "model.enable"} <= actions


def test_an_alias_is_answered_and_billed_as_its_model(box):
    tenant = box.tenant()
    change(box, "alias", alias="fast", model=CHAT)
    assert tenant.chat(model="fast").json()["model"] == CHAT
    tenant.chat()
    assert len({record["cost_nano"] for record in tenant.records()}) == 1
    assert tenant.get("/v1/models/fast").json()["parent"] == CHAT
    with pytest.raises(Conflict, match="own name"):
        change(box, "alias", alias="SIM-CHAT", model=CHAT)
    change(box, "unalias", alias="fast")
    assert_does_not_exist(tenant, "fast")


def test_a_limited_model_does_not_exist_for_others_even_by_alias_or_when_disabled(box):
    named, reserved, other = box.tenant(), box.tenant(tier="reserved"), box.tenant()
    change(box, "alias", alias="private", model=CHAT)
    change(box, "limit", model=CHAT, to={"tiers": ["reserved"], "tenants": [named.name]})
    assert [each.chat(model="private").status_code for each in (named, reserved)] == [200, 200]
    for disabled in (True, False):
        change(box, "admission", model=CHAT, disabled=disabled)
        for name in (CHAT, "private"):
            assert_does_not_exist(other, name)
    with pytest.raises(NotFound, match="no tenant"):
        change(box, "limit", model=CHAT, to={"tenants": ["nobody"]})
    assert listed(other) == []
    change(box, "limit", model=CHAT, to={})
    change(box, "unalias", alias="private")
    assert listed(other) == [CHAT]


def test_a_key_has_only_its_models_and_so_has_every_key_that_it_makes(box):
    for alias in ("one", "two"):
        change(box, "alias", alias=alias, model=CHAT)
    maker = box.tenant(key={"models": ["one", "two"], "scopes": ["inference", "manage"]})
    applied(box)
    assert (maker.chat(model="one").status_code, listed(maker)) == (200, ["one", "two"])
    assert_does_not_exist(maker, CHAT)
    assert maker.post("/v1/keys", {"models": ["one", CHAT]}).status_code == 400
    made = maker.post("/v1/keys", {}).json()
    heir = type(maker)(box, maker.name, made["data"]["id"], made["key"])
    applied(box)
    assert listed(heir) == ["one", "two"]
    box.cli("key", "set", maker.key_id, "--model", "two", "--model", CHAT)
    applied(box)
    assert listed(heir) == ["two"]
    with pytest.raises(NotFound, match="Did you mean 'sim-chat'"):
        maker.another_key(models=["sim-cat"])
    for alias in ("one", "two"):
        change(box, "unalias", alias=alias)


def staged(box, version):
    return box.admin("POST", "/models", simulated_version(box.home, CHAT, version))


def engines_of(box, version_id, state):
    sql = (
        "SELECT e.* FROM engines e JOIN pools p ON p.id = pool_id WHERE model_id = ? AND state = ?"
    )
    return box.query(sql, version_id, state)


def test_an_engine_refuses_a_changed_file_by_name(box):
    added = staged(box, "damaged")
    with (Path(added["folder"]) / "tokenizer.json").open("a") as file:
        file.write(" ")
    with Store(box.home.store) as store:
        open_pools(store, Act("test", clock.now()), added["id"], min_replicas=1, max_replicas=1)
    [failed, *_] = wait_for(lambda: engines_of(box, added["id"], "failed"), "the engine to fail")
    assert failed["detail"].startswith("tokenizer.json has changed")
    change(box, "retire", model=f"{CHAT}@damaged")


def test_a_deprecated_version_says_so_and_at_its_date_drains_and_stops(box):
    tenant, added = box.tenant(), staged(box, "old")
    with Store(box.home.store) as store:
        act = Act("test", clock.now())
        open_pools(store, act, added["id"], min_replicas=1, max_replicas=1)
        [engine] = wait_for(lambda: engines_of(box, added["id"], "ready"), "its engine")
        assert {tenant.chat().headers["x-model-version"] for _ in range(4)} == {"simulated"}
        versions.go_live(store, act, added["id"], override_reason="a test")
        tenant_id = store.value("SELECT id FROM tenants WHERE name = ?", [tenant.name])
        store.insert("version_pins", tenant_id=tenant_id, name=CHAT, model_id=added["id"])
    with pytest.raises(Conflict, match=f"pinned for {tenant.name}"):
        change(box, "retire", model=f"{CHAT}@old")
    date = datetime.now(UTC).replace(microsecond=0) + timedelta(days=30)
    change(box, "deprecate", model=f"{CHAT}@old", sunset_at=date)
    assert parsedate_to_datetime(tenant.chat().headers["sunset"]) == date
    assert datetime.fromisoformat(tenant.get(f"/v1/models/{CHAT}").json()["sunset"]) == date
    assert "sunset" not in box.tenant().chat().headers

    faults.inject(Path(engine["address"]), pause_after_tokens=2)
    with tenant.stream(max_tokens=6) as running:
        frames = events(running)
        next(frames)
        box.query("UPDATE models SET sunset_at = 1 WHERE id = ? RETURNING id", added["id"])
        wait_for(lambda: engines_of(box, added["id"], "draining"), "its engine to drain")
        applied(box)
        assert tenant.chat().headers["x-model-version"] == "simulated"
        faults.reset(Path(engine["address"]))
        assert list(frames)[-1] == "[DONE]"
    wait_for(lambda: engines_of(box, added["id"], "stopped"), "its engine to stop")
    assert {record["outcome"] for record in tenant.records()} == {"completed"}
    box.assert_books_balance()


def test_a_model_with_no_live_version_does_not_exist_and_the_box_still_starts(box):
    tenant = box.tenant()
    with pytest.raises(Conflict, match="it answers for sim-chat"):
        change(box, "retire", model=CHAT)
    change(box, "retire", model=CHAT, force=True)
    assert_does_not_exist(tenant, CHAT)
    box.stop()
    assert box.start().welcome["models"] == []
    assert listed(tenant) == []
