import contextlib
import random
from itertools import pairwise

import pytest

from appliance.billing.money import parse_amount
from appliance.billing.price import PriceList, approved_prices
from appliance.billing.price_book import list_prices
from appliance.billing.price_changes import (
    Approval,
    Audience,
    NewPrice,
    approve_price,
    end_own_price,
    seed_list_price,
    set_price,
    withdraw_price,
)
from appliance.billing.tuning import BillingSettings
from appliance.clock import DAY, SECOND, to_datetime
from appliance.errors import Conflict, Forbidden, Invalid, NotFound
from appliance.tenants import audit
from appliance.tenants.audit import Act
from appliance.tenants.operators import NewOperator, add_operator, remove_operator
from tests.support.accounts import ACT, MANIFEST, NOW, new_tenant

RULES = BillingSettings()
MODEL = MANIFEST.name


@pytest.fixture(autouse=True)
def acme(store):
    seed_list_price(store, MANIFEST, NOW - 100 * DAY)
    add_operator(store, ACT, NewOperator(name="admin", role="admin"))
    return new_tenant(store, tier="reserved")


def propose(store, output=None, *, days=None, at=NOW, rules=RULES, **more):
    new = NewPrice(
        model=MODEL,
        output_nano=output and parse_amount(output),
        effective_at=None if days is None else to_datetime(NOW + days * DAY),
        **more,
    )
    return set_price(store, Act("admin", at), new, rules)


def approve(store, price, by="second", at=NOW, **approval):
    return approve_price(store, Act(by, at), price.id, Approval(**approval), RULES)


def paid(store, at=NOW, tier="reserved", tenant_id=1):
    """The output price that the gateway would stamp."""
    return PriceList(approved_prices(store)).in_force(MODEL, tier, tenant_id, at).output_nano / 1e9


def test_the_manifests_price_is_only_the_first(store):
    propose(store, "5")
    seed_list_price(store, MANIFEST, NOW + DAY)
    assert (paid(store, NOW - 1), paid(store, NOW + DAY)) == (4.4, 5)


def test_a_clock_that_is_set_back_leaves_no_model_without_a_price(store):
    propose(store, "5")
    propose(store, "3", tenant="acme", days=1)
    assert [paid(store, NOW + days * DAY) for days in (-200, -1, 0, 1)] == [4.4, 4.4, 5, 3]


def test_a_price_is_never_back_dated(store):
    with pytest.raises(Invalid, match="past"):
        propose(store, "5", days=-1)
    approve(store, propose(store, "50"), at=NOW + DAY)
    assert (paid(store, NOW + DAY - 1), paid(store, NOW + DAY)) == (4.4, 50)


def test_the_most_specific_price_wins_and_inherits_what_is_left_out(store):
    propose(store, "4", tier="reserved", input_nano=parse_amount("1"))
    own = propose(store, "3", tenant="ACME")
    assert (own.tenant, own.input_nano, own.cached_nano) == ("acme", 10**9, 260_000_000)
    assert [paid(store), paid(store, tenant_id=2), paid(store, NOW, "shared", 2)] == [3, 4, 4.4]


@pytest.mark.parametrize(
    ("change", "state"),
    [
        ({"output": "8.8"}, "in_force"),
        ({"output": "8.800000001"}, "pending"),
        ({"output": "2.2"}, "in_force"),
        ({"output": "2.199999999"}, "pending"),
        ({"output": "0"}, "pending"),
        ({"cached_nano": 0}, "pending"),
        ({"input_nano": 3 * 10**9}, "pending"),
        ({"output": "1", "tier": "shared"}, "pending"),
        ({"output": "1", "tenant": "acme", "days": 9}, "pending"),
    ],
)
def test_a_large_change_or_one_to_zero_waits(store, change, state):
    price = propose(store, **change)
    assert price.state == state
    assert bool(price.pending_because) == (len(approved_prices(store)) == 1) == (state == "pending")


def test_the_factor_is_a_setting(store):
    assert propose(store, "5", rules=BillingSettings(price_change_factor=1.1)).state == "pending"


def test_only_a_second_operator_approves_where_there_is_one(store):
    add_operator(store, ACT, NewOperator(name="second", role="billing"))
    with pytest.raises(Forbidden, match="second"):
        propose(store, "50", sole_operator=True)
    price = propose(store, "50")
    for flag in (False, True):
        with pytest.raises(Forbidden, match="second"):
            approve(store, price, by="admin", sole_operator=flag)
    assert paid(store) == 4.4
    assert approve(store, price).approved_by == "second"
    assert paid(store) == 50
    with pytest.raises(Conflict, match="nothing to approve"):
        approve(store, price)


