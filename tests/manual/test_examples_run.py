"""The manual's examples, run page by page against one simulated box.

Run: every Python and SQL block, the CSV and the batch's line, every `curl`, and every `tokenbooth`
line whose command is in `manual_reader.RUN` and that names no model of the hub.

Only parsed, in `test_examples_parse.py`: the lines that need root, a GPU or a download, that stop
the box, examine the host or run until they are interrupted, and those of other programs.

Placeholders become things of this box. An example that names any other address fails unrun.
"""

import json
import shutil
import socket
from pathlib import Path

import pytest

from appliance import clock
from appliance.client.connection import Connection
from appliance.gateway.request_ids import new_request_id
from appliance.observe import events
from appliance.simulator import faults, gpus
from appliance.store.database import Store
from tests.support.bookkeeping import open_tenant, top_up
from tests.support.box import Box
from tests.support.manual import PAGES, blocks
from tests.support.manual_reader import Reader, runnable
from tests.support.slo_rig import receiving
from tests.support.usage_folder import ask
from tests.support.waiting import wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed"),
]
SETTINGS = '[batches]\nenabled = true\n[telemetry]\nmetrics_port = 0\n[gpus]\ndcgm_url = ""\n'


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with Box(tmp_path_factory.mktemp("manual"), "--simulate", 8, settings=SETTINGS) as box:
        # So that no example's schedule starts an engine, whatever the hour.
        box.cli("pool", "set", "sim-chat", "--max", 2)
        box.inject(tokens_per_second=2000)
        yield box
        box.assert_books_balance()


