"""Decides what one `up` serves, and gets its files and engines ready.

`up` puts a version live only where its name has none, or when it is told to replace one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import structs

from appliance import clock
from appliance.billing.price_changes import seed_list_price
from appliance.errors import Conflict, Invalid, TokenboothError, Unavailable
from appliance.fleet.gpus import Gpu, discover_gpus
from appliance.fleet.pool_rows import Device
from appliance.fleet.pools import declare_pools
from appliance.host import engine_environments
from appliance.host.cache_work import Progress
from appliance.host.engine_environments import ensure_environment
from appliance.host.home import Home
from appliance.observe import events
from appliance.registry import mirror
from appliance.registry.catalog import register_model
from appliance.registry.manifest import Manifest, Source
from appliance.registry.manifest_files import choose_manifest, known_manifests
from appliance.registry.simulated_versions import FIRST_VERSION, simulated_version
from appliance.registry.versions import (
    NewVersion,
    Version,
    add_version,
    all_versions,
    champion_of,
    differences,
    same_version,
)
from appliance.simulator.gpus import is_simulated
from appliance.simulator.models import SIMULATED_MODELS, default_models
from appliance.store.database import Store
from appliance.tenants.audit import BOX, Act


def real_device(home: Home) -> tuple[engine_environments.Device, int | None]:
    """And the memory of the smallest GPU."""
    if is_simulated(home):
        raise Conflict(
            "This box is simulated, and runs no real model or engine. Use another --home, or "
            "start it without --simulate."
        )
    gpus = discover_gpus(home)
    return ("gpu", min(gpu.memory_bytes for gpu in gpus)) if gpus else ("cpu", None)


def restore_files(
    home: Home, store: Store, version: Version, progress: Progress, *, repair: bool = False
) -> None:
    """After a restore or a move, they are fetched again and are in another folder."""
    manifest = version.manifest
    if manifest.engine == "simulator":
        # A simulated model's files are this release's own, whichever release added it.
        made = simulated_version(home, version.name, version.version)
        folder = Path(made.folder)
        manifest = structs.replace(manifest, files=made.manifest.files, source=made.manifest.source)
    else:
        folder = (mirror.repair if repair else mirror.ensure_mirrored)(manifest, progress)
    if (folder, manifest) != (version.folder, version.manifest):
        stored = msgspec.json.encode(manifest).decode()
        store.update("models", version.id, folder=str(folder), manifest=stored)


@dataclass
class ServedModels:
    home: Home
    store: Store
    device: Device
    gpus: list[Gpu]
    progress: Progress
    # Gets each line that the operator must not miss.
    say: Callable[[str], None]

    def prepare(self, typed: Sequence[str], *, replace: bool) -> list[str]:
        """Returns the names that tenants can ask for."""
        if replace and not typed:
            raise Invalid("--replace needs the model that is to replace the live one.")
        if typed or not self._versions():
            defaults: Sequence[str | None] = (
                default_models(len(self.gpus)) if self._simulated else [None]
            )
            names = [self._take(each, replace) for each in typed or defaults]
        else:
            names = self._stored_names()
        champions = [v for v in self._versions() if v.is_champion]
        reason = "this `up` names other models" if typed else "it needs a GPU, and none was found"
        for version in champions:
            if version.name not in names:
                self.say(f"{version.name} is live, but not served: {reason}.")
        champions = sorted(
            (v for v in champions if v.name in names), key=lambda v: names.index(v.name)
        )
        self._make_ready(names, champions)
        declare_pools(self.store, [v.id for v in champions], self.device, self.gpus, clock.now())
        return [version.name for version in champions]

    def that_embed(self, names: Sequence[str]) -> list[str]:
        live = [v for v in self._versions() if v.is_champion and v.name in names]
        return [version.name for version in live if version.manifest.task == "embedding"]

    @property
    def _simulated(self) -> bool:
        return self.device == "simulated"

    @property
    def _engine_device(self) -> engine_environments.Device:
        return "gpu" if self.device == "gpu" else "cpu"

    def _versions(self) -> list[Version]:
        """Oldest first, of the kind that this box can run."""
        engine = "simulator" if self._simulated else "vllm"
        found = [each for each in all_versions(self.store) if each.manifest.engine == engine]
        return sorted(found, key=lambda each: each.id)

    def _stored_names(self) -> list[str]:
        """A box that has lost its driver must not try a GPU's model on its CPU."""
        versions = self._versions()
        live = [version for version in versions if version.is_champion]
        unfit = [v.name for v in live if self.device == "cpu" and _needs_gpu(v.manifest)]
        if unfit and len(unfit) == len(live):
            raise Unavailable(
                f"{unfit[0]} needs a GPU, and none was found. Check the NVIDIA driver, or name "
                "a model for the CPU: `tokenbooth up MODEL`."
            )
        return [version.name for version in versions if version.name not in unfit]

    def _take(self, typed: str | None, replace: bool) -> str:
        """Returns the model's name."""
        stored = champion_of(self.store, typed or "")
        if self._simulated:
            if stored and not replace:
                return stored.name
            new = simulated_version(self.home, str(typed), FIRST_VERSION)
            return self._register(new, replace, "a simulated box, by `tokenbooth up --simulate`")
        if typed in SIMULATED_MODELS:
            raise Invalid(f"{typed} is a simulated model. Run `tokenbooth up --simulate 4`.")
        if stored and not replace and stored.name.lower() not in known_manifests(self.home):
            return stored.name
        smallest = min((gpu.memory_bytes for gpu in self.gpus), default=None)
        manifest = choose_manifest(typed, self.home, self._engine_device, smallest, self.progress)
        engine_environments.require_known(manifest.engine_version)
        champion = None if replace else champion_of(self.store, manifest.name)
        try:
            mirrored = mirror.mirror_model(_held_still(manifest, champion), self.progress)
        except Unavailable as error:
            if champion is None:
                raise
            self.say(f"{champion.label} is served as before. {error}")
            return champion.name
        new = NewVersion(manifest=mirrored.manifest, folder=str(mirrored.folder))
        reason = "named to `tokenbooth up`" if typed else "the default model of `tokenbooth up`"
        return self._register(new, replace, reason + " --replace" * replace)

    def _register(self, new: NewVersion, replace: bool, reason: str) -> str:
        store, manifest, now = self.store, new.manifest, clock.now()
        champion = champion_of(store, manifest.name)
        known = same_version(store, manifest, new.version)
        if known and known.is_champion:
            return manifest.name
        if replace or not (champion or (known and known.state == "retired")):
            with store.write():
                register_model(store, manifest, new.version, Path(new.folder), now, reason)
                seed_list_price(store, manifest, now)
            if champion:
                self._warn(champion, f"{champion.label} is replaced and retired, with no rollout.")
            elif manifest.engine == "vllm":
                licence = manifest.licence or "not stated"
                self.say(f"{manifest.name} goes live without the gate. Its licence is {licence}.")
        elif champion and not known:
            staged = add_version(store, Act(BOX, now), new)
            changed = ", ".join(differences(champion.manifest, manifest)[:5])
            self._warn(
                champion,
                f"{manifest.name} has changed ({changed}), and tenants still get {champion.label}. "
                f"Run `tokenbooth model gate {staged.label}` and roll it out, or swap at once "
                "with `up --replace`.",
            )
        elif known:
            served = f"tenants get {champion.label}" if champion else "is not served"
            self.say(
                f"{known.label} is {known.state}, and {served}. `up --replace` would serve it."
            )
        return manifest.name

    def _make_ready(self, names: Sequence[str], champions: Sequence[Version]) -> None:
        """One version's trouble keeps the box down only if nothing else could be served."""
        troubles = {}
        for version in self._versions():
            if version.name in names and version.state != "retired":
                try:
                    restore_files(self.home, self.store, version, self.progress)
                    if not self._simulated:
                        engine_version = version.manifest.engine_version
                        ensure_environment(engine_version, self._engine_device, self.progress)
                except TokenboothError as error:
                    troubles[version.id] = version, error
        if champions and all(version.id in troubles for version in champions):
            raise troubles[champions[0].id][1]
        for version, trouble in troubles.values():
            self._warn(version, f"{version.label} cannot be started. {trouble}")

    def _warn(self, version: Version, message: str) -> None:
        event = events.Event(clock.now(), "warning", "model_at_start", version.subject, message)
        events.record(self.store, event)
        self.say(message)


def _needs_gpu(manifest: Manifest) -> bool:
    return manifest.min_gpu_gb is not None or manifest.profile.gpu_count > 1


def _held_still(manifest: Manifest, champion: Version | None) -> Manifest:
    """A manifest that names no commit means the one being served, wherever the hub has moved."""
    source = manifest.source
    if champion and source.repo and source.repo == champion.manifest.source.repo:
        revision = source.revision or champion.manifest.source.revision
        return structs.replace(manifest, source=Source(repo=source.repo, revision=revision))
    return manifest
