import pytest

from appliance.errors import Conflict, Invalid, NotFound
from appliance.fleet.pool_changes import add_pool, change_pool
from appliance.fleet.pool_orders import NewPool, PoolChange
from appliance.fleet.pools import declare_pools
from appliance.registry.rollouts import audience, moves, scores
from appliance.registry.rollouts.conductor import Conductor
from appliance.registry.rollouts.orders import Abort, Move, TenantChoice
from appliance.registry.versions import deprecate, retire
from appliance.tenants.reservations import Reservation, reserve
from tests.support.accounts import new_tenant
from tests.support.rollout_rig import MODEL, Rig


@pytest.fixture
def rig(home, store):
    return Rig(home, store)


def abort(rig):
    return moves.abort(rig.store, rig.act, Abort(model=MODEL))


def advance(rig, force=None, **more):
    return moves.advance(rig.store, rig.act, Move(model=MODEL, force=force), **more)


def promoted(rig, **terms):
    rig.start(**terms)
    advance(rig, "a test", to_the_end=True)
    assert rig.turn(6).state == "promoted"


def pin(rig, version, tenant="acme"):
    audience.pin(rig.store, rig.act, TenantChoice(model=f"{MODEL}@{version}", tenant=tenant))


def unpin(rig):
    audience.unpin(rig.store, rig.act, TenantChoice(model=MODEL, tenant="acme"))


def test_on_a_full_box_the_champion_lends_step_by_step_and_the_heir_gets_it_all(rig):
    rig.start(warm_seconds=60)
    waiting = rig.turn(3, obey=False)
    assert (waiting.percent, waiting.next_percent) == (0, 5)
    assert "from 4 to 3" in rig.told("borrows")[0]
    assert (rig.turn(2).percent, rig.minimums()) == (5, {"v1": 3, "v2": 1})
    assert (rig.pass_step().percent, rig.minimums()) == (25, {"v1": 3, "v2": 1})
    assert (rig.pass_step().percent, rig.minimums()) == (50, {"v1": 2, "v2": 2})
    assert (rig.pass_step().state, rig.minimums()) == ("promoted", {"v1": 1, "v2": 3})
    assert rig.pool().version == "v2"
    rig.turn(seconds=60)
    assert rig.minimums() == {"v2": 4}
    assert not rig.pool().sized_by_operator
    assert not rig.store.value("SELECT count(*) FROM pool_loans")
    with pytest.raises(Conflict, match="no longer kept"):
        abort(rig)


def test_an_abort_gives_back_what_was_lent(rig):
    rig.start(steps=(50,))
    rig.turn(3)
    abort(rig)
    assert rig.minimums() == {"v1": 4, "v2": 0}
    assert not rig.store.value("SELECT count(*) FROM splits")
    rig.turn(4)
    assert rig.minimums() == {"v1": 4}


@pytest.mark.parametrize("least", [2, 3])
def test_a_size_that_the_operator_sets_meanwhile_stands(rig, least):
    rig.start()
    rig.turn(3)
    assert rig.minimums()["v1"] == 3
    change_pool(rig.store, rig.act, MODEL, PoolChange(min_replicas=least))
    abort(rig)
    assert rig.minimums()["v1"] == least


def test_an_operators_minimum_is_not_borrowed_from_so_it_says_so_and_waits(rig):
    change_pool(rig.store, rig.act, MODEL, PoolChange(min_replicas=4))
    rig.start()
    assert "No GPU is free" in rig.turn(5).note
    assert (rig.minimums(), len(rig.told("waits"))) == ({"v1": 4, "v2": 0}, 1)
    change_pool(rig.store, rig.act, MODEL, PoolChange(min_replicas=3))
    assert rig.turn(3).percent == 5


def test_a_champion_that_needs_every_engine_lends_none(rig):
    rig.start()
    rig.keep_busy(60)
    assert "No GPU is free" in rig.turn().note
    assert rig.turn(3).percent == 5