@pytest.fixture
def read(box, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENBOOTH_HOME", str(box.home.root))
    for name in ("TOKENBOOTH_URL", "TOKENBOOTH_TOKEN", "TOKENBOOTH_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    look_up = socket.getaddrinfo

    def only_loopback(host, *more, **options):
        assert host == "127.0.0.1"
        return look_up(host, *more, **options)

    with receiving() as receiver:
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        yield lambda page: Reader(box, receiver, page)


def wait_until_exported(reader):
    mine = f"FROM usage WHERE tenant = '{reader.name}'"
    wait_for(lambda: reader.box.home.usage.joinpath("views.sql").exists(), "the first export")
    wait_for(lambda: ask(reader.box.home, mine), "its request to be exported")


def test_readme(read):
    reader = read("README.md")
    reader.follow()
    statement = json.loads(reader.cli("statement", reader.name, "--json"))
    assert 49 * 10**9 < statement["closing_balance_nano"] < 50 * 10**9


def test_analytics(read, box, home, store):
    reader = read("analytics.md")
    wait_until_exported(reader)
    open_tenant(store, "2031-01-01"), top_up(store, "2031-01-01", "1")
    with Connection(box.home) as connection:
        reader.names |= {"connection": connection, "home": home, "store": store, "key_id": "key-1"}
        reader.names |= {"request_id": new_request_id(), "microseconds": clock.now()}
        reader.follow()
    assert reader.printed.count(reader.name) == 2
    assert ask(home, "SELECT cost_nano FROM usage") == [(900 * 1400 + 120 * 4400,)]


def test_backup(read):
    reader = read("backup.md")
    Path("passphrase").write_text("a passphrase for an example")
    reader.placeholders |= {
        r"/mnt/backups/tokenbooth-\w+": "tokenbooth-*",
        r"/mnt/backups": ".",
        r"/srv/tokenbooth": "restored",
        r"^tokenbooth \w+": r"\g<0> --passphrase-file passphrase",
    }
    reader.follow()
    with Store(Path("restored/control.db")) as store:
        assert store.value("SELECT 1 FROM tenants WHERE name = ?", [reader.name])


def test_batches(read):
    reader = read("batches.md")
    Path("requests.jsonl").write_text(blocks("json", page="batches.md")[0].text)
    reader.follow()
    batch = reader.names["batch"]
    assert (batch.status, batch.request_counts.completed) == ("completed", 1)


def test_capacity(read):
    reader = read("capacity.md")
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "hidden_size": 8192}
    llama = {"model_type": "llama", "num_hidden_layers": 80, "max_position_embeddings": 2**17}
    Path("config.json").write_text(json.dumps(llama | heads))
    reader.follow()
    assert json.loads(reader.printed)["fits"]


def test_gpus(read, home, monkeypatch):
    reader = read("gpus.md")
    reader.follow("sh")
    assert reader.box.admin("GET", "/gpus/3")["standing"] in ("unproven", "usable")
    monkeypatch.setenv("TOKENBOOTH_HOME", str(home.root))
    reader.follow("python")
    assert len(gpus.SimulatedGpus(home).inventory()) == 8


def test_python(read):
    reader = read("python.md")
    wait_until_exported(reader)
    reader.follow()
    reader.names["box"].close()
    assert "Revenue by tenant" in Path("revenue.html").read_text()
    assert reader.tenant.account()["balance_nano"] > 149 * 10**9


def test_rollouts(read, box):
    reader = read("rollouts.md")
    reader.cli("model", "add", "sim-chat", "--version", "v2")
    reader.cli("model", "gate", "sim-chat@v2", "--override", "for an example")
    reader.follow()
    reader.cli("rollout", "abort", "sim-chat")
    # The other pages get the box as it was.
    its_own = """SELECT 1 FROM pools p WHERE name = 'sim-chat@v2' AND (enabled OR EXISTS (
        SELECT 1 FROM engines WHERE pool_id = p.id AND state NOT IN ('stopped', 'failed')))"""
    wait_for(lambda: not box.query(its_own), "the challenger's pool to close")


def test_scaling(read):
    reader = read("scaling.md")
    rows = [f"2031-01-01 00:00:{second:02}.000000,300,40\n" for second in range(60)]
    trace = "".join(["TIMESTAMP,ContextTokens,GeneratedTokens\n", *rows])
    Path("AzureLLMInferenceTrace_conv.csv").write_text(trace)
    reader.placeholders[r" [34]'"] = " 2'"
    reader.follow()
    assert "sat,sun" in reader.printed


def test_security(read):
    reader = read("security.md")
    reader.placeholders["prove --output"] = "prove --samples 5 --output"
    reader.follow()
    assert Path("isolation.json").exists()


def test_simulator(read, box, tmp_path):
    box.inject(record_requests=True)
    reader = read("simulator.md")
    sockets = [Path(engine["address"]) for engine in box.engines()]
    reader.names |= {"socket": next(filter(faults.received, sockets)), "model_folder": tmp_path}
    reader.follow()
    assert faults.start_faults(tmp_path) == faults.Faults()


def test_slo(read, box):
    reader = read("slo.md")
    with Store(box.home.store) as store:
        events.record(store, events.Event(clock.now(), "alert", "backup_stale", "box", "Stale."))
    alerts = wait_for(lambda: box.query("SELECT id FROM alerts WHERE name = 'backup_stale'"), "it")
    reader.placeholders["silence 12"] = f"silence {alerts[0]['id']}"
    reader.follow()
    reader.cli("alert", "route", "remove", "on-call")
    assert any(b"is testing this route" in body for _, body in reader.receiver.taken)


def test_statements(read):
    reader = read("statements.md")
    Path("tenants.csv").write_text(blocks("csv", page="statements.md")[0].text)
    reader.follow("sh")
    headers, body = next(each for each in reader.receiver.taken if b"webhook.test" in each[1])
    secret = next(word for word in reader.printed.split() if word.startswith("whsec_"))
    reader.names |= {"headers": headers, "body": body, "secret": secret}
    reader.follow("python")
    assert reader.names["genuine"]
    assert reader.names["fresh"]


def test_tui(read, box):
    reader = read("tui.md")
    box.inject(pause_after_tokens=1)
    try:
        with reader.tenant.stream(max_tokens=9) as running:
            reader.placeholders["REQUEST_ID"] = running.headers["x-request-id"]
            reader.follow()
            assert b"request_cancelled" in running.read()
    finally:
        box.inject(pause_after_tokens=None)


OTHER_PAGES = [
    page
    for page in PAGES
    if any(runnable(page)) and f"test_{page.removesuffix('.md').lower()}" not in globals()
]


@pytest.mark.parametrize("page", OTHER_PAGES)
def test_a_page_that_needs_nothing_more(read, page):
    """Each example asserts its own success."""
    read(page).follow()
