import json
import random
import re
import shutil
import socket
import subprocess
from collections import defaultdict

import msgspec
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from appliance.fleet.pool_changes import add_pool
from appliance.fleet.pool_orders import NewPool
from appliance.host.settings import Settings
from appliance.observe import runbooks
from appliance.observe.slo import burn
from appliance.observe.slo.histogram import BOUNDS
from appliance.observe.telemetry import engine_series, series
from appliance.observe.telemetry.engine_series import Engine
from appliance.observe.telemetry.exposition import listen, render
from appliance.tenants.tenants import NewTenant, add_tenant
from tests.support.shared_data import ROOT
from tests.support.slo_rig import FAILED, MODEL, SLOW

RULES = ROOT / "systemd" / "prometheus-rules.yml"
NAME = re.compile(r"\btokenbooth_\w+")

needs_promtool = pytest.mark.skipif(
    not shutil.which("promtool"), reason="promtool is not installed"
)


def scrape(rig):
    return render(rig.home, rig.settings, rig.now).decode()


def promtool_test(file):
    done = subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@needs_promtool
def test_the_rules_pass_their_own_tests():
    promtool_test(RULES.with_name("prometheus-rules.test.yml"))


@needs_promtool
def test_prometheus_agrees_with_our_burn_rates_and_alerts(rig, tmp_path):
    """Scraped every five minutes for seven hours: a slow leak, a bad spell, and an outage."""
    draw, samples, questions, states = random.Random(7), defaultdict(list), [], set()
    # No SLI counts it, so the counters begin at 0 and Prometheus has nothing to extrapolate.
    rig.serve(outcome="refused", status=400, first_token_us=None), rig.tick(alerts=False)
    for step in range(85):
        for line in scrape(rig).splitlines():
            if re.match(r"tokenbooth_slo_(events|bad_events|target)", line):
                samples[line.rpartition(" ")[0]].append(line.rpartition(" ")[2])
        for slo in rig.report().slos if step >= 12 and step % 4 == 0 else ():
            which, at = f'sli="{slo.sli}"', f"{5 * step}m"
            checks = [
                f"abs(tokenbooth:slo_burn:rate{each.window}{{{which}}} - {each.rate}) < 1e-6"
                for each in slo.burns
            ]
            urgencies = {rule.urgency for rule in burn.broken_rules(slo.burns, rig.settings.alerts)}
            for urgency in ("page", "ticket"):
                firing = f'ALERTS{{{which},severity="{urgency}"}}'
                checks.append(firing if urgency in urgencies else f"absent({firing})")
            states.add(slo.state)
            yes = [{"labels": "{}", "value": 1}]
            questions += [
                {"eval_time": at, "expr": f"count({c})", "exp_samples": yes} for c in checks
            ]
        rig.serve(draw.randint(40, 80))
        rig.serve(draw.randint(20, 40) if 30 <= step < 42 else draw.randint(0, 1), **SLOW)
        rig.serve(draw.randint(5, 30) if 70 <= step < 74 else 0, **FAILED)
        rig.refuse(step % 9 == 0)
        rig.tick(300, alerts=False)
    assert (states, len(questions)) == ({"ok", "ticket", "page"}, 513)
    inputs = [{"series": name, "values": " ".join(values)} for name, values in samples.items()]
    case = {"interval": "5m", "input_series": inputs, "promql_expr_test": questions}
    tests = {"rule_files": [str(RULES)], "evaluation_interval": "5m", "tests": [case]}
    (tmp_path / "test.yml").write_text(yaml.safe_dump(tests))
    promtool_test(tmp_path / "test.yml")


def exposed_names(text):
    names = set()
    for name, kind in re.findall(r"^# TYPE (\S+) (\S+)", text, re.MULTILINE):
        names |= {name, f"{name}_bucket"} if kind == "histogram" else {name}
    return names


