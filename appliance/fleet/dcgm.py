"""Reads dcgm-exporter's metrics, under the names and units from before 4.9 and from 4.9 on."""

import asyncio
import math
import re
from collections import defaultdict

import httpx
from msgspec import Struct

from appliance.errors import Unavailable
from appliance.fleet.gpu_facts import Reading, throttles_of

_PREFIX = "DCGM_FI_DEV_"
# Each metric's field, and what turns it into that field's unit.
METRICS: dict[str, tuple[str, float]] = {
    "GPU_UTIL": ("busy_percent", 1),
    "GPU_UTIL_RATIO": ("busy_percent", 100),
    "FB_USED": ("used_bytes", 2**20),
    "FB_USED_BYTES": ("used_bytes", 1),
    "GPU_TEMP": ("celsius", 1),
    "GPU_TEMP_CELSIUS": ("celsius", 1),
    "POWER_USAGE": ("watts", 1),
    "BOARD_POWER_WATTS": ("watts", 1),
    "XID_ERRORS": ("xid", 1),
    "XID_ERROR": ("xid", 1),
    "ROW_REMAP_FAILURE": ("remap_failed", 1),
    "ROW_REMAP_FAILED": ("remap_failed", 1),
    "UNCORRECTABLE_REMAPPED_ROWS": ("remapped_rows", 1),
    "ROW_REMAP_UNCORRECTABLE_TOTAL": ("remapped_rows", 1),
    "ROW_REMAP_PENDING": ("remap_pending", 1),
    "ECC_SBE_VOL_TOTAL": ("corrected_ecc", 1),
    "ECC_DBE_VOL_TOTAL": ("uncorrected_ecc", 1),
    "PCIE_REPLAY_COUNTER": ("pcie_replays", 1),
    "PCIE_REPLAY_TOTAL": ("pcie_replays", 1),
    "CLOCKS_EVENT_REASONS": ("throttles", 1),
    "CLOCK_THROTTLE_REASONS": ("throttles", 1),
}
_SERIES = re.compile(rf"^{_PREFIX}(\w+)\{{(.*)\}}[ \t]+(\S+)", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
# DCGM's marks for a blank value: four from the first, and all from the second up.
_BLANK_INT32 = 2_147_483_632
_BLANK_FROM = 2**47
_DEADLINE_SECONDS = 10
_MOST_BYTES = 4 * 2**20


class Scraped(Struct, frozen=True):
    reading: Reading
    # The last Xid, however old. 0: none.
    xid: int


async def scrape(url: str) -> dict[str, Scraped]:
    body = bytearray()
    try:
        async with (
            asyncio.timeout(_DEADLINE_SECONDS),
            # A proxy from the environment has no business here, and certificates are slow to load.
            httpx.AsyncClient(trust_env=False, verify=url.startswith("https")) as client,
            client.stream("GET", url) as response,
        ):
            if response.status_code != 200:
                raise Unavailable(f"it answered {response.status_code}")
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > _MOST_BYTES:
                    raise Unavailable(f"its answer is over {_MOST_BYTES // 2**20} MiB")
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
        raise Unavailable("it does not answer") from error
    return parse(body.decode(errors="replace"))


def parse(text: str) -> dict[str, Scraped]:
    """By UUID. A line that makes no sense is left out, so that its value stays unknown."""
    gpus: dict[str, dict[str, float]] = defaultdict(dict)
    for name, label_text, number in _SERIES.findall(text):
        if name not in METRICS or (value := _value(number)) is None:
            continue
        labels = dict(_LABEL.findall(label_text))
        if uuid := labels.get("UUID") or labels.get("uuid"):
            field, scale = METRICS[name]
            # Under MIG a UUID repeats, once for each instance.
            gpus[uuid][field] = max(value * scale, gpus[uuid].get(field, 0))
    return {uuid: Scraped(_reading(v), int(v.get("xid", 0))) for uuid, v in gpus.items()}


def _value(number: str) -> float | None:
    try:
        value = float(number)
    except ValueError:
        return None
    blank = value >= _BLANK_FROM or _BLANK_INT32 <= value <= _BLANK_INT32 + 3
    return None if blank or value < 0 or math.isnan(value) else value


def _reading(values: dict[str, float]) -> Reading:
    whole = {field: int(value) for field, value in values.items()}
    flags = {field: value > 0 for field, value in values.items()}
    return Reading(
        used_bytes=whole.get("used_bytes"),
        busy_percent=values.get("busy_percent"),
        # A sensor that is not there reads 0.
        celsius=values.get("celsius") or None,
        watts=values.get("watts"),
        throttles=throttles_of(whole["throttles"]) if "throttles" in whole else None,
        corrected_ecc=whole.get("corrected_ecc"),
        uncorrected_ecc=whole.get("uncorrected_ecc"),
        remapped_rows=whole.get("remapped_rows"),
        remap_pending=flags.get("remap_pending"),
        remap_failed=flags.get("remap_failed"),
        pcie_replays=whole.get("pcie_replays"),
    )
