"""The build's hook: compiles the gateway's one C file. Without a compiler the build goes on."""

import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE, MODULE = "appliance/gateway/_beat.c", "appliance/gateway/_beat.abi3.so"
FLAGS = ("-O2", "-shared", "-fPIC", "-fstack-protector-strong", "-D_FORTIFY_SOURCE=2")


class CompileBeat(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        made = Path(self._scratch.name, "module.so")
        self._compile(made)
        if version == "editable":
            # Not written over: a gateway that runs has it mapped.
            (in_clone := Path(self.root, MODULE)).unlink(missing_ok=True)
            if made.exists():
                shutil.copy(made, in_clone)
        elif made.exists():
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")
            build_data["force_include"][str(made)] = MODULE

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()

    def _compile(self, made: Path) -> None:
        compiler = shlex.split(os.environ.get("CC") or "cc")
        headers = sysconfig.get_config_var("INCLUDEPY")
        try:
            command = [*compiler, *FLAGS, "-I", headers, SOURCE, "-o", made]
            subprocess.run(command, cwd=self.root, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            made.unlink(missing_ok=True)
            self.app.display_warning(f"The relay's loop stays in Python, at a higher cost: {error}")
