"""Tenants that a reservation, a pin, an adapter or a pool of their own binds to a version."""

import pytest

from appliance.errors import Conflict, Invalid
from appliance.fleet.pool_changes import add_pool, change_pool, remove_pool
from appliance.fleet.pool_orders import NewPool, PoolChange
from appliance.registry.adapters.rows import list_adapters
from appliance.registry.rollouts import audience, moves
from appliance.registry.rollouts.orders import Abort, Move, TenantChoice
from appliance.registry.versions import retire
from appliance.tenants.reservations import Reservation, reserve
from appliance.tenants.standing import Stop, close_tenant
from tests.support.accounts import new_tenant
from tests.support.rollout_rig import MODEL, Rig


@pytest.fixture
def rig(home, store):
    return Rig(home, store)


def reserved(rig, tenant, slots):
    new_tenant(rig.store, tenant, tier="reserved")
    reserve(rig.store, rig.act, tenant, Reservation(pool=MODEL, slots=slots))


def pin(rig, version, tenant="acme"):
    audience.pin(rig.store, rig.act, TenantChoice(model=f"{MODEL}@{version}", tenant=tenant))


def unpin(rig, tenant="acme"):
    audience.unpin(rig.store, rig.act, TenantChoice(model=MODEL, tenant=tenant))


def promote(rig):
    moves.advance(rig.store, rig.act, Move(model=MODEL, force="a test"), to_the_end=True)
    return rig.turn(6)


def adapter(rig, tenant, version_id, rank=8):
    row = {"tenant_id": tenant.id, "name": "mine", "model_id": version_id, "created_at": 0}
    rig.store.insert("adapters", digest="0", rank=rank, **row)


def set_profile(rig, changes):
    return change_pool(rig.store, rig.act, MODEL, PoolChange(profile=changes))


def test_reservations_stay_with_their_tenants_through_promotion_and_rollback(home, store):
    rig = Rig(home, store, gpus=8, least=2)
    for tenant, slots in (("old", 70), ("new", 9), ("drawn", 20)):
        reserved(rig, tenant, slots)
    pin(rig, "v1", "old")
    pin(rig, "v2", "new")
    rig.start(steps=(50,))
    rig.turn(3)
    assert rig.reserved() == {"v1": 90, "v2": 9 + 10}
    assert promote(rig).state == "promoted"
    assert (rig.reserved(), rig.minimums()) == ({"v1": 70, "v2": 29}, {"v1": 2, "v2": 2})
    moves.abort(store, rig.act, Abort(model=MODEL))
    rig.turn(5)
    assert (rig.reserved(), rig.minimums()) == ({"v1": 90, "v2": 9}, {"v1": 2, "v2": 1})


def test_a_reservation_follows_a_pin_and_comes_back(rig):
    reserved(rig, "acme", 70)
    new_tenant(rig.store, "bolt")
    pin(rig, "v2")
    pin(rig, "v2", "bolt")
    assert (rig.reserved(), rig.minimums()) == ({"v1": 0, "v2": 70}, {"v1": 2, "v2": 2})
    with pytest.raises(Conflict, match="is pinned to sim-chat@v2"):
        reserve(rig.store, rig.act, "acme", Reservation(pool=MODEL, slots=1))
    unpin(rig)
    assert (rig.reserved(), rig.minimums()) == ({"v1": 70, "v2": 0}, {"v1": 3, "v2": 1})


@pytest.mark.parametrize(
    ("version", "held"), [("v1", {"v1": 40, "v2": 0}), ("v2", {"v1": 0, "v2": 40})]
)
def test_a_pin_in_a_rollout_moves_the_reservation_and_not_its_share_as_well(rig, version, held):
    reserved(rig, "acme", 40)
    rig.start(steps=(50,))
    rig.turn(3)
    pin(rig, version)
    assert rig.reserved() == held
    unpin(rig)
    assert rig.reserved() == {"v1": 40, "v2": 20}


def test_a_pin_or_unpin_whose_reservation_has_no_room_changes_nothing(rig):
    reserved(rig, "acme", 70)
    reserved(rig, "bolt", 130)
    revision = rig.store.revision()
    with pytest.raises(Conflict, match="minimum of 2 for its 70 reserved slots"):
        pin(rig, "v2")
    assert rig.store.revision() == revision
    reserve(rig.store, rig.act, "bolt", Reservation(pool=MODEL, slots=0))
    pin(rig, "v2")
    retire(rig.store, rig.act, rig.v1)
    with pytest.raises(Conflict, match="No pool would take over"):
        unpin(rig)
    assert rig.reserved() == {"v2": 70}


