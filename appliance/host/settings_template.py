"""A settings file with every default commented out. It is made from the settings' own classes and
their comments, so it cannot fall behind them."""

import inspect
import re
from collections.abc import Iterator

from msgspec import Struct, structs

from appliance.host.settings import Settings, TierSettings
from appliance.host.toml_text import toml_value

_HEAD = """\
# Tokenbooth's settings. Each is shown with its default: remove the "# " before one to change it.
# Check an edit with `tokenbooth config check`, and put it in force with `tokenbooth restart`."""
_COMMENTED_FIELD = re.compile(r"((?:^    # .*\n)+)    (\w+):", re.MULTILINE)


def commented_settings(port: int | None = None) -> str:
    defaults, lines = Settings(), [_HEAD]
    for name, section in structs.asdict(defaults).items():
        lines += _table(name, section)
    text = "\n".join(lines) + "\n"
    return (
        text.replace(f"# port = {defaults.gateway.port}\n", f"port = {port}\n", 1) if port else text
    )


def _table(name: str, section: Struct) -> Iterator[str]:
    values = structs.asdict(section)
    if isinstance(section, TierSettings):
        values = {tier: section.of(tier) for tier in values}
    inner = {key: value for key, value in values.items() if isinstance(value, Struct)}
    if len(inner) < len(values):
        yield f"\n[{name}]"
    source = inspect.getsource(type(section))
    comments = {field: lines for lines, field in _COMMENTED_FIELD.findall(source)}
    for key, value in values.items():
        if key not in inner:
            for line in comments.get(key, "").splitlines():
                yield "#" + line.strip().replace("None", "Not set", 1)
            yield f"# {key} =   (not set)" if value is None else f"# {key} = {toml_value(value)}"
    for key, table in inner.items():
        yield from _table(f"{name}.{key}", table)
