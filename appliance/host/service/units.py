"""The files that an install puts into the system's own folders."""

import os
from pathlib import Path

from appliance.host.service.layout import GATEWAY_TEMPLATE, TARGET, Layout
from appliance.shipped import shipped_folder

_COMMAND = b"""#!/bin/sh
export TOKENBOOTH_HOME="${TOKENBOOTH_HOME:-/var/lib/tokenbooth}"
exec /bin/sh /opt/tokenbooth/current/bin/run appliance.cli.installed "$@"
"""


def system_files(layout: Layout) -> dict[Path, bytes]:
    """This release's."""
    shipped = shipped_folder("systemd")
    units = [
        path
        for path in sorted(shipped.glob("tokenbooth*"))
        if path.suffix in (".service", ".target", ".timer")
    ]
    return {layout.units / path.name: path.read_bytes() for path in units} | {
        layout.polkit_rule: (shipped / "tokenbooth.rules").read_bytes(),
        layout.users: (shipped / "tokenbooth.sysusers").read_bytes(),
        layout.command: _COMMAND,
    }


def write_system_files(files: dict[Path, bytes]) -> None:
    for path, content in files.items():
        if not (path.exists() and path.read_bytes() == content):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{path.name}.new")
            draft.write_bytes(content)
            draft.chmod(0o755 if content.startswith(b"#!") else 0o644)
            draft.replace(path)


def enable(layout: Layout) -> None:
    point(layout.at_boot, Path("..", TARGET))
    if not gateways(layout):
        add_gateway(layout)


def gateways(layout: Layout) -> list[Path]:
    """The links to those that start at boot, oldest first. There are two only during a restart."""
    return sorted(layout.wanted.glob(GATEWAY_TEMPLATE.replace("@", "@[0-9]*")), key=_number)


def add_gateway(layout: Layout) -> Path:
    number = max(map(_number, gateways(layout)), default=0) + 1
    link = layout.wanted / GATEWAY_TEMPLATE.replace("@", f"@{number}")
    point(link, Path("..", GATEWAY_TEMPLATE))
    return link


def point(link: Path, target: Path) -> None:
    """In one step, so that the link is never missing."""
    if link.is_symlink() and link.readlink() == target:
        return
    link.parent.mkdir(parents=True, exist_ok=True)
    draft = link.with_name(f".{os.getpid()}.new")
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    draft.replace(link)


def _number(link: Path) -> int:
    return int(link.stem.partition("@")[2])
