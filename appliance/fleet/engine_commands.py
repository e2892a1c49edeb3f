"""The command and the whole environment that start one of a pool's engines."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import appliance
from appliance.errors import Unavailable
from appliance.fleet.pool_rows import Pool
from appliance.host.home import user_cache
from appliance.registry import checked_start
from appliance.registry.digests import notes_in

_PACKAGE_ROOT = str(Path(appliance.__file__).parents[1])


@dataclass(frozen=True)
class EngineCommand:
    arguments: list[str]
    environment: dict[str, str]


def engine_command(pool: Pool, gpus: Sequence[str], socket: Path) -> EngineCommand:
    """The model's files are checked against their digests first, in the engine's own process."""
    engine = _engine_itself(pool, gpus, socket)
    if not pool.manifest.files:
        return engine
    order = {
        "folder": pool.folder,
        "files": pool.manifest.files,
        "notes": str(notes_in(user_cache())),
        # A simulated model's folder also holds the faults that its engines start with.
        "only_these": pool.device != "simulated",
        "python_path": engine.environment.get("PYTHONPATH"),
    }
    return EngineCommand(
        [sys.executable, "-S", "-m", checked_start.__name__, *engine.arguments],
        engine.environment | {"PYTHONPATH": _PACKAGE_ROOT, checked_start.ORDER: json.dumps(order)},
    )


def _engine_itself(pool: Pool, gpus: Sequence[str], socket: Path) -> EngineCommand:
    pooling = pool.manifest.task == "embedding"
    if pool.device == "simulated":
        from appliance.simulator.command import simulator_command

        return EngineCommand(
            simulator_command(pool.model, pool.profile, pool.model_folder, socket, pooling=pooling),
            {"PYTHONPATH": _PACKAGE_ROOT},
        )
    from appliance.fleet.vllm_command import vllm_command, vllm_environment
    from appliance.host.engine_environments import installed_vllm

    version = pool.manifest.engine_version
    executable = installed_vllm(version, pool.device)
    if executable is None:
        raise Unavailable(f"vLLM {version} is not installed; run `tokenbooth up` to install it")
    return EngineCommand(
        vllm_command(
            executable,
            pool.model,
            pool.profile,
            pool.model_folder,
            socket,
            pool.device,
            pooling=pooling,
        ),
        vllm_environment(pool.device, gpus, socket.parent)
        | ({"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if pool.profile.lora else {}),
    )
