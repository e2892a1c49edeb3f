"""The commands, against a real controller."""

import pytest

from appliance.client import alerts, slo
from appliance.client.connection import Connection
from appliance.client.operators import add_operator
from appliance.errors import Forbidden
from appliance.observe.alerts.views import RouteTerms, SilenceTerms
from appliance.observe.slo.views import ObjectiveTerms
from tests.support.controller import Command, admin_connection, running_controller

pytestmark = pytest.mark.slow


def test_an_operator_sets_objectives_routes_and_silences(home, receiver):
    command = Command(home)
    assert command.text("explain", "--runbook", "gpu-fault").startswith("## GPU fault")
    with running_controller(home), admin_connection(home) as admin:
        assert "No tenant has sent a request" in command.text("slo")
        shown = command.text("slo", "set", "--tier", "reserved", "--first-token", "500ms")
        assert shown.splitlines()[-1].split()[:3] == ["all", "reserved", "500ms"]
        assert "Write 50ms" in command.error("slo", "set", "--per-token", "50")
        assert "from 50%" in command.error("slo", "set", "--availability", "0.995")

        receiver.status = 500
        alerts.set_route(admin, "ops", RouteTerms(url=receiver.url, shape="slack"))
        assert "ops: it answered 500" in command.error("alert", "test")
        # No alert is stored, so there is none to explain.
        assert receiver.refused[0][1].endswith(b'|Runbook>"}')
        made = command.json("alert", "silence", "gpu_fault", "--for", "2h")
        assert alerts.unsilence(admin, made["id"]).name == "gpu_fault"

        with Connection(home, add_operator(admin, "viewer", "read-only").token) as viewer:
            assert slo.history(viewer) == alerts.list_silences(viewer) == []
            assert receiver.url not in repr(alerts.list_routes(viewer))
            for change in (
                lambda: alerts.silence(viewer, SilenceTerms(alert="all")),
                lambda: alerts.try_routes(viewer),
                lambda: alerts.remove_route(viewer, "ops"),
                lambda: slo.set_objectives(viewer, ObjectiveTerms(reset=True)),
            ):
                with pytest.raises(Forbidden):
                    change()