def test_a_promotion_waits_while_the_pools_could_not_hold_their_reservations(home, store):
    rig = Rig(home, store, gpus=4, least=2)
    reserved(rig, "acme", 70)
    reserved(rig, "bolt", 9)
    pin(rig, "v1")
    rig.start()
    rig.turn(3)
    change_pool(store, rig.act, MODEL, PoolChange(min_replicas=2))
    moves.advance(store, rig.act, Move(model=MODEL, force="a test"), to_the_end=True)
    rig.turn()
    store.execute("UPDATE gpus SET standing = 'cordoned' WHERE uuid IN ('GPU-0', 'GPU-1')")
    view = rig.turn(3)
    assert (view.state, rig.pool().version, rig.reserved()["v1"]) == ("running", "v1", 79)
    assert "Promotion waits" in view.note
    assert len(rig.told("waits")) == 1
    store.execute("UPDATE gpus SET standing = 'usable'")
    assert (rig.turn().state, rig.reserved()) == ("promoted", {"v1": 70, "v2": 9})


@pytest.mark.parametrize("fix", ["rollout unpin", "adapter remove"])
def test_a_dedicated_pool_does_not_cut_a_tenant_off_from_its_version(rig, fix):
    tenant = new_tenant(rig.store)
    pin(rig, "v2")
    if fix == "adapter remove":
        adapter(rig, tenant, rig.v2)
        unpin(rig)
    with pytest.raises(Conflict, match=fix):
        add_pool(rig.store, rig.act, NewPool(model=MODEL, tenant="acme"))
    own = add_pool(rig.store, rig.act, NewPool(model=f"{MODEL}@v2", tenant="acme"))
    assert own.version == "v2"
    with pytest.raises(Conflict, match="pool add"):
        pin(rig, "v1")


def own_pool(rig, model):
    return add_pool(rig.store, rig.act, NewPool(model=model, tenant="acme"))


@pytest.mark.parametrize("fix", ["rollout unpin", "adapter remove"])
def test_removing_one_of_its_pools_does_not_cut_a_tenant_off_from_its_version(rig, fix):
    tenant = new_tenant(rig.store)
    pin(rig, "v2")
    bound, other = own_pool(rig, f"{MODEL}@v2"), own_pool(rig, MODEL)
    if fix == "adapter remove":
        adapter(rig, tenant, rig.v2)
        unpin(rig)
    with pytest.raises(Conflict, match=f"would reach no pool.*{fix}"):
        remove_pool(rig.store, rig.act, bound.name)
    remove_pool(rig.store, rig.act, other.name)
    own = "SELECT id FROM pools WHERE enabled AND tenant_id IS NOT NULL"
    assert rig.store.execute(own).fetchall() == [(bound.id,)]


def test_a_pinned_tenant_goes_back_to_the_shared_pool_of_its_version(rig):
    new_tenant(rig.store)
    pin(rig, "v2")
    remove_pool(rig.store, rig.act, own_pool(rig, f"{MODEL}@v2").name)
    assert not rig.store.value("SELECT 1 FROM pools WHERE enabled AND tenant_id IS NOT NULL")


def test_an_adapter_is_not_sent_back_to_a_shared_pool_that_cannot_load_it(rig):
    tenant = new_tenant(rig.store)
    own = own_pool(rig, MODEL)
    adapter(rig, tenant, rig.v1)
    with pytest.raises(Conflict, match="need lora"):
        remove_pool(rig.store, rig.act, own.name)
    set_profile(rig, {"lora": {"max_rank": 8}})
    remove_pool(rig.store, rig.act, own.name)


@pytest.mark.parametrize(
    "change",
    [
        {"quantization": "fp8"},
        {"kv_dtype": "fp8"},
        {"remote_code": True},
        {"speculative": True},
        {"speculative.tokens": 2},
        {"tool_parser": "mistral"},
        {"reasoning_parser": "deepseek_r1"},
    ],
)
def test_what_changes_answers_is_not_set_on_a_pool(rig, change):
    with pytest.raises(Invalid, match="model add sim-chat --profile"):
        set_profile(rig, change)


@pytest.mark.parametrize(
    "change",
    [{"lora": False}, {"lora.max_rank": 16}, {"lora.max_rank": None}, {"lora.max_loaded": 1}],
)
def test_a_pool_keeps_the_lora_that_its_adapters_need(rig, change):
    set_profile(rig, {"lora.max_rank": 64, "lora.max_active": 1})
    for name in ("acme", "bolt"):
        adapter(rig, new_tenant(rig.store, name), rig.v1, rank=32)
    set_profile(rig, {"lora.max_rank": 32})
    with pytest.raises(Conflict, match="adapter remove"):
        set_profile(rig, change)
    rig.store.execute("UPDATE adapters SET removed_at = 1")
    set_profile(rig, change)


@pytest.mark.parametrize("holders", [("pin",), ("adapter",), ("pin", "adapter")])
def test_closing_a_tenant_frees_the_version_that_it_held(rig, holders):
    tenant = new_tenant(rig.store)
    pin(rig, "v2")
    if "adapter" in holders:
        adapter(rig, tenant, rig.v2)
    if "pin" not in holders:
        unpin(rig)
    assert rig.minimums() == {"v1": 3, "v2": 1}
    close_tenant(rig.store, rig.act, "acme", Stop())
    assert (audience.list_pins(rig.store), list_adapters(rig.store)) == ([], [])
    assert rig.minimums() == {"v1": 4}
