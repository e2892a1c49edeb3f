"""Makes the home folder that a release leaves for later ones, by using a simulated box.

Every secret in it is one of the test values below.
"""

import hashlib
import json
import shutil
import socket
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec

from appliance.analytics.views import describe_views, open_usage
from appliance.host.home import Home
from appliance.host.private_files import write_private
from appliance.host.settings import load_settings
from appliance.registry.manifest_files import read_manifest
from tests.support import batching
from tests.support.box import Box, events
from tests.support.shared_data import ROOT
from tests.support.waiting import wait_for

MASTER_SECRET = b"for tests only, and not secret.\n"
ADMIN_TOKEN = "test-only-admin-token"
BATCH_INPUT = batching.numbered(2)
_KEPT = ("control.db", "settings.toml", "master.secret", "models", "usage", "files")
_FORMER_HOME = "/former/home"
_SETTINGS = """\
[gateway]
workers = 1

[billing]
currency = "EUR"

[batches]
enabled = true

[limits.shared]
rpm = 900
"""
_MANIFEST = """\
name = "example/Own-8B"
licence = "apache-2.0"
capabilities = ["tools", "schemas"]

[source]
repo = "example/Own-8B"

[price]
input = 0.10
cached = 0.025
output = 0.40

[profile]
context_length = 8192
max_sequences = 32
tool_parser = "hermes"
"""


def key_of(name):
    return f"sk-tb-test-only-{name}"


def make_home(scratch, target):
    """Writes the home into `target`, and gives what this release says of it."""
    box = Box(scratch, "--simulate", 2, settings=_SETTINGS)
    write_private(box.home.master_secret, MASTER_SECRET)
    box.home.models.mkdir()
    (box.home.models / "own.toml").write_text(_MANIFEST)
    with box:
        box.inject(tokens_per_second=2000)
        keys, refunded = _do_business(box)
        box.assert_books_balance()
        said = {"admin": _history(box, refunded)}
    token = box.home.admin_token.read_text().strip()
    _make_impersonal(box.home, {token: ADMIN_TOKEN} | {k: key_of(n) for n, k in keys.items()})
    target.mkdir(parents=True)
    for name in _KEPT:
        source = box.home.root / name
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, target / name)
    (target / "admin.token").write_text(f"{ADMIN_TOKEN}\n")
    said |= read_files(Home(target))
    private = [str(scratch), str(ROOT), f"{Path.home()}/", "/tmp/", socket.gethostname(), token]
    _refuse_traces(target, json.dumps(said), [*private, box.welcome["key"], *keys.values()])
    return said


def read_files(home):
    """What this release makes of the home's settings, manifests and usage."""
    manifests = {path.name: read_manifest(path) for path in home.models.iterdir()}
    read = {"settings": load_settings(home), "manifests": manifests, "views": {}}
    if home.usage.exists():
        with closing(open_usage(home.usage)) as db:
            read["views"] = {view.name: _rows(db, view.name) for view in describe_views()}
    return msgspec.json.decode(msgspec.json.encode(read))


def _rows(db, view):
    lines = db.execute(f"SELECT to_json(each) FROM {view} each").fetchall()
    return [json.loads(line) for (line,) in sorted(lines)]


def _do_business(box):
    """Gives the keys by a name, and the id of a request that was refunded."""
    acme = box.tenant(name="acme", credit="0", rpm=600, budget_nano=80 * 10**9)
    globex = box.tenant(name="globex", credit="20", tier="reserved")
    idle = box.tenant(name="suspended", credit="1")
    broke = box.tenant(name="broke", credit="0")
    revoked = acme.another_key(name="old laptop")
    box.cli("credit", "add", "acme", "50.00", "--ref", "invoice-1")
    box.cli("credit", "add", "acme", "2.50", "--promotional", "--reason", "Welcome, café")
    box.cli("credit", "adjust", "globex", "0.75", "--reason", "Goodwill")
    box.cli("fee", "set", "globex", "3.00")
    # Ended, so that the balance is the same in whichever month the home is opened.
    box.cli("fee", "end", "globex")
    rates = ("--input", "1.40", "--cached", "0.26", "--output", "4.00")
    box.cli("price", "set", "sim-chat", "--tenant", "globex", *rates)
    box.cli("model", "alias", "default", "sim-chat")
    box.cli("operator", "add", "accounts", "--role", "billing")
    box.cli("cost", "set", "2.40")

    long_prompt = "The same opening, so that it is cached. " * 20
    answers = [tenant.chat(long_prompt) for tenant in (acme, acme, globex, revoked, idle)]
    answers.append(acme.post("/v1/embeddings", {"model": "sim-embed", "input": "A sentence."}))
    assert [answer.status_code for answer in answers] == [200] * 6
    with acme.stream(max_tokens=30) as response:
        assert list(events(response))[-1] == "[DONE]"
    assert broke.chat().status_code == 402
    client = acme.openai()
    assert batching.ended(box, client, batching.submit(client, BATCH_INPUT)).status == "completed"
    wait_for(lambda: box.query("SELECT 1 FROM refusals"), "the refusal to be counted")

    refunded = answers[0].headers["x-request-id"]
    box.cli("credit", "refund", refunded, "--reason", "A poor answer")
    box.cli("key", "revoke", revoked.key_id)
    box.cli("tenant", "suspend", "suspended")
    holders = {"acme": acme, "revoked": revoked, "suspended": idle, "broke": broke}
    return {name: holder.key for name, holder in holders.items()}, refunded


def _history(box, refunded):
    """The admin API's answers that time does not change."""
    paths = ["/tenants", "/keys", "/operators", "/prices?history=true"]
    paths += ["/tenants/acme/credits", "/tenants/globex/credits", f"/ledger/requests/{refunded}"]
    answers = {path: box.admin("GET", path) for path in paths}
    for price in answers["/prices?history=true"]:
        # To a clock that is behind the release's, it has not begun.
        del price["state"]
    return answers


def _make_impersonal(home, test_secrets):
    with closing(sqlite3.connect(home.store, isolation_level=None)) as store:
        # They guard the audit log, which names folders too.
        triggers = store.execute("SELECT name, sql FROM sqlite_master WHERE type = 'trigger'")
        triggers = triggers.fetchall()
        for name, _ in triggers:
            store.execute(f"DROP TRIGGER {name}")
        for secret, stand_in in test_secrets.items():
            digests = [hashlib.sha256(each.encode()).digest() for each in (stand_in, secret)]
            table = "operators" if stand_in == ADMIN_TOKEN else "keys"
            changed = store.execute(f"UPDATE {table} SET sha256 = ? WHERE sha256 = ?", digests)
            assert changed.rowcount == 1
        columns = """SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c
                     WHERE t.type = 'table' AND c.type = 'TEXT'"""
        for table, column in store.execute(columns).fetchall():
            store.execute(
                f'UPDATE {table} SET "{column}" = replace("{column}", :here, :former) '
                f'WHERE instr("{column}", :here)',
                {"here": str(home.root), "former": _FORMER_HOME},
            )
        for _, definition in triggers:
            store.execute(definition)
        # Or free pages would keep what was replaced.
        store.execute("VACUUM")


def _refuse_traces(folder, unpacked, private):
    """`unpacked` has what the Parquet files hold, which they compress."""
    contents = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for place, content in {**contents, "the views": unpacked.encode()}.items():
        # A host's name can be so short that it is found by chance.
        traces = [word for word in private if len(word) > 4 and word.encode() in content]
        assert not traces, f"{place} holds {traces}"
