"""What the long check does, as a unit inside the throwaway machine."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from appliance.client.connection import Connection
from appliance.simulator import faults
from tests.installed import server
from tests.installed.server import HOME, PATIENCE, cli, engines, may, pid_of, query, run, units
from tests.support.certificates import write_certificate
from tests.support.live_streams import LiveStreams
from tests.support.waiting import wait_for

INSTALL = [sys.executable, "-m", "appliance", "install", "--simulate", "6", "--json"]
GATEWAYS, CONTROLLER = "tokenbooth-gateway@*", "tokenbooth-controller.service"
KEY_FILE, SECRET = Path("/root/key"), HOME / "master.secret"
READ = ("head", "-c1")


def key():
    return KEY_FILE.read_text()


def install_after_an_interruption():
    with subprocess.Popen(INSTALL, stderr=subprocess.PIPE, text=True) as interrupted:
        said = ""
        while not (said := said + (line := interrupted.stderr.readline())).count("Step 5"):
            assert line, said
        interrupted.kill()
    first = json.loads(run(*INSTALL))
    assert (first["url"], first["simulated"]) == (server.URL, True)
    assert server.answers(first["key"])
    before = SECRET.read_bytes(), pid_of(CONTROLLER), units(GATEWAYS)
    assert cli("install")["key"] is None
    assert before == (SECRET.read_bytes(), pid_of(CONTROLLER), units(GATEWAYS))


def serve_a_paying_tenant():
    cli("tenant", "add", "acme", "--rpm", 100_000)
    cli("credit", "add", "acme", 100)
    KEY_FILE.write_text(cli("key", "add", "acme")["key"])
    assert server.answers(key())
    assert cli("tenant", "show", "acme")["balance_nano"] < 100 * 10**9
    cli("pool", "set", "sim-chat", "--min", 4, "--max", 4)
    wait_for(lambda: len(chat_engines()) == 4, "four engines", PATIENCE)
    assert "Application startup complete" in run("journalctl", "-t", "tokenbooth-engine")


def chat_engines():
    return query(
        """SELECT pid, address FROM engines JOIN pools ON pools.id = pool_id
           WHERE state = 'ready' AND name = 'sim-chat'"""
    )


def keep_each_user_to_its_own():
    (engine, own), (other, others), *_ = chat_engines()
    [gateway], controller = units(GATEWAYS), pid_of(CONTROLLER)
    credential = f"/run/credentials/{gateway}/master.secret"

    def engine_may(*command):
        spaces = ("--user", "--mount", "--net")
        return may("tokenbooth-engine", *command, inside=engine, spaces=spaces)

    assert engine_may("test", "-S", own)
    assert engine_may(*READ, HOME / "simulated/sim-chat/tokenizer.json")
    for path in (SECRET, HOME / "control.db", HOME / "admin.token", credential):
        assert not engine_may(*READ, path), path
        assert not may("tokenbooth-engine", *READ, path), path
    assert not engine_may("test", "-e", others)
    assert not engine_may("test", "-e", f"/proc/{other}/root{others}")
    for folder in ("/var/cache/tokenbooth", HOME / "simulated/sim-chat", "/opt/tokenbooth"):
        assert not engine_may("touch", f"{folder}/new"), folder
    assert os.readlink(f"/proc/{engine}/ns/net") != os.readlink("/proc/1/ns/net")  # noqa: PTH115

    assert may("tokenbooth", *READ, credential, inside=pid_of(gateway))
    for path in (SECRET, credential, f"/proc/{pid_of(gateway)}/root{credential}"):
        assert not may("tokenbooth", *READ, path, inside=controller), path
    manage = ("systemctl", "--no-ask-password")
    assert not may("tokenbooth", *manage, "stop", gateway, inside=controller)
    assert not may("tokenbooth", *manage, "start", "tokenbooth-backup", inside=controller)
    an_engine = units("tokenbooth-engine@*")[0]
    assert may("tokenbooth", *manage, "start", an_engine, inside=controller)
    assert not may("tokenbooth", *manage, "start", an_engine, inside=pid_of(gateway))


def replace_each_killed_unit():
    for unit, number in ((units(GATEWAYS)[0], "KILL"), (CONTROLLER, "KILL"), (CONTROLLER, "TERM")):
        before, running = pid_of(unit), engines()
        run("systemctl", "kill", "--kill-whom=main", f"--signal={number}", unit)
        wait_for(lambda: pid_of(unit) not in (0, before) and units(unit), unit, PATIENCE)  # noqa: B023
        server.wait_until_it_answers(key())
        assert engines() == running
    (victim, address), *_ = chat_engines()
    run("systemctl", "kill", "--signal=KILL", f"tokenbooth-engine@{Path(address).parent.name}")
    wait_for(lambda: len({*chat_engines()} - {(victim, address)}) == 4, "another", PATIENCE)


def replace_a_frozen_desk():
    [(desk,)] = query("SELECT pid FROM desks")
    os.kill(desk, signal.SIGSTOP)
    wait_for(lambda: not Path(f"/proc/{desk}").exists(), "the watchdog", PATIENCE)
    server.wait_until_it_answers(key())


def under_200_streams(*command, fails=False):
    running, charged = engines(), "SELECT count(*), sum(completion_tokens) FROM requests"
    charged += " WHERE tenant_id = (SELECT id FROM tenants WHERE name = 'acme')"
    for _, address in chat_engines():
        faults.inject(Path(address), tokens_per_second=1)
    [(requests, tokens)] = query(charged)
    with LiveStreams(server.URL, key(), 200, tokens=15) as load:
        said = run("/usr/local/bin/tokenbooth", *command, fails=fails)
        wait_for(lambda: len(units(GATEWAYS)) == 1, "one gateway", PATIENCE)
    print(f"  {dict(load.outcomes)}, longest wait {load.longest_wait:.1f} s")
    print(f"  {said.strip().splitlines()[-1 if fails else 0]}")
    assert set(load.outcomes) == {"whole"}
    assert engines() == running
    server.assert_books_balance()
    assert query(charged) == [(requests + load.outcomes["whole"], tokens + load.tokens)]


def version():
    return run("/usr/local/bin/tokenbooth", "--version").split()[-1]


def restart_under_load():
    under_200_streams("restart")


def stay_when_the_new_release_fails():
    before = version(), units(GATEWAYS), pid_of(CONTROLLER)
    under_200_streams("upgrade", *Path("/check/no-gateway").iterdir(), fails=True)
    assert (version(), units(GATEWAYS), pid_of(CONTROLLER)) == before


def go_back_when_the_new_controller_fails():
    before = version()
    wheels = Path("/check/no-controller").iterdir()
    assert "still serves" in run("/usr/local/bin/tokenbooth", "upgrade", *wheels, fails=True)
    assert version() == before
    assert cli("tenant", "show", "acme")["name"] == "acme"
    assert server.answers(key())
    assert "never upgraded" in run("/usr/local/bin/tokenbooth", "upgrade", "--rollback", fails=True)


def upgrade_under_load():
    under_200_streams("upgrade", *Path("/check/good").iterdir())
    assert version() == "99.0.0"
    assert query("SELECT count(later) FROM requests") == [(0,)]


def roll_back_under_load():
    under_200_streams("upgrade", "--rollback")
    assert version() != "99.0.0"


def back_up_with_sealed_secrets():
    Path("/etc/tokenbooth/backup.passphrase").write_text("a passphrase for this check\n")
    (drop_in := Path("/etc/systemd/system/tokenbooth-backup.service.d")).mkdir()
    (drop_in / "secrets.conf").write_text(
        f"[Service]\nLoadCredential=master.secret:{SECRET}\n"
        "LoadCredential=backup.passphrase:/etc/tokenbooth/backup.passphrase\n"
    )
    run("systemctl", "daemon-reload")
    run("systemctl", "start", "tokenbooth-backup")
    assert run("systemctl", "is-active", "tokenbooth-backup.timer") == "active\n"


def move_to_tls_on_port_443():
    trusted = write_certificate(Path("/root"))
    pair = ("/root/chain.pem", "/root/key.pem")
    run("install", "-m", 640, "-g", "tokenbooth", *pair, "/etc/tokenbooth/tls/")
    (HOME / "settings.toml").write_text(
        '[gateway]\nport = 443\n[network]\naddress = "0.0.0.0"\nadmin_port = 8443\n'
        'tls_certificate = "/etc/tokenbooth/tls/chain.pem"\n'
        'tls_key = "/etc/tokenbooth/tls/key.pem"\n'
    )
    assert cli("restart")["url"] == "https://127.0.0.1:443"
    run("curl", "--fail", "--cacert", trusted, "https://127.0.0.1/health/ready")
    token = (HOME / "admin.token").read_text()
    with Connection("https://127.0.0.1:8443", token, ca_file=trusted) as admin:
        assert admin.get("/tenants/acme", dict)["balance_nano"] > 0
    assert cli("sql", "SELECT count(*) AS n FROM usage")[0]["n"] > 0


def serve_again_by_itself():
    server.wait_until_it_answers(key())
    server.assert_books_balance()


def drains(*command):
    with LiveStreams(server.URL, key(), 2, tokens=500) as load:
        run(*command)
        wait_for(lambda: not run("systemctl", "list-jobs", "--no-legend", "tokenb*"), "the stop")
    assert load.tokens >= 1000, load.outcomes
    assert not {"error event", "short"} & set(load.outcomes)
    assert not units("tokenbooth*")


def drain_on_a_stop_and_start_again():
    failures = "SELECT count(*) FROM events WHERE kind = 'engine_failed'"
    before = query(failures)
    drains("systemctl", "stop", "tokenbooth.target")
    run("systemctl", "start", "tokenbooth.target")
    server.wait_until_it_answers(key())
    assert query(failures) == before


def drain_on_uninstall_and_keep_the_data():
    drains("/usr/local/bin/tokenbooth", "uninstall")
    assert not [
        *Path("/etc/systemd/system").rglob("tokenbooth*.target"),
        *Path("/opt").glob("tokenb*"),
    ]
    assert SECRET.exists()


def let_analysts_read_usage_alone():
    run("useradd", "--groups", "tokenbooth-analysts", "ann")
    assert (files := list(HOME.glob("usage/**/*.parquet")))
    assert all(may("ann", *READ, path) for path in files)
    assert may("ann", "/usr/local/bin/tokenbooth", "sql", "SELECT count(*) FROM usage")
    assert not may("ann", "/usr/local/bin/tokenbooth", "tenant", "list")
    others = [p for p in HOME.rglob("*") if p.is_file() and not p.is_relative_to(HOME / "usage")]
    assert [path for path in others if may("ann", *READ, path)] == []


def restore_the_timer_s_backup():
    secret, backup = SECRET.read_bytes(), max(Path("/var/backups/tokenbooth").iterdir())
    run(*INSTALL[:3], "uninstall", "--purge", "--yes")
    assert not HOME.exists()
    passphrase = Path("/root/passphrase")
    passphrase.write_text("a passphrase for this check\n")
    run(*INSTALL[:3], "restore", backup, "--home", HOME, "--passphrase-file", passphrase)
    run(*INSTALL)
    assert server.answers(key())
    assert (SECRET.read_bytes(), SECRET.stat().st_uid) == (secret, 0)
    server.assert_books_balance()


BOOTS = {
    "first_boot": [
        install_after_an_interruption,
        serve_a_paying_tenant,
        keep_each_user_to_its_own,
        replace_each_killed_unit,
        replace_a_frozen_desk,
        restart_under_load,
        stay_when_the_new_release_fails,
        go_back_when_the_new_controller_fails,
        upgrade_under_load,
        roll_back_under_load,
        back_up_with_sealed_secrets,
    ],
    "second_boot": [
        serve_again_by_itself,
        drain_on_a_stop_and_start_again,
        let_analysts_read_usage_alone,
        drain_on_uninstall_and_keep_the_data,
        restore_the_timer_s_backup,
        move_to_tls_on_port_443,
    ],
}


def main(boot):
    if run("findmnt", "--noheadings", "--output=FSTYPE", "/") != "overlay\n" or not os.path.ismount(
        "/check"
    ):
        sys.exit("This installs and purges a service. Only test_under_systemd.py may run it.")
    try:
        for step in BOOTS[boot]:
            began = time.monotonic()
            step()
            print(f"{step.__name__.replace('_', ' ')}: {time.monotonic() - began:.0f} s")
    finally:
        Path("/check/journal.txt").write_text(run("journalctl", "--merge", "--no-pager"))
    print(boot, "passed")


if __name__ == "__main__":
    main(sys.argv[1])
