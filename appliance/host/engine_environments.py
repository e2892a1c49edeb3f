"""vLLM's own Python environments: one for each version and device, in the user's cache.

An environment counts as installed once it has a stamp, which is written last.
"""

import hashlib
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from appliance.errors import Invalid
from appliance.host.cache_work import GB, Progress, require_space, sole_writer
from appliance.host.home import user_cache
from appliance.host.install_steps import Installer
from appliance.host.private_files import write_private

__all__ = [
    "STAMP",
    "Device",
    "Progress",
    "cuda_build",
    "ensure_environment",
    "installed_vllm",
    "is_installed",
    "own_requirements",
    "pinned_versions",
    "require_known",
    "shipped_versions",
]

Device = Literal["gpu", "cpu"]

STAMP = "installed-at"
_REQUIREMENTS = Path(__file__).with_name("engine_requirements")
_PLUGIN = Path(__file__).with_name("vllm_cpu_plugin")
_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
# At the peak, with downloads. Most indexes have only the CUDA build of PyTorch, even for a CPU.
_DISK_NEEDED = {"cpu": 12 * GB, "gpu": 18 * GB}
# Importing checks the install, and compiles just the modules that a start needs.
_IMPORTS = {
    "cpu": "vllm.entrypoints.cli.serve, vllm.v1.engine.core, vllm.v1.worker.cpu_worker, "
    "vllm.model_executor.models.transformers",
    "gpu": "vllm.entrypoints.cli.serve, vllm.v1.engine.core",
}


@dataclass(frozen=True)
class _Environment:
    folder: Path
    device: Device
    requirements: Path

    @property
    def vllm(self) -> Path:
        return self.folder / "bin" / "vllm"

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def packages(self) -> Path:
        return self.folder / "lib" / _PYTHON / "site-packages"

    @property
    def stamp(self) -> Path:
        return self.folder / STAMP

    def has_packages(self) -> bool:
        """False too for one that was moved, or whose Python is gone: neither would start."""
        try:
            in_place = self.stamp.read_bytes() == bytes(self.folder)
        except OSError:
            return False
        return in_place and self.python.exists() and self.vllm.exists()

    def stale_plugin_files(self) -> dict[Path, bytes]:
        if self.device != "cpu":
            return {}
        return {
            path: content
            for name, content in _plugin_files().items()
            if not (path := self.packages / name).exists() or path.read_bytes() != content
        }


def shipped_versions() -> list[str]:
    return sorted(path.name for path in _REQUIREMENTS.iterdir())


def own_requirements() -> Path:
    """A folder for each other version that `engine install` was asked for."""
    return user_cache() / "engine-requirements"


def pinned_versions() -> list[str]:
    """Every version that there are requirements for."""
    own = (path.parent.name for path in own_requirements().glob("*/common.txt"))
    return sorted({*shipped_versions(), *own})


def require_known(version: str) -> None:
    if version not in (known := pinned_versions()):
        raise Invalid(
            f"This release has no environment for vLLM {version}. Set engine_version to "
            f"{' or '.join(known)}, or run `tokenbooth engine install {version}`."
        )


def is_installed(version: str, device: Device) -> bool:
    return _locate(version, device).has_packages()


def cuda_build(version: str) -> tuple[int, int] | None:
    """The CUDA that its GPU environment has, or is pinned to. None when nothing says."""
    environment = _locate(version, "gpu")
    installed = (path.name for path in environment.packages.glob("nvidia_cuda_runtime*.dist-info"))
    for name in (*installed, *_pins(environment.requirements / "gpu.txt")):
        if found := re.match(r"nvidia.cuda.runtime(?:.cu\d+)?(?:==|-)(\d+)\.(\d+)", name):
            return int(found[1]), int(found[2])
    return None


def installed_vllm(version: str, device: Device) -> Path | None:
    """The `vllm` executable, if its environment is complete."""
    environment = _locate(version, device)
    ready = environment.has_packages() and not environment.stale_plugin_files()
    return environment.vllm if ready else None


def ensure_environment(version: str, device: Device, progress: Progress) -> Path:
    """The `vllm` executable. Blocks for minutes the first time."""
    if executable := installed_vllm(version, device):
        return executable
    environment = _locate(version, device)
    job = f"installing vLLM {version} for the {device.upper()}"
    with sole_writer(environment.folder, job, progress):
        if environment.has_packages():
            _write_plugin(environment)
            return environment.vllm
        # What an interrupted pip left cannot be trusted. Its downloads are in pip's own cache.
        shutil.rmtree(environment.folder, ignore_errors=True)
        require_space(environment.folder.parent, _DISK_NEEDED[device], job)
        try:
            _install(environment, job, progress)
        except Exception:
            shutil.rmtree(environment.folder, ignore_errors=True)
            raise
    return environment.vllm


def _locate(version: str, device: Device) -> _Environment:
    require_known(version)
    requirements = (
        _REQUIREMENTS if version in shipped_versions() else own_requirements()
    ) / version
    pins = _pins(requirements / "common.txt") + _pins(requirements / f"{device}.txt")
    # New pins get a new folder, so that engines running from the old one are not disturbed.
    digest = hashlib.sha256("\n".join(pins).encode()).hexdigest()[:8]
    folder = user_cache() / "engines" / f"vllm-{version}-{device}-{_PYTHON}-{digest}"
    return _Environment(folder, device, requirements)


def _pins(path: Path) -> list[str]:
    return [line for line in path.read_text().splitlines() if line and not line.startswith("#")]


def _install(environment: _Environment, job: str, progress: Progress) -> None:
    common = environment.requirements / "common.txt"
    for_device = environment.requirements / f"{environment.device}.txt"
    with Installer(environment.folder, environment.packages, job, progress) as installer:
        installer.make_environment()
        installer.pip("--constraint", common, "--requirement", for_device)
        installer.pip("--no-deps", "--requirement", common)
        if environment.device == "cpu":
            # PyTorch's CUDA build brings it. vLLM would use it, and die at the first request.
            installer.remove("triton")
            _write_plugin(environment)
        installer.check_imports(_IMPORTS[environment.device])
    write_private(environment.stamp, bytes(environment.folder))


def _plugin_files() -> dict[str, bytes]:
    """The plugin as an installed package, since vLLM finds it through an entry point."""
    name = _PLUGIN.name
    files = {f"{name}/{path.name}": path.read_bytes() for path in _PLUGIN.glob("*.py")}
    about = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
        "entry_points.txt": f"[vllm.platform_plugins]\nplain_cpu = {name}:register\n",
    }
    return files | {f"{name}-1.dist-info/{file}": text.encode() for file, text in about.items()}


def _write_plugin(environment: _Environment) -> None:
    for path, content in environment.stale_plugin_files().items():
        path.parent.mkdir(exist_ok=True)
        write_private(path, content)
