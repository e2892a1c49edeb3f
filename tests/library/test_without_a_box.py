"""What needs no running box: imports, the working folder, display, and the generated month."""

import subprocess
import sys
import tomllib
from collections import defaultdict
from itertools import pairwise

import pytest
from IPython.core.interactiveshell import InteractiveShell

import appliance
from appliance.analytics.export import export_all
from appliance.clock import DAY
from appliance.demo import story
from appliance.demo.box import remove_abandoned_homes
from appliance.demo.traffic import Deployment, generate
from appliance.errors import Conflict, Invalid, NotFound, Unavailable
from appliance.host.home import Home
from appliance.host.locks import Lock
from appliance.library import display, extra, workspace
from appliance.observe.alerts.routes import set_route
from appliance.observe.alerts.views import RouteTerms
from appliance.observe.webhooks import WebhookTerms, set_webhook
from appliance.tenants.audit import Act
from appliance.tenants.keys import KeyTerms, add_key
from appliance.tenants.tenants import NewTenant, add_tenant
from tests.support.shared_data import ROOT


def test_importing_the_package_loads_nothing_else():
    code = "import sys, appliance; print([m for m in sys.modules if 'appliance.' in m])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_connecting_to_nothing_names_the_ways_out(tmp_path):
    with pytest.raises(NotFound, match=r"tokenbooth up.*appliance\.demo"):
        appliance.connect(tmp_path)


def test_a_statement_with_no_result_has_no_value_and_a_failing_one_says_why(home):
    export_all(home)
    with appliance.connect(home.usage) as box:
        for empty in ("", ";", "-- FROM usage"):
            with pytest.raises(Invalid, match="holds no statement"):
                box.value(empty)
        assert box.value("CREATE VIEW mine AS SELECT 'seven' AS word") is None
        assert box.value("FROM mine") == "seven"
        assert box.value("FROM mine WHERE false") is None
        with pytest.raises(Invalid, match="Conversion"):
            box.value("SELECT word::INT FROM mine")


def test_a_demo_never_moves_into_a_home_that_is_in_use(home):
    before = home.store.read_bytes()
    with pytest.raises(Conflict, match="not empty"):
        appliance.demo(home.root)
    assert home.store.read_bytes() == before


def test_a_demo_with_bad_settings_can_be_tried_again(tmp_path):
    with pytest.raises(Invalid, match="gatewya"):
        appliance.demo(tmp_path / "demo", settings="[gatewya]\nport = 1\n")
    assert not any(tmp_path.glob("demo/*"))


def test_only_abandoned_temporary_homes_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    homes = [Home(tmp_path / f"tokenbooth-demo-{name}") for name in ("left", "live", "named")]
    for home in homes:
        home.prepare()
    Lock.wait(homes[0].lock("temporary")).release()
    with Lock.wait(homes[1].lock("temporary")):
        remove_abandoned_homes()
    assert [home.root.exists() for home in homes] == [False, True, True]


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setattr(extra, "find_spec", lambda name: None)
    with pytest.raises(Unavailable, match=r"altair is missing.* -m pip install .*jupyterlab"):
        extra.require_extra("altair")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = [line.partition(">")[0] for line in project["optional-dependencies"]["notebooks"]]
    assert sorted(listed) == sorted(extra.PACKAGES)


def test_copies_follow_a_new_release_unless_they_were_edited(tmp_path, monkeypatch):
    shipped, mine = tmp_path / "shipped", tmp_path / "my notebooks"
    shipped.mkdir()
    monkeypatch.setattr(workspace, "shipped_folder", lambda _: shipped)

    def release(text):
        for name in ("a.ipynb", "b.ipynb"):
            (shipped / name).write_text(text)
        return workspace.copy_notebooks(mine)

    assert release("first").new == ["a.ipynb", "b.ipynb"]
    (mine / "a.ipynb").write_text("my work")
    copied = release("second")
    assert (copied.new, copied.edited, copied.updated) == ([], ["a.ipynb"], ["b.ipynb"])
    (mine / ".copied.json").write_text("damaged")
    assert release("third").edited == ["a.ipynb", "b.ipynb"]
    assert [(mine / f"{name}.ipynb").read_text() for name in "ab"] == ["my work", "second"]
    with pytest.raises(Invalid, match="another folder"):
        workspace.copy_notebooks(mine / "a.ipynb")


@pytest.fixture
def in_a_notebook(tmp_path):
    shell = InteractiveShell.instance(ipython_dir=str(tmp_path))
    shell.display_formatter.active_types = ["text/plain", "text/html"]
    display.teach_ipython()
    yield lambda result: shell.display_formatter.format(result)[0]
    InteractiveShell.clear_instance()


def test_a_notebook_hides_the_secret_of_a_new_webhook_or_alert_route(store, in_a_notebook):
    act, url = Act("test", 1), "http://127.0.0.1/hook"
    hook = set_webhook(store, act, "shop", WebhookTerms(url=url))
    for made in (hook, set_route(store, act, "pager", RouteTerms(url=url))):
        shown = in_a_notebook(made)
        assert [made.secret in text for text in shown.values()] == [False, False]
        assert all("hidden: read .secret" in text for text in shown.values())
    assert "hidden" not in str(in_a_notebook(set_webhook(store, act, "shop", WebhookTerms())))


def test_a_notebook_shows_a_new_key_without_its_secret(store, in_a_notebook):
    add_tenant(store, Act("test", 1), NewTenant(name="<b>acme"))
    issued = add_key(store, Act("test", 1), "<b>acme", KeyTerms())
    shown = in_a_notebook(issued)
    assert "&lt;b&gt;acme" in shown["text/html"]
    assert issued.id in shown["text/plain"]
    assert issued.key not in str(shown)


def test_a_month_is_seeded_and_no_engine_or_gpu_is_overbooked():
    start = 20_000 * DAY
    versions = [
        Deployment("sim-chat", f"v{n}", n, n, start + (n - 1) * DAY, start + n * DAY)
        for n in (1, 2)
    ]
    month, again, other = (generate(versions, start, start + 2 * DAY, seed) for seed in (1, 1, 2))
    assert month.requests == again.requests != other.requests
    changes = defaultdict(list)
    for request in month.requests:
        came = request["admitted_at"]
        changes[request["engine_id"]] += [
            (came + request["queue_us"], 1),
            (came + request["duration_us"], -1),
        ]
    for steps in changes.values():
        running = 0
        for _, step in sorted(steps):
            running += step
            assert running <= story.SLOTS
    for before, after in pairwise(sorted(month.runs, key=lambda run: (run.gpu, run.started_at))):
        assert before.gpu != after.gpu or before.ended_at <= after.started_at