def test_every_series_is_in_the_manual_and_every_query_names_one(rig):
    exposed = exposed_names(scrape(rig))
    manual = set(NAME.findall((ROOT / "docs" / "telemetry.md").read_text()))
    assert manual == {name for name in exposed if not name.endswith("_bucket")}
    for file in (RULES, RULES.with_name("grafana-dashboard.json")):
        assert set(NAME.findall(file.read_text())) - exposed == set()
    assert set(re.findall(r"--runbook (\S+)", RULES.read_text())) <= set(runbooks.RUNBOOKS)
    slo_page = (ROOT / "docs" / "slo.md").read_text()
    assert [name for name in runbooks.WATCHED if f"`{name}`" not in slo_page] == []


@needs_promtool
def test_the_dashboards_queries_are_valid_and_the_exposition_is_clean(rig, tmp_path):
    panels = json.loads(RULES.with_name("grafana-dashboard.json").read_text())["panels"]
    queries = [re.sub(r"\$__\w+", "5m", t["expr"]) for panel in panels for t in panel["targets"]]
    rules = [{"record": f"query{n}", "expr": query} for n, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump({"groups": [{"name": "g", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", tmp_path / "rules.yml"], check=True)
    rig.serve(), rig.tick()
    subprocess.run(["promtool", "check", "metrics"], input=scrape(rig).encode(), check=True)


def test_buckets_are_exact(rig):
    assert {round(seconds * 10**6) for seconds in series.BUCKET_SECONDS} <= set(BOUNDS)
    rig.serve(2, first_token_us=10**6), rig.serve(first_token_us=10**6 + 1), rig.tick()
    bucket = f'tokenbooth_first_token_seconds_bucket{{le="1.0",pool="{MODEL}",tier="shared"}} 2.0'
    assert bucket in scrape(rig).splitlines()


def test_no_label_names_a_tenant_not_even_that_of_a_dedicated_pool(rig):
    add_tenant(rig.store, rig.act, NewTenant(name="secret-client", tier="dedicated"))
    pool = add_pool(rig.store, rig.act, NewPool(model=MODEL, tenant="secret-client"))
    rig.serve(30, pool_id=pool.id, tier="dedicated", **FAILED), rig.tick()
    text = scrape(rig)
    assert "secret-client" in rig.alerts()[0].subject
    assert f'pool="{MODEL}:pool-{pool.id}"' in text
    assert "secret-client" not in text
    assert "key-1" not in text


def test_engines_series_are_merged_under_our_labels():
    theirs = """# TYPE process_open_fds gauge
process_open_fds 44.0
# HELP vllm:wait_seconds Waiting.
# TYPE vllm:wait_seconds histogram
vllm:wait_seconds_bucket{engine="0",le="+Inf"} 2.0
vllm:wait_seconds_count{engine="0"} 2.0
# TYPE vllm:wait_seconds_created gauge
vllm:wait_seconds_created{engine="0"} 1.7e9
# TYPE vllm:lora_requests_info gauge
vllm:lora_requests_info{running_lora_adapters="adapter-1"} 1.0
# TYPE vllm:bare gauge
vllm:bare 1.0
"""
    merged = engine_series.merge((Engine(n, 'a"b', ""), theirs) for n in (4, 5))
    waits, bare = text_string_to_metric_families(merged)
    assert waits.samples[3].labels == {"pool": 'a"b', "engine": "5", "rank": "0"}
    assert [sample.labels["engine"] for sample in bare.samples] == ["4", "5"]


def test_a_store_that_cannot_be_read_is_a_series_and_no_error(home):
    home.store.write_bytes(b"not a store" * 100)
    assert "tokenbooth_store_degraded 1.0" in render(home, Settings(), 0).decode()


def test_a_taken_port_stops_nothing(home):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with listen(home, msgspec.convert({"telemetry": {"metrics_port": port}}, Settings)) as ours:
            assert ours.port not in (0, port)
