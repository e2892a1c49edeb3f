"""GPUs as text."""

from appliance.cli.common import cell, fields, table
from appliance.cli.durations import age_text
from appliance.clock import to_datetime
from appliance.fleet.gpu_views import GpuList, GpuView
from appliance.fleet.maintenance import UNTIL_IT_ENDS

UNKNOWN = "unknown"
_HEADINGS = (
    *(">GPU", "NAME", ">DOMAIN", "STATE", "ENGINE", "HEALTH"),
    *(">GiB USED", ">TEMP", ">POWER", "READ BY"),
)


def list_text(box: GpuList) -> str:
    notes = [box.trouble] if box.trouble else []
    if box.released_until == to_datetime(UNTIL_IT_ENDS):
        notes.append("The driver is released until `tokenbooth maintenance off`.")
    elif box.released_until:
        notes.append(f"The driver is released until {box.released_until:%H:%M:%S} UTC.")
    if not box.gpus:
        nothing = "No NVIDIA GPU was found." if box.source else "The GPUs have not been read yet."
        return "\n".join(notes or [nothing])
    notes += [cell(f"{gpu.label}: {note}") for gpu in box.gpus for note in _notes(gpu)]
    listed = table(_HEADINGS, map(_row, box.gpus))
    return "\n".join([listed, "", *notes]) if notes else listed


def gpu_text(gpu: GpuView) -> str:
    reading = gpu.reading
    throttles = None if reading.throttles is None else ", ".join(reading.throttles) or "no"
    foreign = reading.foreign_pids
    remap = "failed" if reading.remap_failed else "pending" if reading.remap_pending else None
    pairs = [
        ("GPU", gpu.index),
        ("UUID", gpu.uuid),
        ("Name", gpu.name),
        ("Compute capability", _known(gpu.compute_capability)),
        ("NVLink domain", gpu.domain),
        ("State", gpu.state),
        ("Engine", _engine(gpu)),
        ("Health", gpu.health),
        ("GiB used", _memory(gpu)),
        ("Busy", _known(reading.busy_percent, "{:.0f}%")),
        ("Temperature", _known(reading.celsius, "{:.0f} °C")),
        ("Power", _known(reading.watts, "{:.0f} W")),
        ("Power limit", _known(reading.limit_watts, "{:.0f} W")),
        ("Throttled", _known(throttles)),
        ("Corrected errors", _known(reading.corrected_ecc)),
        ("Uncorrected errors", _known(reading.uncorrected_ecc)),
        ("Remapped rows", _known(reading.remapped_rows) + (f", one {remap}" if remap else "")),
        ("PCIe replays", _known(reading.pcie_replays)),
        ("NVLink errors", _known(reading.nvlink_errors)),
        ("Last Xids", ", ".join(str(seen.xid) for seen in gpu.xids) or "none seen"),
        ("Recovery action", _known(reading.recovery)),
        (
            "Foreign processes",
            UNKNOWN if foreign is None else ", ".join(map(str, foreign)) or "none",
        ),
        ("Read by", _sources(gpu)),
    ]
    return fields([*pairs, *(("Note", note) for note in _notes(gpu))])


def _row(gpu: GpuView) -> tuple[object, ...]:
    return (
        *(gpu.index, gpu.name, gpu.domain, gpu.state, _engine(gpu), gpu.health, _memory(gpu)),
        _known(gpu.reading.celsius, "{:.0f} °C"),
        _known(gpu.reading.watts, "{:.0f} W"),
        _sources(gpu),
    )


def _notes(gpu: GpuView) -> list[str]:
    notes = []
    for cause in gpu.causes:
        by = f"by {cause.operator}, " if cause.operator else ""
        notes.append(f"{cause.text.rstrip('.')} ({by}{cause.at:%Y-%m-%d %H:%M} UTC)")
    if gpu.standing == "missing":
        notes.append("The driver no longer lists it")
    return notes + [t for t in gpu.troubles if not any(t in cause.text for cause in gpu.causes)]


def _known(value: object, form: str = "{}") -> str:
    return UNKNOWN if value is None else form.format(value)


def _engine(gpu: GpuView) -> str | None:
    return None if gpu.engine is None else f"{gpu.engine} ({gpu.pool})"


def _memory(gpu: GpuView) -> str:
    used, size = (
        None if count is None else count / 2**30
        for count in (gpu.reading.used_bytes, gpu.memory_bytes)
    )
    return f"{_known(used, '{:.1f}')}/{_known(size, '{:.0f}')}"


def _sources(gpu: GpuView) -> str:
    read = (
        f"{each.source} {age_text(each.age_seconds)} ago{' (stale)' if each.stale else ''}"
        for each in gpu.sources
    )
    return ", ".join(read) or "nothing yet"
