import json
import tarfile

import pytest

from appliance.errors import Conflict
from appliance.host.doctor import bundle
from appliance.host.doctor.examination import examine
from appliance.isolation.traces import Search
from appliance.observe import events
from appliance.observe.webhooks import WebhookTerms, set_webhook
from appliance.tenants.audit import Act
from tests.support.fleet_rig import serve_sim_chat
from tests.support.waiting import free_port, wait_for

SECRETS = {
    "a URL's password": "pass-7f3a91",
    "a URL's query": "query-55d1e0",
    "a command's argument": "--password=hunter2hunter2",
    "a webhook's path": "/services/T01/B02/c9d8e7f6",
    "a hub token": "hf_" + "Ab" * 17,
    "an operator's token": "tbop-" + "1f" * 32,
}
KEY, SALT = "sk-tb-" + "2e" * 32, "3d" * 32


def unpacked(path):
    with tarfile.open(path) as archive:
        return {m.name.partition("/")[2]: archive.extractfile(m).read().decode() for m in archive}


def traces(path, markers, salts=()):
    search = Search(markers, salts)
    search.file(path)
    assert search.bytes_read > path.stat().st_size
    return {trace.what for trace in search.traces}


@pytest.fixture
def leaky(home, store):
    """A home whose logs and events quote every secret, as no process of ours should."""
    serve_sim_chat(home, store, 1)
    password, query, argument, path, *_ = SECRETS.values()
    home.settings.write_text(
        f"[gateway]\nport = {free_port()}\n[telemetry]\nmetrics_port = 0\n"
        f'traces_url = "http://me:{password}@127.0.0.1:1/v1/traces?key={query}"\n'
        f'[backups]\ncopy_command = ["copy", "{argument}", "{{}}"]\n'
    )
    set_webhook(store, Act("tester", 1), "chat", WebhookTerms(url=f"http://127.0.0.1:1{path}"))
    secret = store.value("SELECT secret FROM webhooks")
    quoted = " ".join([*SECRETS.values(), KEY, SALT, secret])
    (home.logs / "controller.log").write_text(f"a useful line\nfailed: {quoted}\n")
    events.record(store, events.Event(1, "warning", "oops", "box", f"Failed: {quoted}"))
    return SECRETS | {"a webhook's secret": secret}


def test_no_secret_gets_in_and_what_helps_does(home, leaky, command, tmp_path):
    path = tmp_path / "bundle.tar.gz"
    assert command("doctor", "--json", "--output", path)["bundle"] == str(path)
    assert traces(path, leaky, [SALT]) == set()
    parts = unpacked(path)
    assert "missing.json" not in parts
    assert "a useful line" in parts["logs/controller.log"]
    assert json.loads(parts["status.json"])["pools"][0]["name"] == "sim-chat"
    settings = json.loads(parts["settings.json"])
    assert (settings["telemetry.traces_url"], settings["backups.keep"]) == ("[withheld]", 14)
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(Conflict, match="exists"):
        bundle.write_bundle(home, [], path)


def test_the_search_finds_them_all_without_the_redactor(home, leaky, tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "Redactor", lambda _: lambda value: value)
    bundle.write_bundle(home, [], path := tmp_path / "bundle.tar.gz")
    assert traces(path, leaky, [SALT]) == {*leaky, "an API key", "a salt"}


def test_a_broken_box_still_gives_one_and_its_mistake_is_not_quoted(home, leaky, tmp_path):
    home.settings.write_text('[storefront]\ncors_origins = ["typed-secret"]\n')
    home.store.write_bytes(b"not a store" * 1000)
    (home.logs / "controller.log").unlink()
    found = examine(home, lambda _: None)
    assert "typed-secret" in str(found)
    bundle.write_bundle(home, found, path := tmp_path / "bundle.tar.gz")
    assert traces(path, {"the value": "typed-secret"}) == set()
    assert {"settings.json", "events.json"} <= json.loads(unpacked(path)["missing.json"]).keys()


def test_a_serving_box_passes_and_its_bundle_holds_no_content(box, tmp_path):
    tenant, path = box.tenant(), tmp_path / "bundle.tar.gz"
    answer = tenant.chat("The heron's ledger.", max_tokens=20, user="heron-user").json()
    assert tenant.chat(heron_field=1).status_code == 400

    def examined():
        path.unlink(missing_ok=True)
        printed = box.run("doctor", "--json", "--output", path).stdout
        return None if "just starting" in printed else json.loads(printed)

    report = wait_for(examined, "a moment at which no engine starts")
    results = {(each["check"], each["result"]) for each in report["checks"]}
    assert results >= {("gpu processes", "ok"), ("ports", "ok"), ("store", "ok"), ("box", "ok")}
    markers = {
        "the request": "heron",
        "the answer": answer["choices"][0]["message"]["content"],
        "the master secret": box.home.master_secret.read_bytes(),
        "the token": box.home.admin_token.read_text().strip(),
    }
    assert traces(path, markers) == set()
    assert "logs/gateway.log" in unpacked(path)