def test_reserved_slots_and_dedicated_pools_are_never_borrowed_from(home, store):
    rig = Rig(home, store, least=3)
    new_tenant(store, "solo")
    new_tenant(store, tier="reserved")
    add_pool(store, rig.act, NewPool(model=MODEL, tenant="solo"))
    reserve(store, rig.act, "acme", Reservation(pool=MODEL, slots=129))
    rig.start()
    assert rig.turn(3).percent == 0
    assert rig.minimums() == {"v1": 3, "v2": 0}


def test_terms_follow_the_champion_there_and_back_and_dedicated_pools_stay(home, store):
    rig = Rig(home, store, gpus=8, least=2)
    new_tenant(store, "solo")
    new_tenant(store, tier="reserved")
    add_pool(store, rig.act, NewPool(model=MODEL, tenant="solo"))
    terms = PoolChange(min_replicas=2, max_replicas=5, weight=3, schedule=("9-17 3",))
    change_pool(store, rig.act, MODEL, terms)
    reserve(store, rig.act, "acme", Reservation(pool=MODEL, slots=70))

    def terms_now():
        p = rig.pool()
        return p.min_replicas, p.max_replicas, p.weight, p.schedule, p.reserved_slots

    before = terms_now()
    rig.start(steps=(10,))
    rig.turn(3)
    assert rig.pool(f"{MODEL}@v2").reserved_slots == 7
    rig.pass_step()
    assert (rig.pool().version, terms_now()) == ("v2", before)
    abort(rig)
    assert (rig.pool().version, terms_now()) == ("v1", before)
    promoted(rig, warm_seconds=0)
    rig.turn(4)
    assert rig.minimums() == {"v2": 2}
    assert rig.pool(f"{MODEL}:solo").version == "v1"
    with pytest.raises(Conflict, match="own pools"):
        pin(rig, "v2", "solo")


def test_a_restarted_controller_reads_the_step_again_and_no_row_twice(rig):
    rig.start(hold_seconds=1000)
    rig.turn(3)
    rig.record("champion", 7)
    rig.record("challenger", 5)
    rig.record("challenger", 3, admitted_at=0)
    rig.record("challenger", 3, rollout_id=None)
    rig.record("shadow", 2, tenant_id=0)
    first = rig.turn(3).verdict
    errors = first.comparisons[0]
    assert (errors.champion_samples, errors.challenger_samples, first.shadow_answers) == (7, 5, 2)
    rig.conductor = Conductor(0.85)
    assert rig.turn().verdict.comparisons == first.comparisons


def test_one_tenant_decides_only_where_nobody_else_uses_the_model(rig):
    users = [new_tenant(rig.store, name).id for name in ("acme", "bolt")]
    for tenant_id in users:
        rig.store.execute(
            "INSERT INTO totals VALUES (?, '2999-01-01', '', ?, 0, 100, 0, 0, 0, 0)",
            [tenant_id, MODEL],
        )
    rig.start()
    rig.turn(3)
    rig.record("champion", 200)
    rig.record("challenger", 50, failed=True)
    assert rig.turn(3).verdict.outcome == "ask"
    assert len(rig.told("asks")) == 1
    rig.store.execute("DELETE FROM totals WHERE tenant_id = ?", users[1:])
    assert rig.turn().state == "rolled_back"
    assert rig.minimums()["v1"] == 4


def test_a_person_goes_on_after_a_verdict_or_with_a_reason(rig):
    rig.start(manual=True)
    rig.turn(3)
    with pytest.raises(Conflict, match="needs 20 requests"):
        advance(rig)
    assert rig.pass_step().percent == 5
    advance(rig)
    assert rig.turn(3).percent == 25
    with pytest.raises(Conflict, match="moved on"):
        moves.advance(rig.store, rig.act, Move(model=MODEL, force="seen before", from_step=0))
    advance(rig, "in a hurry")
    assert rig.turn(3).percent == 50
    assert rig.store.value("SELECT count(*) FROM audit WHERE after LIKE '%in a hurry%'") == 1


