"""Finds the manifest that a name on the command line stands for."""

import difflib
import os
import re
from pathlib import Path

from msgspec import structs

from appliance.errors import Conflict, Invalid, NotFound
from appliance.host.cache_work import GB, Progress
from appliance.host.home import Home
from appliance.host.toml_files import read_toml
from appliance.host.user_files import typed_path
from appliance.registry.derived_manifest import derive_manifest
from appliance.registry.manifest import Manifest, Source
from appliance.registry.weights import HubUnreachable, describe_on_hub, local_weight_files
from appliance.shipped import shipped_folder

CPU_DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Largest first. Each one's manifest says how much memory it needs.
GPU_DEFAULTS = ("Qwen/Qwen3-14B", "Qwen/Qwen3-8B", "Qwen/Qwen3-4B", "Qwen/Qwen3-1.7B")

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_PAGE = re.compile(r"https?://[^/]+/([^/]+/[^/?#]+).*")


def choose_manifest(
    name: str | None,
    home: Home,
    device: str,
    smallest_gpu_bytes: int | None,
    progress: Progress = lambda _: None,
) -> Manifest:
    """None is the default model for this machine."""
    if name is None:
        manifest = _default(known_manifests(home), device, smallest_gpu_bytes)
    else:
        manifest = find_manifest(name, home, device, smallest_gpu_bytes, progress)
    require_servable(manifest, device)
    return manifest


def find_manifest(
    name: str,
    home: Home,
    device: str,
    gpu_bytes: int | None,
    progress: Progress,
    revision: str = "main",
) -> Manifest:
    """`name` is a .toml file, a manifest's name, a folder or a hub name, tried in that order."""
    if name.lower().endswith(".toml"):
        return read_manifest(_expanded(name))
    return _named(name.strip(), revision, known_manifests(home), device, gpu_bytes, progress)


def require_servable(manifest: Manifest, device: str) -> None:
    if manifest.engine != "vllm":
        raise Invalid(f"{manifest.name} is set to the simulator, which has only its own models.")
    if gap := _gap_for_vllm(manifest):
        raise Invalid(f"For {manifest.name}, {gap}")
    if device == "cpu" and manifest.profile.gpu_count > 1:
        raise Invalid(
            f"{manifest.name} is set to span {manifest.profile.gpu_count} GPUs, and none was "
            "found. Check the NVIDIA driver, or choose another model."
        )


def own_manifest_path(home: Home, name: str) -> Path | None:
    paths = _manifest_paths(home.models)
    return next((p for p in paths if read_manifest(p).name.lower() == name.lower()), None)


def known_manifests(home: Home) -> dict[str, Manifest]:
    """By lower-case name. One of the operator's replaces a shipped one of the same name."""
    return _manifests_in(shipped_folder("models")) | _manifests_in(home.models)


def read_manifest(path: Path) -> Manifest:
    manifest = read_toml(path, Manifest)
    if manifest.engine == "vllm" and (gap := _gap_for_vllm(manifest)):
        raise Invalid(f"{path}: {gap}")
    if manifest.source.folder is None:
        return manifest
    folder = typed_path(path.parent / _expanded(manifest.source.folder))
    return structs.replace(manifest, source=Source(folder=str(folder)))


def _expanded(text: str) -> Path:
    # Unlike Path's method, this does not raise for an unknown user.
    return Path(os.path.expanduser(text))  # noqa: PTH111


def _gap_for_vllm(manifest: Manifest) -> str | None:
    if not (manifest.source.repo or manifest.source.folder):
        return "[source] needs a repo or a folder."
    if manifest.task == "embedding" and (unfit := _only_for_text(manifest)):
        return f"an embedding model cannot have {unfit}. Remove it."
    for capability, parser in (("tools", "tool_parser"), ("reasoning", "reasoning_parser")):
        if capability in manifest.capabilities and not getattr(manifest.profile, parser):
            return f"the capability '{capability}' needs {parser} under [profile]."
    return None


