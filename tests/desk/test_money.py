"""Holds, the clamp and settlement, through the desk and a real store."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance import clock
from appliance.billing import journal
from appliance.billing.charges import Charge, Ending, OpenRequest
from appliance.billing.credit import TopUp, top_up
from appliance.billing.holds import Hold, Purse, plan_hold
from appliance.billing.money import NANO
from appliance.billing.price import Rates
from appliance.gateway.desk.desk import Left
from appliance.gateway.messages import Dispatched, Report
from appliance.protocol.meter import Counts
from appliance.tenants.keys import KeyTerms
from appliance.tenants.tenants import get_tenant
from bench.desk_rig import LIST_RATES
from bench.ledger_soak import Soak

# A prompt of 100 tokens costs 1, and an output token 0.002.
DEAR = Rates(10_000 * NANO, 0, 2_000 * NANO)


def account(rig, name="acme"):
    tenant = get_tenant(rig.store, name)
    return tenant.balance_nano, tenant.held_nano, tenant.arrears_nano


def records(rig):
    return rig.store.rows(dict, "SELECT * FROM requests ORDER BY seq")


def test_the_reference_cost():
    assert LIST_RATES.cost(27_147, 27_146, 351) == 8_603_760


def test_a_cost_is_rounded_once_and_half_up():
    assert Rates(499_999, 0, 0).cost(1, 0, 0) == 0
    assert Rates(500_000, 0, 0).cost(1, 0, 0) == 1
    assert Rates(300_000, 0, 300_000).cost(1, 0, 1) == 1


@pytest.mark.parametrize(("n", "max_tokens"), [(1, 4_500), (4, 1_125)])
def test_funds_lower_max_tokens(rig, n, max_tokens):
    rig.set_price(DEAR)
    answer = rig.admit(rig.tenant("acme", "10"), max_tokens=30_000, n=n)
    assert (answer.max_tokens, answer.lowered_by) == (max_tokens, "balance")
    assert account(rig) == (10 * NANO, 10 * NANO, 0)


def test_a_balance_below_the_prompt_is_a_402(rig):
    rig.set_price(DEAR)
    assert rig.admit(rig.tenant("acme", "0.5")).fault.status == 402
    assert account(rig) == (NANO // 2, 0, 0)


def test_money_that_is_only_held_is_a_429_and_never_a_shorter_answer(rig):
    rig.set_price(DEAR)
    key = rig.tenant("acme", "10")
    first = rig.admit(key, max_tokens=3_000)
    refused = rig.admit(key, max_tokens=3_000).fault
    assert (refused.status, refused.code) == (429, "funds_held")
    rig.finish(first.id, Counts(100, 0, 10))
    assert rig.admit(key, max_tokens=3_000).max_tokens == 3_000


def test_a_free_model_needs_no_balance(rig):
    rig.set_price(Rates(0, 0, 0))
    answer = rig.admit(rig.tenant("acme", "0"), max_tokens=500)
    assert (answer.max_tokens, answer.lowered_by) == (500, None)


@given(
    rates=st.builds(Rates, st.integers(0, 10**10), st.just(0), st.integers(0, 10**10)),
    left=st.integers(0, 10**7),
    prompt=st.integers(1, 5000),
    n=st.integers(1, 8),
    wanted=st.integers(1, 5000),
)
def test_a_hold_fits_its_purse_and_one_more_token_would_not(rates, left, prompt, n, wanted):
    hold = plan_hold(rates, [Purse("balance", left, 0)], prompt, n, wanted)
    tokens = hold.max_tokens if isinstance(hold, Hold) else 0
    if isinstance(hold, Hold):
        assert rates.cost(prompt, 0, n * tokens) == hold.amount_nano <= left
    if tokens < wanted:
        assert prompt * rates.input_nano + n * (tokens + 1) * rates.output_nano > left * 10**6


@pytest.mark.parametrize(
    ("outcome", "counts", "charged"),
    [
        ("completed", Counts(90, 64, 7), Charge(90, 64, 7, 83_840)),
        ("client_left", None, Charge()),
        ("client_left", Counts(), Charge(100, 0, 0, 140_000, estimated=True)),
        ("client_left", Counts(90, None, 7), Charge(90, 0, 7, 156_800, estimated=True)),
        ("refused", Counts(), Charge()),
        ("engine_failed", Counts(90, 0, 0), Charge()),
        ("deadline", Counts(), Charge()),
        ("engine_failed", Counts(90, 64, 7), Charge(90, 64, 7, 83_840)),
        ("completed", Counts(90, 500, 7), Charge(90, 90, 7, 54_200)),
    ],
)
def test_each_ending_has_its_charge(rig, outcome, counts, charged):
    assert rig.finish(rig.admit(rig.tenant("acme", "1")).id, counts, outcome) == charged
    assert account(rig) == (NANO - charged.cost_nano, 0, 0)
    [record] = records(rig)
    assert (record["cost_nano"], record["estimated"]) == (charged.cost_nano, charged.estimated)


@pytest.mark.parametrize(
    ("counts", "prompt", "output"),
    [(Counts(-1, 0, 7), 90, 7), (Counts(10**9, 0, 7), 90, 7), (Counts(90, -1, 7), 90, 7)]
    + [(Counts(90, 0, output), 90, 5) for output in (-1, 10**9)],
)
def test_an_impossible_count_is_set_aside_with_an_alert(rig, counts, prompt, output):
    request = rig.admit(rig.tenant("acme", "1")).id
    rig.step([(1, Report([(request, Counts(90, 0, 5))]))])
    cost = LIST_RATES.cost(prompt, 0, output)
    assert rig.finish(request, counts) == Charge(prompt, 0, output, cost, estimated=True)
    rig.pass_time(1)
    rig.step()
    assert rig.store.value("SELECT kind FROM events WHERE severity = 'alert'") == "counts_set_aside"


def test_what_the_credit_line_cannot_cover_is_owed_until_a_top_up(rig):
    rig.set_price(DEAR)
    key = rig.tenant("acme", "1", credit_line_nano=NANO)
    request = rig.admit(key).id
    rig.finish(request, Counts(300, 0, 0))
    assert account(rig) == (-NANO, 0, NANO)
    assert rig.store.value("SELECT charge FROM arrears WHERE state = 'owed'") == request
    rig.set_price(Rates(0, 0, 0))
    assert rig.admit(key).fault.code == "in_arrears"
    top_up(rig.store, rig.act, "acme", TopUp(amount_nano=5 * NANO))
    assert account(rig) == (3 * NANO, 0, 0)
    assert isinstance(rig.admit(key), Dispatched)


def test_holds_count_against_a_budget_and_a_request_stays_in_its_month(rig):
    rig.set_price(DEAR)
    key = rig.tenant("acme", "100", budget_nano=2 * NANO)
    january = rig.admit(key, max_tokens=3_000)
    assert (january.max_tokens, january.lowered_by) == (500, "budget")
    assert rig.admit(key).fault.code == "funds_held"
    rig.pass_time(20 * 86_400)
    february = rig.admit(key, max_tokens=3_000)
    assert february.max_tokens == 500
    for request in (january, february):
        rig.finish(request.id, Counts(100, 0, 500))
    assert [record["day"] for record in records(rig)] == ["2027-01-15", "2027-02-04"]
    assert rig.admit(key).fault.code == "budget_exceeded"


@pytest.mark.parametrize("monthly", [True, False])
def test_a_key_s_spend_limit(rig, monthly):
    rig.set_price(DEAR)
    key = rig.tenant(
        "acme", "100", KeyTerms(spend_limit_nano=2 * NANO, spend_limit_monthly=monthly)
    )
    rig.finish(rig.admit(key).id, Counts(100, 0, 100))
    assert rig.admit(key).fault.code == "key_spend_limit_exceeded"
    rig.pass_time(20 * 86_400)
    assert isinstance(rig.admit(key), Dispatched) == monthly


def test_the_price_is_stamped_at_admission(rig):
    key = rig.tenant("acme", "10")
    rig.set_price(DEAR, starts=rig.now.at + clock.MINUTE)
    before = rig.admit(key).id
    rig.pass_time(60)
    after = rig.admit(key).id
    assert rig.finish(before, Counts(100, 0, 0)).cost_nano == 140_000
    assert rig.finish(after, Counts(100, 0, 0)).cost_nano == NANO


def test_a_late_settlement_never_lands_in_a_closed_month(rig):
    request = rig.admit(rig.tenant("acme", "1")).id
    rig.store.execute("UPDATE box SET open_from = '2027-02-01'")
    rig.finish(request, Counts(100, 0, 1))
    assert rig.store.value("SELECT day FROM totals") == "2027-02-01"


def test_holding_or_settling_twice_does_nothing(rig):
    rig.admit(rig.tenant("acme", "1"))
    [request] = rig.store.rows(OpenRequest, "SELECT * FROM open_requests")
    with rig.store.write():
        for _ in range(2):
            journal.write_hold(rig.store.connection, request)
            ending, charge = Ending("completed", 200), Charge(1, 0, 1, 5)
            journal.write_settlement(rig.store.connection, request, ending, charge, 0)
    assert account(rig) == (NANO - 5, 0, 0)
    assert len(records(rig)) == 1


def test_a_dead_worker_s_requests_are_settled_at_their_checkpoints(rig):
    key = rig.tenant("acme", "1")
    lost, kept = rig.admit(key, worker=1).id, rig.admit(key, worker=2).id
    rig.step([(1, Report([(lost, Counts(100, 0, 40))])), (1, Left())])
    assert [(r["id"], r["completion_tokens"], r["outcome"]) for r in records(rig)] == [
        (lost, 40, "gateway_died")
    ]
    assert rig.store.value("SELECT id FROM open_requests") == kept


def test_another_desk_s_rows_are_swept_only_once_its_lock_is_free(rig):
    rig.admit(rig.tenant("acme", "1"))
    old, old_store = rig.desk_id, rig.desk_store
    rig.start_desk()
    rig.pass_time(400 * 86_400)
    rig.step()
    assert records(rig) == []
    old_store.close()
    rig.live_desks.remove(old)
    rig.pass_time(1)
    rig.step()
    assert account(rig) == (NANO - 140_000, 0, 0)


@pytest.mark.parametrize("seed", [1, 2])
def test_the_ledger_equation_holds_at_every_step(tmp_path, seed):
    soak = Soak(tmp_path, seed)
    soak.run(1500)
    soak.rig.close()
    for seen in ("admitted", "admitted on grace", "kill_desk", "steps in arrears"):
        assert soak.done[seen], f"this seed never reached: {seen}"