def test_a_step_that_passed_is_put_to_a_person_if_it_worsens_while_the_pool_grows(rig):
    rig.start(steps=(5, 50))
    rig.turn(3)
    for arm in ("champion", "challenger"):
        rig.record(arm, 40, completion_tokens=10)
    assert rig.turn(3, obey=False).next_percent == 50
    rig.record("challenger", 400, completion_tokens=100)
    held = rig.turn(4)
    assert (held.percent, held.next_percent, held.verdict.outcome) == (5, None, "ask")
    advance(rig)
    assert rig.turn(3).percent == 50


def test_a_score_is_kept_once_compared_and_forgotten(rig):
    rig.start(hold_seconds=1000)
    rig.turn(3)
    rig.record("challenger", 1, id="mine")
    for _ in range(2):
        scores.keep(rig.store, 1, None, "chatcmpl-mine", 0.25)
    with pytest.raises(Invalid, match="cannot be changed"):
        scores.keep(rig.store, 1, None, "mine", 1)
    with pytest.raises(NotFound):
        scores.keep(rig.store, 2, None, "mine", 1)
    shown = rig.turn(2).verdict.comparisons[-1]
    assert (shown.challenger, shown.challenger_samples) == (0.25, 1)
    abort(rig)
    rig.turn()
    assert not rig.store.value("SELECT count(*) FROM scores")


@pytest.mark.parametrize("failure", ["never ready", "gives up", "errors"])
def test_stop_and_replace_reverts_by_itself(rig, failure):
    rig.start(replace=True)
    rig.turn(obey=False)
    assert (rig.minimums(), rig.pool().max_replicas) == ({"v1": 0, "v2": 4}, 0)
    if failure == "gives up":
        pool_id = rig.pool(f"{MODEL}@v2").id
        rig.store.execute("INSERT INTO pool_status VALUES (?, 1, 4, 0, 'No memory.', 1)", [pool_id])
    if failure == "errors":
        rig.turn(2)
        rig.record("challenger", 30, failed=True)
    assert rig.turn(seconds=1801 if failure == "never ready" else 1).state == "rolled_back"
    assert (rig.minimums(), rig.pool().max_replicas) == ({"v1": 4, "v2": 0}, 4)


def test_a_replacement_that_fills_the_box_is_promoted_and_can_be_taken_back(rig):
    rig.version("wide", tensor_parallel=4)
    rig.start("wide", replace=True)
    rig.turn(3)
    rig.record("challenger", 20)
    assert "kept cold" in rig.turn(4).note
    assert (rig.pool().version, rig.minimums()) == ("wide", {"v1": 0, "wide": 1})
    abort(rig)
    assert (rig.pool().version, rig.minimums()) == ("v1", {"v1": 4, "wide": 0})


@pytest.mark.parametrize("holder", ["pinned tenant", "adapter"])
def test_a_version_that_is_still_needed_keeps_its_pool_until_it_is_not(rig, holder):
    tenant = new_tenant(rig.store)
    if holder == "adapter":
        row = {"tenant_id": tenant.id, "name": "mine", "model_id": rig.v1, "created_at": 0}
        rig.store.insert("adapters", digest="0", rank=8, **row)
    else:
        pin(rig, "v1")
    with pytest.raises(Conflict, match=f"cut off 1 {holder}"):
        rig.start(replace=True)
    promoted(rig, warm_seconds=0)
    rig.turn(5)
    assert rig.minimums() == {"v1": 1, "v2": 3}
    [told] = rig.told("version_kept")
    assert holder in told
    unpin(rig) if holder != "adapter" else rig.store.execute("UPDATE adapters SET removed_at = 1")
    rig.turn()
    assert rig.minimums() == {"v2": 4}


