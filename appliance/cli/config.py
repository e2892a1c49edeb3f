"""`tokenbooth config`."""

from pathlib import Path

import click

from appliance.cli.common import Invocation, cell, with_invocation
from appliance.host.setting_changes import Change, changes, check_usable, flattened, in_force
from appliance.host.settings import Settings, load_settings
from appliance.host.toml_files import read_toml
from appliance.host.toml_text import toml_value
from appliance.host.user_files import typed_path

_NEEDS = {
    "nothing": "needs no restart",
    "restart": "needs `tokenbooth restart`",
    "more": "needs more than a restart",
}


@click.group()
def config() -> None:
    """Check or show the settings."""


@config.command()
@click.argument("file", required=False, type=click.Path(path_type=Path, readable=False))
@with_invocation
def check(invocation: Invocation, file: Path | None) -> None:
    """Check the settings file, or FILE, and say what each change to a running box needs.

    A mistake is reported with its line, and the status is 1.

    \b
    Example:
      tokenbooth config check
    """
    home, path = invocation.home, file or invocation.home.settings
    settings = read_toml(file, Settings) if file else load_settings(home)
    check_usable(home, settings)
    running = in_force(home)
    changed = changes(home, running, settings) if running else []
    lines = [f"{path} is valid." if path.exists() else f"There is no {path}: all are defaults."]
    if running is None:
        lines.append("The box is not running. It reads its settings when it starts.")
    elif not changed:
        lines.append("The running box has the same settings.")
    elif file and typed_path(file) != typed_path(home.settings):
        lines.append(f"Once it is copied to {home.settings}:")
    lines += map(_change_line, changed)
    result = {"file": str(path), "running": running is not None, "changes": changed}
    invocation.show(result, lambda: "\n".join(map(cell, lines)))


@config.command()
@click.option("--changed", is_flag=True, help="Leave out what has its default.")
@click.option("--running", is_flag=True, help="Show what the running box has, not the file.")
@with_invocation
def show(invocation: Invocation, changed: bool, running: bool) -> None:
    """Print every setting, defaults included, as TOML. Credentials in them are shown too.

    \b
    Example:
      tokenbooth config show --changed
    """
    used = in_force(invocation.home)
    if running and used is None:
        raise click.ClickException("The box is not running. Leave out --running to see the file.")
    settings = used if used and running else load_settings(invocation.home)
    defaults = flattened(Settings())
    values = {n: v for n, v in flattened(settings).items() if not changed or v != defaults[n]}
    waiting = (
        {each.setting: each for each in changes(invocation.home, used, settings)} if used else {}
    )

    def line(name: str, value: object) -> str:
        text = f"# {name} is not set" if value is None else f"{name} = {toml_value(value)}"
        if change := waiting.get(name):
            return f"{text}  # running: {_spelt(change.running)}; {_NEEDS[change.needs]}"
        return text

    invocation.show(
        values, lambda: "\n".join(map(line, values, values.values())) or "# All are defaults."
    )


def _change_line(change: Change) -> str:
    move = f"{_spelt(change.running)} -> {_spelt(change.new)}"
    return f"  {change.setting}: {move} {_NEEDS[change.needs]}. {change.note or ''}".rstrip()


def _spelt(value: object) -> str:
    return "not set" if value is None else toml_value(value)
