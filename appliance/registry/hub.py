"""The Hugging Face hub: what a repository holds at one commit, and its files.

The hub's client restarts an interrupted file from its first byte, so the transfer is done here.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import (  # type: ignore[attr-defined]  # public, but not in __all__
    build_hf_headers,
    hf_raise_for_status,
    httpx,
)
from msgspec import Struct

from appliance.errors import Forbidden, Invalid, NotFound, Unavailable
from appliance.registry.manifest import FILE_NAME

_ANSWER_SECONDS = 30
_FRUITLESS_TRIES = 3
_SHA256 = re.compile(r"[0-9a-f]{64}")
COMMIT = re.compile(r"[0-9a-f]{40}")
_DESCRIPTIONS = frozenset(
    {
        "config.json",
        "generation_config.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "preprocessor_config.json",
        "processor_config.json",
        "video_preprocessor_config.json",
        "hf_quant_config.json",
        "quantize_config.json",
        "model.safetensors.index.json",
    }
)
_VOCABULARIES = frozenset({"tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"})
# Sentence Transformers' files. Without them vLLM pools in another way, and says nothing.
POOLING_FILE = re.compile(
    r"modules\.json|sentence_bert_config\.json"
    r"|\d_(Pooling|Dense)/(config\.json|model\.safetensors)"
)


class HubUnreachable(Unavailable):
    """The network, a proxy or the hub itself is in the way."""


class HubFile(Struct, frozen=True):
    name: str
    size: int
    # The hub has one only for large files.
    sha256: str | None = None

    @property
    def is_weights(self) -> bool:
        return self.name.endswith(".safetensors")

    @property
    def is_description(self) -> bool:
        pools = POOLING_FILE.fullmatch(self.name) is not None and not self.is_weights
        return pools or self.name in _DESCRIPTIONS or self.name.endswith(".jinja")


class Snapshot(Struct, frozen=True):
    """The files that serving can need. Its code is fetched only for `remote_code`."""

    repo: str
    commit: str
    licence: str | None
    files: tuple[HubFile, ...]
    # Named in the refusal of a model that has no other weights, and never fetched.
    unsafe_weights: tuple[str, ...] = ()


def weight_files(names: list[str]) -> list[str]:
    """Some publishers ship the same weights twice, the second time under another name."""
    tensors = sorted(name for name in names if name.endswith(".safetensors") and "/" not in name)
    return [name for name in tensors if name.startswith("model")] or tensors


def served_files(names: list[str], *, code: bool, pooling: bool) -> list[str]:
    wanted = {*_DESCRIPTIONS, *_VOCABULARIES, *weight_files(names)}
    wanted.update(filter(POOLING_FILE.fullmatch, names) if pooling else ())
    endings = (".jinja", ".py") if code else (".jinja",)
    return [n for n in names if FILE_NAME.fullmatch(n) and (n in wanted or n.endswith(endings))]


def unsafe_weights(names: list[str]) -> list[str]:
    endings = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle")
    return sorted(name for name in names if name.endswith(endings) and "training_args" not in name)


def list_snapshot(repo: str, revision: str) -> Snapshot:
    with _hub_faults(repo):
        info = HfApi().model_info(
            repo, revision=revision, files_metadata=True, timeout=_ANSWER_SECONDS
        )
        commit = info.sha or ""
        if not COMMIT.fullmatch(commit):
            raise HubUnreachable(f"The hub named no commit for {repo}. Check HF_ENDPOINT.")
        # Names become paths in the cache.
        listed = [file for file in info.siblings or () if FILE_NAME.fullmatch(file.rfilename)]
        names = [file.rfilename for file in listed]
        wanted = served_files(names, code=True, pooling=True)
        files = tuple(_describe(repo, commit, file) for file in listed if file.rfilename in wanted)
    licence = info.card_data.get("license") if info.card_data else None
    licence = licence if isinstance(licence, str) else None
    return Snapshot(repo, commit, licence, files, tuple(unsafe_weights(names)))


def _describe(repo: str, commit: str, file: RepoSibling) -> HubFile:
    if file.size is not None:
        return HubFile(file.rfilename, file.size, file.lfs.sha256 if file.lfs else None)
    # Mirrors often leave sizes out of a listing.
    url = hf_hub_url(repo, file.rfilename, revision=commit)
    about = get_hf_file_metadata(url, timeout=_ANSWER_SECONDS)
    if about.size is None:
        raise HubUnreachable(f"The hub gave no size for {file.rfilename}. Check HF_ENDPOINT.")
    digest = about.etag if about.etag and _SHA256.fullmatch(about.etag) else None
    return HubFile(file.rfilename, about.size, digest)


def bytes_held(file: HubFile, folder: Path) -> int:
    """What is on disk already, from a finished transfer or an interrupted one."""
    if is_fetched(file, folder):
        return file.size
    return min(_size(_partial(file, folder)), file.size)


def is_fetched(file: HubFile, folder: Path) -> bool:
    return (folder / file.name).exists() and _size(folder / file.name) == file.size


def fetch(snapshot: Snapshot, file: HubFile, folder: Path, held: Callable[[int], None]) -> None:
    """Carries on where the last try ended. The file gets its name only when it is whole."""
    partial = _partial(file, folder)
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    url = hf_hub_url(snapshot.repo, file.name, revision=snapshot.commit)
    furthest, fruitless = _size(partial), 0
    with _hub_faults(snapshot.repo):
        while _size(partial) < file.size:
            if fruitless == _FRUITLESS_TRIES:
                raise _unreachable(snapshot.repo, "the transfer keeps stopping")
            try:
                _append(url, partial, held)
            except httpx.TransportError:
                if fruitless + 1 == _FRUITLESS_TRIES:
                    raise
            fruitless = 0 if _size(partial) > furthest else fruitless + 1
            furthest = max(furthest, _size(partial))
    if not _is_intact(file, partial):
        partial.unlink()
        raise Unavailable(
            f"{file.name} of {snapshot.repo} arrived damaged, and was deleted. Try again."
        )
    partial.replace(folder / file.name)


def _append(url: str, partial: Path, held: Callable[[int], None]) -> None:
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if start := _size(partial):
        headers["Range"] = f"bytes={start}-"
    patience = httpx.Timeout(
        max(constants.HF_HUB_DOWNLOAD_TIMEOUT, _ANSWER_SECONDS), connect=_ANSWER_SECONDS
    )
    with get_session().stream(
        "GET", url, headers=headers, timeout=patience, follow_redirects=True
    ) as response:
        hf_raise_for_status(response)
        resumed = response.status_code == HTTPStatus.PARTIAL_CONTENT
        with partial.open("ab" if resumed else "wb") as output:
            for chunk in response.iter_bytes():
                output.write(chunk)
                held(output.tell())
            output.flush()
            os.fsync(output.fileno())


def _is_intact(file: HubFile, partial: Path) -> bool:
    if _size(partial) != file.size:
        return False
    with partial.open("rb") as content:
        return not file.sha256 or hashlib.file_digest(content, "sha256").hexdigest() == file.sha256


def _partial(file: HubFile, folder: Path) -> Path:
    return folder / f"{file.name}.partial"


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _unreachable(repo: str, cause: str) -> HubUnreachable:
    return HubUnreachable(
        f"Cannot reach the model hub for {repo} ({cause}). Check the network and any proxy and "
        "try again, or name a folder that holds the model."
    )


@contextmanager
def _hub_faults(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise Invalid(f"'{repo}' is not a hub name, which looks like Qwen/Qwen3-8B.") from error
    except errors.GatedRepoError as error:
        raise Forbidden(
            f"{repo} is gated. Accept its terms on its hub page, then set HF_TOKEN to a token of "
            "that account."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise NotFound(f"{repo} has no such revision. Correct it in the manifest.") from error
    except errors.RepositoryNotFoundError as error:
        raise _unknown(repo) from error
    except errors.HfHubHTTPError as error:
        raise _refusal(repo, error.response) from error
    except errors.OfflineModeIsEnabled as error:
        raise HubUnreachable(
            f"{repo} is not downloaded yet, and HF_HUB_OFFLINE is set. Unset it for one run."
        ) from error
    except httpx.TimeoutException as error:
        raise _unreachable(repo, "it does not answer") from error
    except httpx.RequestError as error:
        raise _unreachable(repo, str(error) or type(error).__name__) from error
    except ValueError as error:
        raise _unreachable(repo, "something else answered in its place") from error


def _unknown(repo: str) -> NotFound:
    return NotFound(
        f"The hub has no model {repo}. Check the name, or set HF_TOKEN if it is private."
    )


def _refusal(repo: str, response: httpx.Response) -> Exception:
    status = response.status_code
    if status == HTTPStatus.UNAUTHORIZED:
        # It is also how the hub denies that a model exists.
        if "credentials" not in response.headers.get("X-Error-Message", ""):
            return _unknown(repo)
        return Forbidden(f"The hub did not accept the token for {repo}. Correct or unset HF_TOKEN.")
    if status in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
        return HubUnreachable(
            f"The hub, or a mirror or proxy before it, will not serve {repo} (HTTP {status}). "
            "Check the name and your access, or name a folder that holds the model."
        )
    return HubUnreachable(f"The model hub answered HTTP {status} for {repo}. Try again later.")
