"""The no-content check of a serving box, once its gateway has carried a run's markers."""

import contextlib
import re
import secrets
import shutil
import subprocess
from pathlib import Path

import httpx

from appliance.errors import Invalid
from appliance.fleet.reports import BoxStatus
from appliance.host.backup.swap import ASIDE_PREFIX
from appliance.host.home import Home
from appliance.isolation.hits import CHAT
from appliance.isolation.report import NoContent
from appliance.isolation.runs import Run
from appliance.isolation.timing import Outcome
from appliance.isolation.traces import Search, Trace
from appliance.observe.telemetry.address import metrics_url
from appliance.store.database import Store
from appliance.tenants.salts import cache_salt, read_master_secret

_SECONDS = 30
# A stretch of an answer that no escaping changes, and that is too long to occur by chance.
_PLAIN_STRETCH = re.compile(r"[A-Za-z0-9 .,]{32,}")
_GROUPS = """SELECT id, generation FROM trust_groups
             UNION SELECT 'tenant-' || id, cache_generation FROM tenants"""


def knock_with_a_wrong_key(url: str | None, run: Run) -> dict[str, int]:
    """The run's own requests begin past the HTTP server, so this one goes through it."""
    if url is None:
        return {}
    body = {"messages": [{"role": "user", "content": run.marker("prompt")}]}
    headers = {"authorization": f"Bearer sk-tb-{secrets.token_hex(32)}"}
    with contextlib.suppress(httpx.HTTPError), _client() as http:
        return {"wrong key": http.post(url + CHAT, json=body, headers=headers).status_code}
    return {}


def check_no_content(home: Home, run: Run, status: BoxStatus, knocks: dict[str, int]) -> NoContent:
    gaps: list[str] = []
    search, sought = _what_to_seek(home, run, gaps)
    searched = [
        _search_home(search, home),
        f"the arguments of {search.processes(home.root)} processes",
        *_search_metrics(search, home, status, gaps),
    ]
    if journal := _journal(run):
        search.text("the journal", journal)
        searched.append("the services' journal")
    gaps += [f"{_relative(path, home)} could not be read." for path in search.unreadable]
    carried = [each.errands for each in run.results or () if each.errands]
    if not carried:
        gaps.append("No engine was there to carry the marked prompt.")
    traces = [Trace(trace.what, _relative(trace.where, home)) for trace in search.traces]
    outcome, summary = _judge(traces, gaps)
    return NoContent(
        outcome=outcome,
        summary=summary,
        requests={name: s for each in carried for name, s in each.statuses.items()} | knocks,
        sought=sought,
        searched=searched,
        gaps=gaps,
        traces=traces,
    )


def _judge(traces: list[Trace], gaps: list[str]) -> tuple[Outcome, str]:
    if traces:
        return "failed", f"Found {traces[0].what} in {traces[0].where}."
    if gaps:
        return "inconclusive", f"Nothing was found, but the search was not whole. {gaps[0]}"
    return "passed", "No prompt, answer, salt, key or secret was found."


def _what_to_seek(home: Home, run: Run, gaps: list[str]) -> tuple[Search, list[str]]:
    markers: dict[str, str | bytes] = {"the prompt": run.marker("prompt")}
    sought, salts = ["the marked prompt"], []
    for each in run.results or ():
        answer = each.errands.answer_reversed[::-1] if each.errands else ""
        if stretches := _PLAIN_STRETCH.findall(answer):
            markers[f"the answer of engine {each.engine_id}"] = max(stretches, key=len).strip()
    sought += ["its answer"] * (len(markers) > 1) + ["any API key"]
    try:
        markers["the master secret"] = secret = read_master_secret(home.master_secret)
    except (Invalid, OSError):
        gaps.append("The master secret is not in the home, so it and the salts were not sought.")
    else:
        with Store(home.store) as store:
            groups = [("canary-1", run.marked_generation), *store.execute(_GROUPS)]
        salts = [cache_salt(secret, *group) for group in groups]
        sought += ["the salt of every trust group", "the master secret"]
    return Search(markers, salts), sought


def _search_home(search: Search, home: Home) -> str:
    secret = home.master_secret
    kept_by_restores = home.root.glob(f"{ASIDE_PREFIX}*/{secret.name}")
    search.folder(home.root, skip={secret, *kept_by_restores, *home.root.rglob("*.safetensors")})
    size = f"{search.places} files, {search.bytes_read / 1e6:,.1f} MB"
    return f"the home folder, with the store, logs and usage records ({size})"


def _search_metrics(search: Search, home: Home, status: BoxStatus, gaps: list[str]) -> list[str]:
    sources: list[tuple[str, str, str | None]] = [
        (f"the metrics of engine {engine.id}", "http://engine/metrics", engine.socket)
        for engine in status.engines
        if engine.state == "ready" and engine.socket
    ]
    if url := metrics_url(home):
        sources.append(("the metrics of the box", url, None))
    searched = []
    for name, url, socket in sources:
        try:
            with _client(socket) as http:
                search.text(name, http.get(url).raise_for_status().content)
            searched.append(name)
        except httpx.HTTPError:
            gaps.append(f"{name.capitalize()} could not be read.")
    return searched


def _journal(run: Run) -> bytes:
    """Empty unless the box runs as systemd services."""
    if not (program := shutil.which("journalctl")):
        return b""
    since = f"--since=@{run.started_at.timestamp() - 1:.0f}"
    command = [program, "--quiet", "--all", "--output=cat", "--unit=tokenbooth*", since]
    with contextlib.suppress(subprocess.TimeoutExpired):
        return subprocess.run(command, capture_output=True, timeout=_SECONDS, check=False).stdout
    return b""


def _client(socket: str | None = None) -> httpx.Client:
    # Nothing secret is sent, and a box's certificate does not name its loopback address.
    transport = httpx.HTTPTransport(uds=socket, verify=False)
    return httpx.Client(transport=transport, timeout=_SECONDS, trust_env=False)


def _relative(where: str, home: Home) -> str:
    path = Path(where)
    return str(path.relative_to(home.root)) if path.is_relative_to(home.root) else where
