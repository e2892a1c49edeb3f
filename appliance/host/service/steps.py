"""Has a release do a step with its own code, and keeps two commands from changing the service."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from appliance.errors import Conflict, Unavailable
from appliance.host.locks import Lock
from appliance.host.service.identity import as_root
from appliance.host.service.layout import Layout
from appliance.host.service.releases import Release


def run_step(release: Release, step: str, *arguments: str) -> bytes:
    """Its progress goes to our standard error. Its result, or why it failed, comes in a file."""
    with tempfile.NamedTemporaryFile(dir="/run", prefix="tokenbooth-") as answer:
        command = release.command("appliance.cli.service_step", answer.name, step, *arguments)
        status = subprocess.run(command, stdout=sys.stderr).returncode
        said = Path(answer.name).read_bytes()
    if status:
        raise Unavailable(said.decode() or f"The step '{step}' ended with status {status}.")
    return said


@contextmanager
def changing_the_service(layout: Layout) -> Iterator[None]:
    if layout.is_staged:
        yield
        return
    with as_root():
        if (lock := Lock.take(Path("/run/tokenbooth-change.lock"))) is None:
            raise Conflict("Another install, restart or upgrade is under way. Wait for it to end.")
        with lock:
            yield
