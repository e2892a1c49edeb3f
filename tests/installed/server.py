"""The installed box as its operator sees it. Only for use inside the throwaway machine."""

import contextlib
import json
import pwd
import subprocess
from pathlib import Path

import httpx

from tests.support.waiting import wait_for

HOME = Path("/var/lib/tokenbooth")
URL = "http://127.0.0.1:8000"
PATIENCE = 300


def run(*command, fails=False):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900)
    assert bool(done.returncode) == fails, (command, done.stdout[-2000:], done.stderr[-2000:])
    return done.stderr if fails else done.stdout


def cli(*arguments):
    return json.loads(run("/usr/local/bin/tokenbooth", *arguments, "--json"))


def units(pattern):
    listed = run("systemctl", "list-units", "--plain", "--no-legend", "--state=running", pattern)
    return [line.split()[0] for line in listed.splitlines()]


def pid_of(unit):
    return int(run("systemctl", "show", "--value", "-p", "MainPID", unit))


def query(sql):
    from appliance.store.database import Store

    with Store(HOME / "control.db") as store:
        return store.execute(sql).fetchall()


def engines():
    return query("SELECT pid, address FROM engines WHERE state = 'ready' ORDER BY id")


def answers(key):
    body = {"model": "sim-chat", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
    with contextlib.suppress(httpx.TransportError):
        headers = {"authorization": f"Bearer {key}"}
        return httpx.post(f"{URL}/v1/chat/completions", json=body, headers=headers).is_success
    return False


def wait_until_it_answers(key):
    wait_for(lambda: answers(key), "an answer", PATIENCE)


def assert_books_balance():
    wait_for(lambda: not query("SELECT 1 FROM open_requests"), "requests to settle", PATIENCE)
    assert cli("ledger", "verify")["balanced"]


def may(user, *command, inside=None, spaces=("--mount", "--net")):
    """Whether that user's command succeeds, in the namespaces of process `inside` if given."""
    about = pwd.getpwnam(user)
    become = ["setpriv", f"--reuid={user}", f"--regid={about.pw_gid}", "--init-groups"]
    enter = ["nsenter", f"--target={inside}", *spaces] if inside else []
    if "--user" in spaces:
        become = [f"--setuid={about.pw_uid}", f"--setgid={about.pw_gid}"]
    words = [*enter, *become, *map(str, command)]
    return subprocess.run(words, capture_output=True, cwd="/", timeout=120).returncode == 0
