"""Finds a model's files at their source: a local folder, or a download from the hub.

A hub revision such as `main` is looked up once and then stays pinned to that commit, so a later
run needs no network and never serves other weights than the first did.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from urllib.parse import quote

import msgspec

from appliance.errors import Invalid, NotFound
from appliance.host.cache_work import Progress, require_space, sole_writer
from appliance.host.home import user_cache
from appliance.host.private_files import write_private
from appliance.host.user_files import typed_path
from appliance.registry import hub
from appliance.registry.byte_meter import ByteMeter
from appliance.registry.digests import note_digest, notes_in
from appliance.registry.hub import HubFile, HubUnreachable, Snapshot
from appliance.registry.manifest import Manifest
from appliance.registry.model_checks import tensors_in
from appliance.registry.model_folder import read_json
from appliance.registry.pooling import MODULES, check_pooling

__all__ = [
    "SPARE_BYTES",
    "HubUnreachable",
    "Weights",
    "describe_on_hub",
    "ensure_weights",
    "local_weight_files",
    "look_up_revision",
]

# The store and the logs may share the disk, and must not find it full.
SPARE_BYTES = 500 * 10**6
# How a pickle begins, and the zip file that PyTorch puts one in.
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_NO_PICKLES = "which can run code and is never loaded. Choose a safetensors release of the model."


class Weights(msgspec.Struct, frozen=True):
    folder: Path
    # The hub's commit. None for a local folder.
    version: str | None
    # Those in the folder that are served, each with the SHA-256 that the hub gives for it.
    files: dict[str, str | None]


def ensure_weights(manifest: Manifest, progress: Progress) -> Weights:
    weights = _weights(manifest, progress)
    if manifest.task == "embedding":
        check_pooling(manifest.name, weights.folder, list(weights.files))
    return weights


def _weights(manifest: Manifest, progress: Progress) -> Weights:
    source, pooling = manifest.source, manifest.task == "embedding"
    served = partial(hub.served_files, code=manifest.profile.remote_code, pooling=pooling)
    if source.folder is not None:
        folder = typed_path(source.folder)
        local_weight_files(folder)
        paths = [*folder.iterdir(), *folder.glob("*/*")]
        names = [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
        return Weights(folder, None, dict.fromkeys(served(names)))
    if source.repo is None:
        raise Invalid(f"{manifest.name} has no weights. Set repo or folder under [source].")
    snapshot = _pinned(source.repo, source.revision or "main", progress)
    if pooling and all(file.name != MODULES for file in snapshot.files):
        # An earlier release pinned it without the files that say how to pool.
        snapshot = _listed(snapshot.repo, snapshot.commit, progress)
    wanted = served([file.name for file in snapshot.files])
    files = [file for file in snapshot.files if file.name in wanted]
    folder = _fetch(snapshot, files, progress)
    # One that is a link has been through this, and the mirror answers for it now.
    if not all((folder / file.name).is_symlink() for file in files):
        local_weight_files(folder)
    return Weights(folder, snapshot.commit, {file.name: file.sha256 for file in files})


def look_up_revision(repo: str, revision: str, progress: Progress) -> str:
    """The commit that a branch or a tag is at now. Where it was pinned before, it stays."""
    if hub.COMMIT.fullmatch(revision):
        return revision
    listed = _listed(repo, revision, progress)
    pin = _repo_folder(repo) / f"{listed.commit}.json"
    with sole_writer(pin, f"downloading {repo}", progress):
        write_private(pin, msgspec.json.encode(listed))
    return listed.commit


def describe_on_hub(repo: str, progress: Progress, revision: str = "main") -> tuple[Snapshot, Path]:
    """Fetches only the small files, which are enough to decide whether to fetch the rest."""
    snapshot = _pinned(repo, revision, progress)
    return snapshot, _fetch(snapshot, [f for f in snapshot.files if f.is_description], progress)


def _repo_folder(repo: str) -> Path:
    return user_cache() / "weights" / quote(repo.replace("/", "--"), safe="")


def _pinned(repo: str, revision: str, progress: Progress) -> Snapshot:
    pin = _repo_folder(repo) / f"{quote(revision, safe='')}.json"
    if snapshot := _read_pin(pin):
        return snapshot
    listed = _listed(repo, revision, progress)
    with sole_writer(pin, f"downloading {repo}", progress):
        if snapshot := _read_pin(pin):
            return snapshot
        # Under its commit too, so that writing the commit into a manifest needs no network.
        for path in (pin.with_name(f"{listed.commit}.json"), pin):
            write_private(path, msgspec.json.encode(listed))
    return listed


def _listed(repo: str, revision: str, progress: Progress) -> Snapshot:
    progress(f"Looking up {repo} on the model hub")
    listed = hub.list_snapshot(repo, revision)
    _require_servable(repo, [*(file.name for file in listed.files), *listed.unsafe_weights])
    return listed


def _read_pin(path: Path) -> Snapshot | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Snapshot)
    except (OSError, msgspec.MsgspecError):
        return None


def _fetch(snapshot: Snapshot, files: Sequence[HubFile], progress: Progress) -> Path:
    folder = _repo_folder(snapshot.repo) / snapshot.commit
    if all(hub.is_fetched(file, folder) for file in files):
        return folder
    job = f"downloading {snapshot.repo}"
    with sole_writer(folder, job, progress):
        total, held = sum(f.size for f in files), sum(hub.bytes_held(f, folder) for f in files)
        require_space(folder.parent, total - held + SPARE_BYTES, job)
        meter = ByteMeter(f"Downloading {snapshot.repo}", total, progress, held)
        meter.show()
        for file in sorted(files, key=lambda file: file.size):
            if not hub.is_fetched(file, folder):
                _fetch_file(snapshot, file, folder, meter)
        meter.show()
    return folder


def _fetch_file(snapshot: Snapshot, file: HubFile, folder: Path, meter: ByteMeter) -> None:
    of_others = meter.done - hub.bytes_held(file, folder)
    hub.fetch(snapshot, file, folder, lambda held: meter(of_others + held - meter.done))
    if file.sha256:
        note_digest(folder / file.name, file.sha256, notes_in(user_cache()))


def _require_servable(model: object, names: list[str]) -> None:
    if not hub.weight_files(names):
        if pickles := hub.unsafe_weights(names):
            raise Invalid(
                f"{model} has no .safetensors weights. {pickles[0]} is a pickle checkpoint, "
                + _NO_PICKLES
            )
        raise Invalid(
            f"{model} has no .safetensors weights, and other formats, such as GGUF, are not "
            "loaded. Choose a safetensors release of the model."
        )
    for name in ("config.json", "tokenizer.json"):
        if name not in names:
            raise Invalid(f"{model} has no {name}. Choose a release in the Transformers layout.")


def local_weight_files(folder: Path) -> list[Path]:
    """Refuses a folder that an engine could not load."""
    try:
        names = [path.name for path in folder.iterdir() if path.is_file()]
        _require_servable(folder, names)
        shards = read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
        if pickles := hub.unsafe_weights(list(map(str, shards))):
            raise Invalid(f"{folder} needs {pickles[0]}, a pickle checkpoint, {_NO_PICKLES}")
        if missing := sorted(set(map(str, shards)) - set(hub.weight_files(names))):
            raise Invalid(f"{folder} lacks {missing[0]}. Copy the model again.")
        files = [folder / name for name in hub.weight_files(names)]
        for path in files:
            _require_safetensors(path)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise NotFound(f"There is no model folder at {folder}. Check the path.") from error
    except OSError as error:
        raise Invalid(f"Cannot read {error.filename} ({error.strerror}).") from error
    return files


def _require_safetensors(path: Path) -> None:
    if tensors_in(path) is not None:
        return
    with path.open("rb") as file:
        # The first bytes of safetensors are a length, which can be anything; then comes JSON.
        if (start := file.read(9)).startswith(_PICKLE_STARTS) and not start.endswith(b"{"):
            raise Invalid(f"{path} is a pickle checkpoint under another name, {_NO_PICKLES}")
    raise Invalid(
        f"{path} is cut short or is not safetensors. Copy it again; "
        "in a git clone, run `git lfs pull`."
    )
