"""Incidents begin and end, one at a time. A surge needs no box for that."""

from types import SimpleNamespace

import pytest

from appliance.demo.incidents import Incidents
from appliance.demo.live_traffic import RUNAWAY
from appliance.errors import Conflict, NotFound
from tests.support.waiting import wait_for


def test_one_is_under_way_until_it_is_ended():
    traffic = SimpleNamespace(surges={})
    with Incidents(None, traffic, 3600) as incidents:
        with pytest.raises(Conflict, match="No incident"):
            incidents.end()
        with pytest.raises(NotFound, match="gpu-fault"):
            incidents.start("flood")
        assert incidents.start("noisy-tenant").startswith("ponderworks sends")
        assert list(traffic.surges) == [RUNAWAY]
        with pytest.raises(Conflict, match="under way"):
            incidents.start("burst")
        incidents.end()
        wait_for(lambda: not incidents.is_under_way, "it to end")
        assert traffic.surges == {}


def test_one_ends_by_itself():
    traffic = SimpleNamespace(surges=None)
    with Incidents(None, traffic, 0.01) as incidents:
        incidents.start("burst")
        wait_for(lambda: not incidents.is_under_way, "it to end")
        assert traffic.surges == {}
