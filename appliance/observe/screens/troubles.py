"""What is wrong with the box at this moment. An alert waits to be sure, and a screen must not."""

from collections.abc import Iterator, Sequence

from appliance.clock import SECOND, Micros
from appliance.fleet.gpu_views import GpuList, GpuView
from appliance.fleet.overview import PoolView
from appliance.observe.desks import DeskReport
from appliance.observe.screens.shapes import Trouble

# A desk reports every second.
_SILENT = 10 * SECOND


def find_troubles(
    desks: Sequence[DeskReport],
    pools: Sequence[PoolView],
    gpus: GpuList,
    *,
    in_maintenance: bool,
    now: Micros,
) -> list[Trouble]:
    """The grave ones first."""
    found = [
        *_of_gateway(desks, in_maintenance, now),
        *(trouble for gpu in gpus.gpus if (trouble := _of_gpu(gpu))),
        *(trouble for pool in pools if (trouble := _of_pool(pool))),
    ]
    if gpus.trouble:
        found.append(Trouble(grave=True, subject="gpus", text=gpus.trouble))
    if not pools:
        found.append(Trouble(grave=False, subject="pools", text="No model is served."))
    return sorted(found, key=lambda trouble: not trouble.grave)


def _of_gateway(desks: Sequence[DeskReport], maintenance: bool, now: Micros) -> Iterator[Trouble]:
    if not desks:
        text = "It is not running, so no request is answered. See `tokenbooth status`."
        yield Trouble(grave=True, subject="gateway", text=text)
    elif (silence := now - max(desk.seen_at for desk in desks)) > _SILENT:
        text = f"It has written nothing for {silence // SECOND} s. See `tokenbooth doctor`."
        yield Trouble(grave=True, subject="gateway", text=text)
    if maintenance:
        text = "It is in maintenance, and refuses new requests. See `tokenbooth maintenance`."
        yield Trouble(grave=False, subject="box", text=text)


def _of_gpu(gpu: GpuView) -> Trouble | None:
    if gpu.health == "ok":
        return None
    causes = [cause.text for cause in gpu.causes if cause.operator is None]
    unread = "The driver no longer lists it." if gpu.index is None else "It has no fresh reading."
    text = next(iter([*causes, *gpu.troubles]), unread)
    subject = f"gpu {gpu.uuid if gpu.index is None else gpu.index}"
    return Trouble(
        grave=gpu.health == "fault", subject=subject, text=text, pool=gpu.pool, gpu=gpu.uuid
    )


def _of_pool(pool: PoolView) -> Trouble | None:
    # One that wakes from zero is as it should be.
    down = not pool.ready and pool.min_replicas > 0
    if not (down or pool.failed or pool.trouble):
        return None
    lack = f"no engine is ready, {pool.starting} starting"
    text = pool.trouble or lack
    return Trouble(
        grave=down or pool.failed,
        subject=f"pool {pool.name}",
        text=f"{text[0].upper()}{text[1:]}.",
        pool=pool.name,
    )
