"""How the launcher starts a simulated engine."""

import sys
from pathlib import Path

import msgspec

from appliance.registry.manifest import Profile


def simulator_command(
    name: str, profile: Profile, folder: Path, socket: Path, *, pooling: bool = False
) -> list[str]:
    return [
        *(sys.executable, "-m", "appliance.simulator.engine", str(folder)),
        *("--uds", str(socket)),
        *("--served-model-name", name),
        *("--profile", msgspec.json.encode(profile).decode()),
        *("--runner", "pooling" if pooling else "generate"),
    ]
