"""The admin API on TCP, and a connection to it by URL."""

import ssl
import subprocess
import sys

import httpx
import pytest

from appliance import clock
from appliance.client import fleet
from appliance.client.connection import Connection, ControllerAway
from appliance.errors import Invalid, Unavailable
from appliance.tenants.first_run import ensure_first_operator
from appliance.tenants.operators import Unauthenticated
from tests.support.certificates import TLS_SETTINGS, write_certificate
from tests.support.waiting import free_port, wait_for


def answers(url, token, ca_file):
    try:
        with Connection(url, token, ca_file=ca_file) as box:
            return box.get("/operators", list)
    except Unavailable:
        return None


@pytest.mark.slow
def test_the_port_speaks_tls_needs_a_token_and_follows_a_renewal(home, store):
    ensure_first_operator(store, home, clock.now())
    port, first = free_port(), write_certificate(home.root)
    home.settings.write_text(f"[network]\nadmin_port = {port}\n{TLS_SETTINGS}")
    url, token = f"https://127.0.0.1:{port}", home.admin_token.read_text()
    with subprocess.Popen([sys.executable, "-m", "appliance.controller", home.root]) as controller:
        try:
            wait_for(lambda: answers(url, token, first), "the admin port")
            trusting = ssl.create_default_context(cafile=first)
            assert httpx.get(f"{url}/status", verify=trusting, trust_env=False).status_code == 401
            with pytest.raises(Unauthenticated):
                answers(url, "tbop-wrong", first)
            with pytest.raises(Unavailable, match="not trusted"):
                fleet.status(Connection(url, token))
            second = write_certificate(home.root, "second")
            wait_for(lambda: answers(url, token, second), "the new certificate")
            wait_for(lambda: all(answers(url, token, second) for _ in range(12)), "it alone")
        finally:
            controller.terminate()
    assert controller.returncode == 0


def test_a_url_never_falls_back_to_this_machine_s_home(monkeypatch):
    monkeypatch.delenv("TOKENBOOTH_TOKEN", raising=False)
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(ControllerAway, match="admin_port"):
        fleet.status(Connection(url, "tbop-x"))
    with pytest.raises(Unauthenticated, match="TOKENBOOTH_TOKEN"):
        fleet.status(Connection(url))


@pytest.mark.parametrize(
    ("url", "said"),
    [("box:8443", "must look like"), ("", "must look like"), ("http://box.invalid", "unencrypted")],
)
def test_a_bad_url_is_refused_before_anything_is_sent(url, said):
    with pytest.raises(Invalid, match=said):
        Connection(url, "tbop-x")
