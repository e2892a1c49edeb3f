"""The unit files, as systemd's own tools judge them, and the files that an install stages."""

import json
import re
import shutil
import subprocess
import tomllib

import msgspec
import pytest

from appliance.errors import Invalid, NotFound
from appliance.host.service import units
from appliance.host.service.layout import Layout
from appliance.host.service.upgrading import checked_source
from appliance.host.settings import Settings, TierSettings, load_settings
from appliance.host.settings_template import commented_settings
from tests.support.box import TOKENBOOTH
from tests.support.shared_data import ROOT

UNITS = [path for path in units.system_files(Layout()) if path.parent == Layout().units]
needs_systemd = pytest.mark.skipif(
    not shutil.which("systemd-analyze"), reason="systemd-analyze is not installed"
)


def analyze(*arguments):
    return subprocess.run(["systemd-analyze", *map(str, arguments)], capture_output=True, text=True)


def tokenbooth(*arguments):
    return subprocess.run([*TOKENBOOTH, *map(str, arguments)], capture_output=True, text=True)


@needs_systemd
def test_the_units_verify(tmp_path):
    files = [ROOT / "systemd" / path.name for path in UNITS]
    done = analyze("verify", "--recursive-errors=no", *files)
    assert (len(files), done.returncode, done.stderr) == (6, 0, "")
    misspelt = tmp_path / "misspelt.service"
    misspelt.write_text(files[0].read_text().replace("ProtectHome", "ProtectHom"))
    assert analyze("verify", "--recursive-errors=no", misspelt).returncode


@needs_systemd
@pytest.mark.parametrize("name", ["gateway@", "controller", "engine@", "backup"])
def test_each_service_rates_2_or_better(name):
    unit = ROOT / "systemd" / f"tokenbooth-{name}.service"
    done = analyze("security", "--offline=true", "--threshold=20", unit)
    assert done.returncode == 0, done.stdout.splitlines()[-1:]


def test_only_the_gateway_s_unit_is_given_the_secret():
    given = [p.name for p in UNITS if "LoadCredential" in (ROOT / "systemd" / p.name).read_text()]
    assert given == ["tokenbooth-gateway@.service"]


def test_the_commented_settings_are_the_defaults(home):
    text = commented_settings()
    home.settings.write_text(text)
    assert load_settings(home) == Settings()
    home.settings.write_text(re.sub(r"(?m)^# (\w+ = (?!.*not set))", r"\1", text))
    written = load_settings(home)
    assert written.limits.of("shared") == written.limits.shared == TierSettings().of("shared")
    assert msgspec.structs.replace(written, limits=TierSettings()) == Settings()
    assert tomllib.loads(commented_settings(443))["gateway"] == {"port": 443}


def test_a_dry_run_shows_the_plan_and_makes_nothing(tmp_path):
    done = tokenbooth("install", "--root", tmp_path / "stage", "--dry-run", "--json")
    assert "master secret" in " ".join(json.loads(done.stdout)["plan"])
    assert not (tmp_path / "stage").exists()


@pytest.mark.parametrize("source", ["", "--index-url=x", "missing/tokenbooth.whl"])
def test_a_bad_source_never_reaches_pip(source):
    with pytest.raises((Invalid, NotFound)):
        checked_source(source)


@pytest.mark.slow
def test_staging_is_whole_repeatable_and_undone_without_losing_data(tmp_path):
    layout = Layout(tmp_path)
    (unfinished := layout.releases / "interrupted").mkdir(parents=True)
    done = tokenbooth("install", "--root", tmp_path, "--port", 8123)
    if "which services cannot read" in done.stderr:
        pytest.skip("there is no Python of this version outside a home folder")
    assert done.returncode == 0, done.stderr
    assert not unfinished.exists()
    assert layout.at_boot.exists()
    assert [link.exists() for link in units.gateways(layout)] == [True]
    assert layout.home.master_secret.stat().st_mode & 0o777 == 0o600
    assert load_settings(layout.home).gateway.port == 8123
    shipped = "from appliance.shipped import shipped_folder as f; print(*f('state').iterdir())"
    listed = subprocess.check_output(
        [layout.current / "bin/python", "-I", "-c", shipped], text=True
    )
    assert f"{layout.current}/lib" in listed

    def files():
        return {path: path.lstat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    before = files()
    assert tokenbooth("install", "--root", tmp_path).returncode == 0
    assert files() == before
    assert "--yes" in tokenbooth("uninstall", "--root", tmp_path, "--purge").stderr
    assert tokenbooth("uninstall", "--root", tmp_path).returncode == 0
    assert set(files()) == {layout.home.master_secret, layout.home.settings}
    assert tokenbooth("uninstall", "--root", tmp_path, "--purge", "--yes").returncode == 0
    assert files() == {}