def test_a_pin_gets_an_engine_or_is_refused(rig):
    new_tenant(rig.store)
    pin(rig, "v2")
    assert rig.minimums() == {"v1": 3, "v2": 1}
    unpin(rig)
    assert rig.minimums() == {"v1": 4}
    change_pool(rig.store, rig.act, MODEL, PoolChange(min_replicas=4))
    with pytest.raises(Conflict, match="no GPU"):
        pin(rig, "v2")
    assert (audience.list_pins(rig.store), rig.minimums()) == ([], {"v1": 4})


def test_retiring_the_borrower_ends_the_loan(rig):
    new_tenant(rig.store)
    pin(rig, "v2")
    retire(rig.store, rig.act, rig.v2)
    rig.conductor.one_round(rig.store, rig.now)
    assert rig.minimums() == {"v1": 4}


@pytest.mark.parametrize(
    ("terms", "error", "words"),
    [
        ({"version": "v1"}, Conflict, "champion already"),
        ({"version": "raw"}, Conflict, "model gate"),
        ({"steps": (50, 5)}, Invalid, "rising"),
        ({"steps": (100,)}, Invalid, "rising"),
        ({"steps": (float("nan"),)}, Invalid, "rising"),
        ({"samples": 1}, Invalid, "samples"),
        ({"hold_seconds": -1}, Invalid, "hold_seconds"),
        ({"shadow_percent": 101}, Invalid, "shadow"),
        ({"replace": True, "steps": (5,)}, Invalid, "--replace"),
        ({"allow": ("nobody",)}, NotFound, "nobody"),
    ],
)
def test_a_refused_start_changes_nothing(rig, terms, error, words):
    rig.version("raw", live=False)
    revision = rig.store.revision()
    with pytest.raises(error, match=words):
        rig.start(**terms)
    assert rig.store.revision() == revision


def test_a_model_has_one_rollout_at_a_time(rig):
    rig.start()
    with pytest.raises(Conflict, match="in a rollout already"):
        rig.start()


def test_a_challenger_that_lost_while_its_model_was_not_served_does_not_come_back(rig):
    rig.start(steps=(50,))
    rig.turn(3)
    declare_pools(rig.store, [], "simulated", rig.gpus, rig.now)
    assert rig.turn(6).state == "aborted"
    declare_pools(rig.store, [rig.v1], "simulated", rig.gpus, rig.now)
    assert [*rig.minimums()] == ["v1"]


def test_a_new_up_does_not_end_the_loan_to_a_version_that_is_kept(rig):
    promoted(rig, warm_seconds=600)
    # As `up` does on a real box.
    rig.store.update("pools", rig.pool().id, min_replicas=4)
    rig.turn(obey=False)
    assert rig.minimums() == {"v1": 1, "v2": 3}
    rig.turn(seconds=600)
    assert rig.minimums() == {"v2": 4}


def test_a_deprecated_version_does_not_challenge(rig):
    deprecate(rig.store, rig.act, rig.v2, rig.now + 1)
    with pytest.raises(Conflict, match="--cancel"):
        rig.start()


def test_a_challenger_is_not_deprecated_in_its_rollout(rig):
    rig.start()
    with pytest.raises(Conflict, match="rollout abort"):
        deprecate(rig.store, rig.act, rig.v2, rig.now + 1)
    assert deprecate(rig.store, rig.act, rig.v1, rig.now + 1).state == "deprecated"


@pytest.mark.parametrize("has_pool", [False, True])
def test_a_live_version_succeeds_a_retired_champion_at_once(rig, has_pool):
    if has_pool:
        new_tenant(rig.store, tier="reserved")
        reserve(rig.store, rig.act, "acme", Reservation(pool=MODEL, slots=70))
        pin(rig, "v2")
    retire(rig.store, rig.act, rig.v1)
    with pytest.raises(Conflict, match="drop --steps"):
        rig.start(steps=(5,))
    rig.start()
    view = rig.turn(5)
    assert (view.state, view.rollback_until) == ("promoted", None)
    assert rig.store.value("SELECT model_id FROM offers") == rig.v2
    assert (rig.minimums(), rig.pool().max_replicas) == ({"v2": 1 + has_pool}, 4)