def test_a_sole_operator_needs_the_flag(store):
    for name, role in [("a", "read-only"), ("b", "payments"), ("c", "admin")]:
        add_operator(store, ACT, NewOperator(name=name, role=role))
    remove_operator(store, ACT, "c")
    price = propose(store, "50")
    with pytest.raises(Forbidden, match="--sole-operator"):
        approve(store, price, by="admin")
    assert approve(store, price, by="admin", sole_operator=True).state == "in_force"
    assert propose(store, "500", at=NOW + 1, sole_operator=True).approved_by == "admin"


def test_a_scheduled_step_is_compared_with_what_it_would_replace(store):
    assert propose(store, "8", days=10).state == "scheduled"
    assert propose(store, "2.5", days=20).state == "pending"
    assert propose(store, "15", days=20).state == "scheduled"


def test_a_step_cannot_make_a_later_one_large(store):
    propose(store, "8", days=10)
    assert "from 2.50 to 8.00" in propose(store, "2.5", days=5).pending_because
    propose(store, "8", days=3, tenant="acme")
    assert propose(store, "3", days=2, tier="reserved").state == "pending"


def test_withdrawing_a_step_cannot_make_a_later_one_large(store):
    first, second = propose(store, "8", days=10), propose(store, "15", days=20)
    with pytest.raises(Conflict, match="later prices first"):
        withdraw_price(store, ACT, first.id, RULES)
    for price in (second, first):
        assert withdraw_price(store, ACT, price.id, RULES).state == "withdrawn"
    assert paid(store, NOW + 30 * DAY) == 4.4
    with pytest.raises(Conflict, match="has begun"):
        withdraw_price(store, ACT, 1, RULES)


def test_quick_small_steps_count_as_one_move(store):
    propose(store, "8")
    assert propose(store, "15", at=NOW + SECOND).state == "pending"
    assert propose(store, "15", at=NOW + SECOND, tenant="acme").state == "pending"
    assert propose(store, "15", at=NOW + DAY).state == "in_force"


def test_an_approved_price_is_the_new_base_and_blocks_no_small_change(store):
    approve(store, propose(store, "50", days=10))
    assert propose(store, "4.5").state == "in_force"
    assert propose(store, "55", at=NOW + 10 * DAY + SECOND).state == "in_force"


def test_ending_a_tenants_own_price_follows_the_same_rules(store):
    whose = Audience(model=MODEL, tenant="acme")
    propose(store, "4", tenant="acme", at=NOW - 9 * DAY)
    approve(store, propose(store, "1", tenant="acme"))
    with pytest.raises(Conflict, match=r"from 1\.00 to 4\.40"):
        end_own_price(store, Act("admin", NOW + 1), whose, RULES)
    approve(store, propose(store, "4.3", tenant="acme", at=NOW + 2), at=NOW + 2)
    assert end_own_price(store, Act("admin", NOW + 3), whose, RULES).id == 1
    assert paid(store, NOW + 3) == 4.4


def test_the_list_shows_each_rows_state_and_the_audit_what_it_replaced(store):
    propose(store, "5"), propose(store, "6", days=3), propose(store, "60", days=4)
    states = [price.state for price in list_prices(store, NOW, RULES, MODEL, history=True)]
    assert states == ["replaced", "in_force", "scheduled", "pending"]
    assert len(list_prices(store, NOW, RULES, None, history=False)) == 3
    [entry] = audit.entries(store, limit=1, subject=f"model {MODEL}")
    assert (entry.before["output_nano"], entry.after["output_nano"]) == (6 * 10**9, 60 * 10**9)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({}, Invalid),
        ({"output_nano": -1}, Invalid),
        ({"output_nano": 2**63}, Invalid),
        ({"cached_nano": 2 * 10**9}, Invalid),
        ({"output_nano": 1, "tier": "shared", "tenant": "acme"}, Invalid),
        ({"output_nano": 1, "tenant": "nobody"}, NotFound),
        ({"output_nano": 1, "model": "org/chta"}, NotFound),
    ],
)
def test_a_bad_price_is_refused(store, change, error):
    with pytest.raises(error):
        set_price(store, ACT, NewPrice(**{"model": MODEL} | change), RULES)
    assert store.value("SELECT count(*) FROM prices") == 1


@pytest.mark.parametrize("seed", range(3))
def test_no_order_of_unapproved_changes_makes_anyones_price_jump(store, seed):
    dice, made = random.Random(seed), []
    for _ in range(60):
        whose = dice.choice([{}, {"tier": "reserved"}, {"tenant": "acme"}])
        made.append(propose(store, str(dice.randint(1, 20)), days=dice.randint(1, 12), **whose))
        if dice.random() < 0.4:
            with contextlib.suppress(Conflict):
                withdraw_price(store, ACT, dice.choice(made).id, RULES)
        prices = PriceList(approved_prices(store))
        for viewer in [("shared", 2), ("reserved", 2), ("reserved", 1)]:
            days = [prices.in_force(MODEL, *viewer, NOW + d * DAY).output_nano for d in range(14)]
            assert all(max(pair) <= 2 * min(pair) for pair in pairwise(days))
    assert {price.state for price in made} == {"scheduled", "pending"}
