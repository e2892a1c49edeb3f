"""The digest-keyed store of model files, in the user's cache.

`blobs/DIGEST` holds each file once. A version's folder is `models/ID`, a set of links to those.
"""

import contextlib
import hashlib
import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from appliance.errors import Invalid
from appliance.host.cache_work import Progress, cache_faults, require_space, sole_writer
from appliance.host.home import user_cache
from appliance.registry.byte_meter import ByteMeter
from appliance.registry.digests import (
    FileMismatch,
    check_files,
    check_no_strangers,
    digest_of,
    note_digest,
    notes_in,
)
from appliance.registry.hub import POOLING_FILE
from appliance.registry.manifest import Manifest, Source
from appliance.registry.model_checks import check_model
from appliance.registry.weights import SPARE_BYTES, Weights, ensure_weights

_BLOCK_BYTES = 2**23


class Mirrored(Struct, frozen=True):
    # With its exact revision and the digest of every file.
    manifest: Manifest
    folder: Path


def mirror_root() -> Path:
    return user_cache() / "mirror"


def notes_folder() -> Path:
    return notes_in(user_cache())


def blob_path(digest: str) -> Path:
    return mirror_root() / "blobs" / digest


def folder_for(files: Mapping[str, str]) -> Path:
    key = hashlib.sha256(msgspec.json.encode(files, order="sorted")).hexdigest()
    return mirror_root() / "models" / key[:20]


def verify_files(folder: Path, manifest: Manifest, progress: Progress = lambda _: None) -> None:
    """Reads every byte, so it blocks for long. Raises `FileMismatch`, which names the file."""
    _verify(folder, manifest, progress, reread=True)


def mirror_model(manifest: Manifest, progress: Progress) -> Mirrored:
    """Fetches or copies a model in, and refuses one that must not be served."""
    source = manifest.source
    if source.folder and not Path(source.folder).exists() and _is_held(manifest):
        return Mirrored(manifest, ensure_mirrored(manifest, progress))
    weights = ensure_weights(manifest, progress)
    files = _digests(manifest, weights, progress)
    _require_listed(manifest, files, weights.folder)
    check_model(weights.folder)
    job = f"copying {manifest.name} into the mirror"
    with sole_writer(folder_for(files), job, progress):
        if source.repo:
            _move_in(weights.folder, files)
            source = Source(repo=source.repo, revision=weights.version)
        else:
            _copy_in(manifest.name, weights.folder, files, job, progress)
    pinned = structs.replace(manifest, source=source, files=files)
    return Mirrored(pinned, ensure_mirrored(pinned, progress))


def ensure_mirrored(manifest: Manifest, progress: Progress) -> Path:
    """The verified folder of a stored version. Only a file that is missing needs its source."""
    if not _is_held(manifest):
        return mirror_model(manifest, progress).folder
    folder = _link(manifest.files)
    try:
        _verify(folder, manifest, progress, reread=False)
    except FileMismatch as error:
        raise Invalid(f"{error} {repair_advice(manifest.name)}") from None
    return folder


def repair(manifest: Manifest, progress: Progress) -> Path:
    """Drops what is damaged, and fetches it again."""
    folder = folder_for(manifest.files)
    meter = _meter(f"Checking {manifest.name}", folder, manifest.files, progress)
    for digest in manifest.files.values():
        blob = blob_path(digest)
        if blob.exists() and digest_of(blob, notes_folder(), reread=True, meter=meter) != digest:
            blob.unlink()
    for path in list(folder.rglob("*")):
        # Sound links stay, since engines may be loading through them.
        own = manifest.files.get(path.relative_to(folder).as_posix())
        if not path.is_dir() and (own is None or _linked_digest(path) != own):
            path.unlink()
    return ensure_mirrored(manifest, progress)


def repair_advice(model: str) -> str:
    return f"To fetch it again, run `tokenbooth model verify {model} --repair`."


def _verify(folder: Path, manifest: Manifest, progress: Progress, *, reread: bool) -> None:
    meter = _meter(f"Checking {manifest.name}", folder, manifest.files, progress)
    check_files(folder, manifest.files, notes_folder(), reread=reread, meter=meter)
    if manifest.engine == "vllm" and manifest.files:
        check_no_strangers(folder, manifest.files)


def _is_held(manifest: Manifest) -> bool:
    return bool(manifest.files) and all(blob_path(d).exists() for d in manifest.files.values())