def _only_for_text(manifest: Manifest) -> str | None:
    parts = ("tool_parser", "reasoning_parser", "speculative", "lora", "images")
    given = {"capabilities": manifest.capabilities}
    given |= {name: getattr(manifest.profile, name) for name in parts}
    return next((name for name, value in given.items() if value), None)


def _manifest_paths(folder: Path) -> list[Path]:
    # Editors and macOS leave hidden files with the same ending.
    return sorted(folder.glob("[!.]*.toml"))


def _manifests_in(folder: Path) -> dict[str, Manifest]:
    manifests: dict[str, Manifest] = {}
    paths: dict[str, Path] = {}
    for path in _manifest_paths(folder):
        manifest = read_manifest(path)
        key = manifest.name.lower()
        if key in paths:
            raise Conflict(f"{paths[key]} and {path} both define {manifest.name}. Rename one.")
        manifests[key], paths[key] = manifest, path
    return manifests


def _default(known: dict[str, Manifest], device: str, gpu_bytes: int | None) -> Manifest:
    if device == "gpu":
        if gpu_bytes is None:
            raise Invalid("The GPUs' memory is unknown, so name a model: `tokenbooth up MODEL`.")
        for name in GPU_DEFAULTS:
            if (known[name.lower()].min_gpu_gb or 0) * GB <= gpu_bytes:
                return known[name.lower()]
    return known[CPU_DEFAULT.lower()]


def _named(
    name: str,
    revision: str,
    known: dict[str, Manifest],
    device: str,
    gpu_bytes: int | None,
    progress: Progress,
) -> Manifest:
    if page := _HUB_PAGE.fullmatch(name):
        name = page[1]
    if name.lower() in known:
        return known[name.lower()]
    if name.startswith(("/", "./", "../", "~/")) or (name and os.path.isdir(name)):  # noqa: PTH112
        folder = typed_path(name)
        weight_bytes = sum(path.stat().st_size for path in local_weight_files(folder))
        name, source, licence = _name_for(folder), Source(folder=str(folder)), _licence_in(folder)
    elif _HUB_NAME.fullmatch(name):
        try:
            snapshot, folder = describe_on_hub(name, progress, revision)
        except (NotFound, HubUnreachable) as error:
            raise type(error)(f"{error}{_suggestion(name, known)}") from error
        weight_bytes = sum(file.size for file in snapshot.files if file.is_weights)
        source, licence = Source(repo=name, revision=snapshot.commit), snapshot.licence
    else:
        raise NotFound(
            f"There is no model '{name}'. Give a hub name such as {GPU_DEFAULTS[1]}, a folder, "
            f"or a .toml manifest.{_suggestion(name, known)}"
        )
    return derive_manifest(
        name,
        source,
        folder,
        weight_bytes=weight_bytes,
        licence=licence,
        device=device,
        gpu_bytes=gpu_bytes,
    )


def _licence_in(folder: Path) -> str | None:
    """A model card states it in its front matter."""
    try:
        card = (folder / "README.md").read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return None
    front = card.partition("\n---")[0] if card.startswith("---") else ""
    stated = re.search(r"""^license: *["']?([\w.-]+)""", front, re.MULTILINE | re.ASCII)
    return stated[1] if stated else None


def _name_for(folder: Path) -> str:
    """Tenants see it, so it is the folder's name and never its path."""
    cached_as = folder.parent.parent.name
    if folder.parent.name == "snapshots" and cached_as.startswith("models--"):
        # The hub client's own cache names a folder by its commit.
        return cached_as.removeprefix("models--").replace("--", "/")
    return re.sub(r"[^\w.-]+", "-", folder.name, flags=re.ASCII).strip("-._")[:100] or "model"


def _suggestion(name: str, known: dict[str, Manifest]) -> str:
    spellings = {key.rpartition("/")[2]: manifest.name for key, manifest in known.items()}
    close = difflib.get_close_matches(name.lower().rpartition("/")[2], spellings, n=1)
    return f" Did you mean '{spellings[close[0]]}'?" if close else ""
