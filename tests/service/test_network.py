"""The gateway's address, its TLS, and whose headers it believes."""

import socket
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from appliance.errors import Invalid
from appliance.gateway.doorway import TrustedProxies
from appliance.host import running
from appliance.host.certificates import CertificateFiles
from appliance.host.settings import Settings, load_settings
from tests.support.box import Box, events
from tests.support.certificates import TLS_SETTINGS, write_certificate
from tests.support.waiting import free_port, wait_for


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ('address = "0.0.0.0"', "allow_plain_http"),
        ('address = "::"', "allow_plain_http"),
        ('admin_port = 8443\nadmin_address = "192.0.2.1"', "allow_plain_http"),
        ('address = "localhost"', "IP address"),
        ('tls_key = "key.pem"', "together"),
        ('trusted_proxies = ["proxy.example"]', "addresses and networks"),
    ],
)
def test_unsafe_or_wrong_settings_are_refused(home, lines, said):
    home.settings.write_text(f"[network]\n{lines}\n")
    with pytest.raises(Invalid, match=f"line .*{said}"):
        load_settings(home)


@pytest.mark.parametrize(
    ("lines", "url"),
    [
        ('address = "0.0.0.0"\nallow_plain_http = true', "http://127.0.0.1:80"),
        (f'address = "::"\n{TLS_SETTINGS}', "https://127.0.0.1:80"),
        ('address = "::1"', "http://[::1]:80"),
    ],
)
def test_an_open_address_takes_tls_or_the_explicit_setting(home, lines, url):
    home.settings.write_text(f"[network]\n{lines}\n")
    assert load_settings(home).network.local_url(80) == url


@pytest.mark.parametrize(
    ("peer", "believed"), [("10.0.0.7", True), ("::ffff:10.0.0.7", True), ("10.0.1.7", False)]
)
def test_only_a_trusted_proxy_s_headers_reach_the_app(peer, believed):
    headers = [(b"host", b"box"), (b"x-forwarded-for", b"192.0.2.1"), (b"forwarded", b"for=x")]
    scope = {"client": (peer, "1"), "headers": headers}
    TrustedProxies(["10.0.0.0/24"]).screen(scope)
    assert scope["headers"] == (headers if believed else headers[:1])


def test_a_renewal_counts_only_once_both_files_belong_together(tmp_path, caplog):
    first = write_certificate(tmp_path)
    files = CertificateFiles(tmp_path / "chain.pem", tmp_path / "key.pem")
    files.load()
    assert files.renewed() is None
    second = write_certificate(tmp_path, "second")
    files.chain.write_bytes(first.read_bytes())
    assert [files.renewed() for _ in range(4)] == [None] * 4
    assert caplog.text.count("does not belong") == 1
    files.chain.write_bytes(second.read_bytes())
    assert files.renewed()
    assert files.renewed() is None


@pytest.mark.parametrize(
    ("cores", "gpus", "workers"), [(2, 8, 1), (16, 8, 4), (128, 8, 8), (64, 0, 1)]
)
def test_workers_follow_cores_and_gpus(home, store, monkeypatch, cores, gpus, workers):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores))
    store.execute("REPLACE INTO served_on VALUES (1, 'gpu', ?)", [str([0] * gpus)])
    assert running.worker_count(home, Settings()) == workers


def test_a_half_made_edit_leaves_a_service_its_last_good_settings(home):
    home.settings.write_text("[gateway]\nport = 8123\n")
    running.keep_good_settings(home)
    home.settings.write_text("[gateway\n")
    assert running.starting_settings(home).gateway.port == 8123


@pytest.mark.parametrize("as_credential", [False, True])
@pytest.mark.parametrize("said", ["is missing", "chmod 600"])
def test_the_gateway_stops_with_one_line_without_a_private_secret(
    home, tmp_path, said, as_credential
):
    handed = tmp_path / "master.secret"
    handed.write_bytes(b"missing" if said == "is missing" else bytes(32))
    handed.chmod(0o400)
    if said == "chmod 600":
        home.master_secret.write_bytes(bytes(32))
        home.master_secret.chmod(0o644)
    command = [sys.executable, "-m", "appliance.gateway", home.root, str(free_port())]
    environment = {"CREDENTIALS_DIRECTORY": str(tmp_path)} if as_credential else {}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    [line] = done.stderr.splitlines()
    assert (done.returncode, said in line, str(home.master_secret) in line) == (1, True, True)


def served_certificate(port):
    with socket.create_connection(("127.0.0.1", port)) as plain:
        context = ssl._create_unverified_context()
        with context.wrap_socket(plain) as secured:
            return ssl.DER_cert_to_PEM_cert(secured.getpeercert(binary_form=True))


@pytest.mark.slow
def test_a_renewed_certificate_is_served_and_no_stream_is_cut(tmp_path):
    patient = "[engines]\nstall_seconds = 600\n[deadlines]\nsilence_seconds = 600\n"
    box = Box(tmp_path, "sim-chat", "--simulate", 1, settings=f"{patient}[network]\n{TLS_SETTINGS}")
    trusted = ssl.create_default_context(cafile=write_certificate(box.home.root))
    box.url = f"https://127.0.0.1:{box.port}"
    box.http = httpx.Client(base_url=box.url, verify=trusted, trust_env=False, timeout=120)
    with box:
        assert box.welcome["url"] == box.url
        tenant, [worker] = box.tenant(), box.worker_pids()
        for pid in box.processes():
            assert Path(f"/proc/{pid}/coredump_filter").read_text() == "00000000\n"
        box.inject(pause_after_tokens=5)
        with tenant.stream(max_tokens=20) as response:
            second = write_certificate(box.home.root, "second")
            trusted.load_verify_locations(second)
            wait_for(lambda: served_certificate(box.port) == second.read_text(), "the renewal")
            box.inject(pause_after_tokens=None)
            assert [*events(response)][-1] == "[DONE]"
        # On the same connection, and so through the old worker.
        assert tenant.chat().json()["usage"]["completion_tokens"] == 4
        assert tenant.get("/v1/models", limit=1).json()["data"]
        wait_for(lambda: worker not in box.processes(), "the old worker to leave")
        assert served_certificate(box.port) == second.read_text()
        box.assert_books_balance()
