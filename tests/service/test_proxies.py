"""The shipped configurations, run by the real programs on loopback in front of the shared box."""

import os
import shutil
import ssl

import httpx
import pytest

from appliance.benchmark.servers import listening
from bench.relay_nginx import nginx
from tests.support.box import events
from tests.support.certificates import write_certificate
from tests.support.shared_data import ROOT
from tests.support.waiting import free_port, wait_for

CHAT = "/v1/chat/completions"
_CADDY_ALONE = "{\n admin off\n auto_https off\n ocsp_stapling off\n default_bind 127.0.0.1\n}\n"


def _filled_in(name, folder, box, *more):
    """With only what every operator has to set."""
    site = (ROOT / "systemd" / name).read_text()
    for theirs, ours in (
        ("127.0.0.1:8000", f"127.0.0.1:{box.port}"),
        ("/etc/ssl/tokenbooth/fullchain.pem", folder / "chain.pem"),
        ("/etc/ssl/tokenbooth/privkey.pem", folder / "key.pem"),
        *more,
    ):
        assert theirs in site
        site = site.replace(theirs, str(ours))
    return site


def _nginx(folder, box, port):
    site = _filled_in("nginx.conf", folder, box, ("listen 443", f"listen 127.0.0.1:{port}"))
    return nginx(folder / "nginx", site, port)


def _caddy(folder, box, port):
    site = _filled_in("Caddyfile", folder, box, ("api.example.com", f"https://127.0.0.1:{port}"))
    (file := folder / "Caddyfile").write_text(_CADDY_ALONE + site)
    own = dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"), str(folder))
    command = [shutil.which("caddy"), "run", "--adapter", "caddyfile", "--config", str(file)]
    return listening(command, port, env=own)


@pytest.fixture(scope="module", params=["nginx", "caddy"])
def proxy(request, sim_box, tmp_path_factory):
    if not shutil.which(request.param, path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip(f"{request.param} is not installed")
    folder, port = tmp_path_factory.mktemp(request.param), free_port()
    trust = ssl.create_default_context(cafile=write_certificate(folder))
    url = f"https://127.0.0.1:{port}"
    with (
        {"nginx": _nginx, "caddy": _caddy}[request.param](folder, sim_box, port),
        httpx.Client(base_url=url, verify=trust, trust_env=False, timeout=60) as client,
    ):
        yield client


def test_tokens_arrive_while_the_engine_holds_the_rest(box, proxy):
    tenant = box.tenant()
    box.inject(pause_after_tokens=2)
    body = tenant.body(stream=True, max_tokens=10)
    with proxy.stream("POST", CHAT, json=body, headers=tenant.headers) as response:
        heard = events(response)
        assert any(event["choices"][0]["delta"].get("content") for event in heard)
        assert tenant.records() == []
        box.inject(pause_after_tokens=None)
        assert list(heard)[-1] == "[DONE]"


def test_a_client_that_leaves_stops_the_bill(box, proxy):
    tenant = box.tenant()
    box.inject(pause_after_tokens=2)
    body = tenant.body(stream=True, max_tokens=100)
    with proxy.stream("POST", CHAT, json=body, headers=tenant.headers) as response:
        next(events(response))
    [record] = wait_for(tenant.records, "the request to be settled")
    assert "client_left" in record.values()


def test_an_early_refusal_of_a_large_body_keeps_its_status(box, proxy):
    capped = box.tenant(rpm=1)
    wait_for(lambda: capped.chat().status_code == 429, "the limit to be reached")
    body = capped.body("word " * 400_000)
    for headers, status in ((capped.headers, 429), ({"authorization": "Bearer wrong"}, 401)):
        statuses = [proxy.post(CHAT, json=body, headers=headers).status_code for _ in range(5)]
        assert statuses == [status] * 5
