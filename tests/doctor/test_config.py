import os
import subprocess
import sys
from pathlib import Path

import pytest

from appliance.billing.tuning import BillingSettings
from appliance.errors import Conflict, Invalid, NotFound
from appliance.host import setting_changes
from appliance.host.locks import Lock
from appliance.host.settings import GatewaySettings, Settings, fix_settings, load_settings
from appliance.host.toml_files import read_toml


@pytest.fixture
def running(home):
    with Lock.wait(home.lock("up")):
        fix_settings(home, Settings())
        yield


def test_a_mistake_is_named_with_its_line(home, command, tmp_path):
    home.settings.write_text("[gateway]\n\nprot = 1\n")
    with pytest.raises(Invalid, match=r"settings\.toml, line 3: .*port"):
        command("config", "check")
    with pytest.raises(NotFound):
        command("config", "check", tmp_path / "none.toml")


def test_what_a_start_would_refuse_is_refused(home, store, command):
    home.settings.write_text('[network]\ntls_certificate = "a.pem"\ntls_key = "b.pem"\n')
    with pytest.raises(Invalid, match=r"a\.pem"):
        command("config", "check")


def test_a_stopped_box_needs_nothing(home, command):
    home.settings.write_text("[gateway]\nworkers = 2\n")
    report = command("config", "check", "--json")
    assert (report["running"], report["changes"]) == (False, [])


def test_each_change_says_what_it_needs(home, running, command, monkeypatch):
    assert "has the same settings" in command("config", "check").stdout
    home.settings.write_text(
        "[gateway]\ndrain_seconds = 100\n[limits.shared]\nrpm = 5\n[backups]\nkeep = 3\n"
    )

    def needs():
        return [each["needs"] for each in command("config", "check", "--json")["changes"]]

    assert needs() == ["restart", "restart", "nothing"]
    assert "rpm: not set -> 5 needs `tokenbooth restart`" in command("config", "check").stdout
    assert "backups.keep = 3  # running: 14" in command("config", "show").stdout
    assert command("config", "show", "--running", "--changed", "--json") == {}
    monkeypatch.setattr(setting_changes, "is_service", lambda _: True)
    assert needs() == ["more", "restart", "nothing"]


def test_a_port_that_up_was_given_and_a_currency_in_use(box, tmp_path):
    box.tenant()
    new = Settings(gateway=GatewaySettings(port=1234))
    found = setting_changes.changes(box.home, setting_changes.in_force(box.home), new)
    assert [each.needs for each in found if each.setting == "gateway.port"] == ["more"]
    with pytest.raises(Conflict, match="keeps its books in USD"):
        setting_changes.check_usable(box.home, Settings(billing=BillingSettings(currency="EUR")))


def test_what_show_prints_is_the_same_settings(home, command, tmp_path):
    home.settings.write_text(
        '[storefront]\nname = "Caf\\u00e9 \\"9\\""\ncors_origins = ["*"]\n'
        "usd_rates = {2031-01-31 = 1.08}\n[outage]\ngrace_budget = 0.000000001\n"
    )
    (copy := tmp_path / "copy.toml").write_text(command("config", "show").stdout)
    assert read_toml(copy, Settings) == load_settings(home) != Settings()


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_a_script_is_printed_for_each_shell(command, shell):
    assert f"_TOKENBOOTH_COMPLETE={shell}_complete" in command("completion", shell).stdout


def test_bash_completes_commands_without_importing_them(command):
    script = command("completion", "bash").stdout
    path = f"{Path(sys.executable).parent}:{os.defpath}"

    def complete(*words):
        line = f"COMP_WORDS=(tokenbooth {' '.join(words)}); COMP_CWORD={len(words)}"
        run = f'{script}\n{line}; _tokenbooth_completion tokenbooth; echo "${{COMPREPLY[@]}}"'
        environment = {"PATH": path, "PYTHONPROFILEIMPORTTIME": "1"}
        return subprocess.run(["bash", "-c", run], env=environment, capture_output=True, text=True)

    first = complete("co")
    assert first.stdout.split() == ["cost", "config", "completion"]
    assert "msgspec" not in first.stderr
    assert complete("maintenance", "o").stdout.split() == ["off", "on"]
