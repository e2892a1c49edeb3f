"""A surge on a full pool, second by second: the cause is right from the page's first moment."""

import itertools
from collections import deque

import pytest

from appliance.clock import SECOND, day_of
from tests.support.slo_rig import MODEL, SLOW, SloRig

# Requests a second, by tenant. The pool serves up to 8.
USUAL, BURST, NOISY = (2, 1, 1, 1), (12, 6, 6, 6), (2, 1, 20, 1)
_ids = itertools.count()


class FairPool:
    """Serves its tenants in turn, and sheds the newest of the longest backlog."""

    def __init__(self, rig, places):
        self.rig, self.places = rig, places
        self.backlogs = [deque() for _ in USUAL]

    def second(self, rates):
        rig, room = self.rig, 8
        for backlog, rate in zip(self.backlogs, rates, strict=True):
            backlog.extend([rig.now] * rate)
        while room and any(self.backlogs):
            for tenant, backlog in enumerate(self.backlogs):
                if room and backlog:
                    room -= 1
                    self._serve(tenant, backlog.popleft())
        while sum(map(len, self.backlogs)) > self.places:
            tenant, longest = max(enumerate(self.backlogs), key=lambda each: len(each[1]))
            longest.pop()
            rig.refuse(1, tenant=tenant)
        self.show_waiting()
        rig.tick(1)

    def _serve(self, tenant, came):
        waited = self.rig.now - came
        times = {"queue_us": waited, "first_token_us": waited + 1000, "duration_us": waited + 2000}
        self.rig.serve(1, tenant, admitted_at=came, **times)

    def show_waiting(self):
        store = self.rig.store
        zeros = "price_id input_nano cached_nano output_nano hold_nano completion_tokens streamed"
        row = dict.fromkeys(zeros.split(), 0) | dict.fromkeys(("key_id", "endpoint"), "-")
        row |= {"tier": "shared", "model": MODEL, "pool_id": self.rig.pool_id}
        row |= {"day": day_of(self.rig.now), "counted_prompt_tokens": 100}
        [row["desk"]] = self.rig.alive
        with store.write():
            store.execute("DELETE FROM open_requests")
            for tenant, backlog in zip(self.rig.tenants, self.backlogs, strict=True):
                for came in backlog:
                    own = {"id": f"open{next(_ids)}", "tenant_id": tenant, "admitted_at": came}
                    store.insert("open_requests", **own, **row)

    def causes_until_resolved(self, rates, seconds):
        """The first cause of each new page, at every second from its first on."""
        earlier, causes = {alert.id for alert in self.rig.alerts(resolved=True)}, []
        for second in range(200):
            self.second(rates if second < seconds else USUAL)
            pages = [alert for alert in self.rig.alerts(resolved=True) if alert.urgency == "page"]
            pages = [page for page in pages if page.id not in earlier]
            causes += [named(self.rig.explain(page.id)) for page in pages]
            if pages and all(page.resolved_at for page in pages):
                return set(causes)
        raise AssertionError("no page came and went")


def named(explanation):
    first = explanation.causes[0]
    return first.text.split()[1] if first.cause == "tenant" else first.cause


@pytest.fixture
def rig(home, store):
    return SloRig(home, store, slo={"speed_up": 120})


def settle(rig, rates=USUAL, every=5, seconds=90):
    def traffic():
        for tenant, rate in enumerate(rates):
            rig.serve(round(rate * 5), tenant)

    rig.run(seconds // every, traffic, every, alerts=False)


# Tallies are of 5 s, and refusals of a minute: it begins at the edge of each, and within.
@pytest.mark.parametrize("late", [0, 27])
@pytest.mark.parametrize("places", [12, 1000], ids=["shed", "waiting"])
@pytest.mark.parametrize(("rates", "cause"), [(NOISY, "t2"), (BURST, "demand")])
def test_the_cause_is_the_same_at_every_second_of_a_page(rig, rates, cause, places, late):
    settle(rig)
    pool = FairPool(rig, places)
    for _ in range(late):
        pool.second(USUAL)
    assert pool.causes_until_resolved(rates, 6) == {cause}


def test_a_tenant_that_sent_all_at_once_is_named_while_its_backlog_lasts(rig):
    settle(rig)
    assert FairPool(rig, 1000).causes_until_resolved((2, 1, 90, 1), 1) == {"t2"}


def test_a_mild_incident_is_not_taken_for_the_worse_one_before_it(rig):
    settle(rig)
    rig.run(5, lambda: [rig.refuse(100, tenant=each) for each in range(4)], 2, alerts=False)
    settle(rig, seconds=40)
    assert FairPool(rig, 1000).causes_until_resolved(NOISY, 6) == {"t2"}


def test_a_flood_is_named_before_any_of_it_has_been_slow(rig):
    settle(rig)
    FairPool(rig, 1000).second((2, 1, 200, 1))
    found = rig.explain(MODEL)
    assert (rig.alerts(), named(found)) == ([], "t2")
    assert "196 still wait for a slot." in found.steps[2].lines


@pytest.mark.parametrize(
    ("earlier", "every"),
    [((0.4, 0.2, 0, 0.2), 5), ((0.2, 0, 1, 0), 30)],
    ids=["a newcomer", "too few to show shares"],
)
def test_a_tenant_is_named_though_the_others_too_were_quieter_before(rig, earlier, every):
    settle(rig, earlier, every)
    assert FairPool(rig, 12).causes_until_resolved((2, 1, 24, 1), 6) == {"t2"}


def test_long_requests_that_are_merely_open_are_no_rise(rig):
    settle(rig)
    pool = FairPool(rig, 1000)
    pool.backlogs[1].extend([rig.now - 80 * SECOND] * 300)
    pool.show_waiting()
    rig.store.execute("UPDATE open_requests SET engine_id = 1")
    rig.run(3, lambda: [rig.serve(5 * n, t, **SLOW) for t, n in enumerate(USUAL)], 5)
    assert [finding.cause for finding in rig.explain().causes] == ["queue"]
