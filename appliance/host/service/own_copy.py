"""Copies the running Tokenbooth, with the libraries that it needs, into another environment.

So the service is exactly what the operator has tried, whether it came from a wheel or a clone.
"""

import os
import re
import shutil
import tomllib
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import appliance
from appliance.errors import Invalid, Unavailable
from appliance.host.cache_work import Progress

OWN_PACKAGES = ("appliance", "tui")
_DISTRIBUTION = "tokenbooth"
_ORIGIN = Path(appliance.__file__).parents[1]


def copy_running_release(packages: Path, extras: Sequence[str], progress: Progress) -> None:
    libraries = needed_libraries(extras)
    for number, library in enumerate(libraries, 1):
        progress(f"Copying libraries: {number} of {len(libraries)}")
        for file in library.files or ():
            source = Path(str(library.locate_file(file)))
            # What lies outside is a script that names the other environment's Python.
            if ".." not in file.parts and source.is_file():
                _copy(source, packages / file)
    for name in OWN_PACKAGES:
        _copy_tree(_ORIGIN / name, packages / name)
    if clone := _clone_s_description():
        shipped = clone["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
        for name, place in shipped.items():
            (_copy_tree if (_ORIGIN / name).is_dir() else _copy)(_ORIGIN / name, packages / place)
    about = packages / f"{_DISTRIBUTION}-{appliance.__version__}.dist-info"
    about.mkdir()
    lines = ["Metadata-Version: 2.1", f"Name: {_DISTRIBUTION}", f"Version: {appliance.__version__}"]
    lines += [f"Requires-Dist: {each}" for each in _own_requirements()]
    (about / "METADATA").write_text("\n".join([*lines, ""]), encoding="utf-8")


def needed_libraries(extras: Sequence[str]) -> list[metadata.Distribution]:
    own = _own_requirements()
    known = sorted(set(re.findall(r"""extra == ['"]([\w-]+)""", " ".join(own))))
    for extra in set(extras) - set(known):
        raise Invalid(f"There is no extra '{extra}'. Choose from: {', '.join(known)}.")
    found: dict[str, metadata.Distribution] = {}
    waiting, seen = {(_DISTRIBUTION, extra) for extra in ("", *extras)}, set()
    while waiting:
        seen.add(wanted := waiting.pop())
        name, extra = wanted
        if name != _DISTRIBUTION:
            found[name] = _find(name, extras)
        for needs in map(Requirement, (found[name].requires or ()) if name in found else own):
            if needs.marker is None or needs.marker.evaluate({"extra": extra}):
                parts = {(str(canonicalize_name(needs.name)), e) for e in ("", *needs.extras)}
                waiting |= parts - seen
    return [found[name] for name in sorted(found)]


def _clone_s_description() -> dict[str, Any] | None:
    if (_ORIGIN / "appliance/_shipped").exists():
        return None
    return tomllib.loads((_ORIGIN / "pyproject.toml").read_text(encoding="utf-8"))


def _own_requirements() -> list[str]:
    """In a clone, what pip once noted of it may be out of date."""
    if (clone := _clone_s_description()) is None:
        return _find(_DISTRIBUTION, ()).requires or []
    project = clone["project"]
    return project["dependencies"] + [  # type: ignore[no-any-return]
        f"{each}; extra == '{extra}'"
        for extra, requirements in project.get("optional-dependencies", {}).items()
        for each in requirements
    ]


def _find(name: str, extras: Sequence[str]) -> metadata.Distribution:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        chosen = f"[{','.join(extras)}]" if extras else ""
        raise Unavailable(
            f"{name} is not in this environment, which is what gets installed. "
            f"Install tokenbooth{chosen} into it with pip first."
        ) from None


def _copy_tree(source: Path, target: Path) -> None:
    for path in source.rglob("*"):
        inner = path.relative_to(source)
        if path.is_file() and not any(p == "__pycache__" or p[0] == "." for p in inner.parts):
            _copy(path, target / inner)


def _copy(source: Path, target: Path) -> None:
    """Readable by all and writable by its owner, whatever it was. Its time keeps a .pyc valid."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    about = source.stat()
    target.chmod(0o755 if about.st_mode & 0o100 else 0o644)
    os.utime(target, ns=(about.st_atime_ns, about.st_mtime_ns))
