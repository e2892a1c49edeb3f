"""Where `/metrics` is being served, which is not the chosen port when that was taken."""

import json
from pathlib import Path

from appliance.host.home import Home
from appliance.host.private_files import write_private


def address_file(home: Home) -> Path:
    """A list of targets, as Prometheus's `file_sd_configs` reads it."""
    return home.run / "metrics.json"


def metrics_url(home: Home) -> str | None:
    try:
        [group] = json.loads(address_file(home).read_bytes())
        return f"http://{group['targets'][0]}/metrics"
    except (OSError, ValueError):
        return None


def publish(home: Home, host: str, port: int) -> None:
    target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    write_private(address_file(home), json.dumps([{"targets": [target]}]).encode())