def _digests(manifest: Manifest, weights: Weights, progress: Progress) -> dict[str, str]:
    meter = _meter(f"Checking {manifest.name}", weights.folder, weights.files, progress)
    files = {}
    for name, published in sorted(weights.files.items()):
        path = weights.folder / name
        if linked := _linked_digest(path):
            # It is in the mirror already, and is checked there.
            files[name] = linked
            continue
        files[name] = digest_of(path, notes_folder(), meter=meter)
        if published not in (None, files[name]):
            path.unlink()
            raise Invalid(f"{name} in {weights.folder} was damaged, and is deleted. Try again.")
    return files


def _require_listed(manifest: Manifest, found: Mapping[str, str], folder: Path) -> None:
    listed = manifest.files
    for name in sorted({*listed, *found}) if listed else ():
        if name not in found:
            what = "is missing, and the manifest lists it"
        elif name not in listed:
            what = "is not one that the manifest lists"
        elif found[name] != listed[name]:
            what = f"has changed: its SHA-256 starts {found[name][:12]}, not {listed[name][:12]}"
        else:
            continue
        raise Invalid(
            f"{name} in {folder} {what}. Get a good copy; or, if the change is meant, delete "
            "[files] from the manifest and add it as a new version."
        )


def _move_in(downloads: Path, files: Mapping[str, str]) -> None:
    """A link stays behind, by which the next download knows that the file is here."""
    for name, digest in files.items():
        path = downloads / name
        if not path.is_symlink():
            if not _is_sound(digest):
                draft = _draft(digest)
                try:
                    draft.hardlink_to(path)
                except OSError:
                    # Not every file system has hard links, and a rename is as good.
                    path.replace(draft)
                _seal(draft, digest)
            _point(path, digest)
            note_digest(blob_path(digest), digest, notes_folder())


def _copy_in(
    model: str, source: Path, files: Mapping[str, str], job: str, progress: Progress
) -> None:
    lacking = {name: digest for name, digest in files.items() if not _is_sound(digest)}
    if not lacking:
        return
    meter = _meter(f"Copying {model}", source, lacking, progress)
    require_space(mirror_root(), meter.total + SPARE_BYTES, job)
    for name, digest in lacking.items():
        draft = _draft(digest)
        try:
            with (source / name).open("rb") as original, draft.open("wb") as copy:
                while block := original.read(_BLOCK_BYTES):
                    meter(copy.write(block))
                copy.flush()
                os.fsync(copy.fileno())
            with draft.open("rb") as written:
                if hashlib.file_digest(written, "sha256").hexdigest() != digest:
                    raise Invalid(f"{name} in {source} changed while it was copied. Try again.")
            _seal(draft, digest)
            note_digest(blob_path(digest), digest, notes_folder())
        finally:
            draft.unlink(missing_ok=True)


def _is_sound(digest: str) -> bool:
    return blob_path(digest).exists() and digest_of(blob_path(digest), notes_folder()) == digest


def _draft(digest: str) -> Path:
    blob_path(digest).parent.mkdir(parents=True, exist_ok=True)
    return blob_path(f"{digest}.{secrets.token_hex(4)}.partial")


def _seal(draft: Path, digest: str) -> None:
    draft.chmod(0o444)
    draft.replace(blob_path(digest))


def _link(files: Mapping[str, str]) -> Path:
    folder = folder_for(files)
    with cache_faults(folder.parent, "linking a model's files"):
        for name, digest in files.items():
            if not os.path.lexists(folder / name):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (_copy_out if POOLING_FILE.fullmatch(name) else _point)(folder / name, digest)
    return folder


def _copy_out(path: Path, digest: str) -> None:
    """vLLM refuses a pooling module's file that is a link out of the model's folder."""
    draft = _draft(digest)
    shutil.copy(blob_path(digest), draft)
    draft.replace(path)


def _point(path: Path, digest: str) -> None:
    """Relative, so that the cache can be moved. Made elsewhere, so that no half of it is seen."""
    draft = _draft(digest)
    draft.symlink_to(os.path.relpath(blob_path(digest).resolve(), path.parent.resolve()))
    draft.replace(path)


def _linked_digest(path: Path) -> str | None:
    target = path.resolve()
    return target.name if target.parent == blob_path("_").parent.resolve() else None


def _meter(doing: str, folder: Path, names: Mapping[str, object], progress: Progress) -> ByteMeter:
    total = 0
    for name in names:
        with contextlib.suppress(OSError):
            total += (folder / name).stat().st_size
    return ByteMeter(doing, total, progress)
