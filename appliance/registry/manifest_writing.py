"""Writes the operator's own manifest of a model, as `model add` has pinned it."""

import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct, structs

from appliance.host.home import Home
from appliance.host.private_files import write_private
from appliance.host.toml_text import toml_value
from appliance.registry.manifest import Manifest
from appliance.registry.manifest_files import own_manifest_path, read_manifest

_HEADING = """\
# Written by `tokenbooth model add`. An edit changes nothing that is served: add the model again,
# and it becomes a new version. To take other files, delete the section [files] first.
"""
# Stated even where they are the default, since a later release may have another.
_ALWAYS = frozenset({"engine_version", "max_sequences"})


def write_manifest(home: Home, manifest: Manifest) -> Path:
    """A file that says the same is left alone, and another is kept beside it as `.before`."""
    home.models.mkdir(mode=0o700, exist_ok=True)
    path = own_manifest_path(home, manifest.name)
    if path is None:
        stem = re.sub(r"[^\w.-]+", "--", manifest.name.lower())
        tries = (home.models / f"{stem}{f'-{n}' if n > 1 else ''}.toml" for n in range(1, 10_000))
        path = next(each for each in tries if not each.exists())
    elif read_manifest(path) == manifest:
        return path
    else:
        write_private(path.with_name(f"{path.name}.before"), path.read_bytes())
    write_private(path, manifest_text(manifest).encode())
    return path


def manifest_text(manifest: Manifest) -> str:
    files = [
        f"{toml_value(name)} = {toml_value(digest)}" for name, digest in manifest.files.items()
    ]
    lines = [*_lines(structs.replace(manifest, files={}), ""), "", "[files]", *files]
    return _HEADING + "\n".join(lines) + "\n"


def _lines(section: Struct, path: str) -> Iterator[str]:
    values = {
        field.name: value
        for field in structs.fields(section)
        if (value := getattr(section, field.name)) not in (field.default, {})
        or field.name in _ALWAYS
    }
    for name, value in values.items():
        if not isinstance(value, Struct):
            yield f"{name} = {toml_value(value)}"
    for name, value in values.items():
        if isinstance(value, Struct):
            yield from ("", f"[{path}{name}]", *_lines(value, f"{path}{name}."))
