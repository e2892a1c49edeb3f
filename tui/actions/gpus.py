"""Cordoning, draining and uncordoning a GPU. It is named by its UUID, which never changes."""

from appliance.client import gpus
from appliance.client.connection import Connection
from appliance.client.shapes import EngineView, GpuView
from tui import words
from tui.commands import Answers, Field, Form

_REASON = [Field("reason", "Reason", hint="optional")]


def cordon(gpu: GpuView) -> Form | None:
    def submit(box: Connection, answers: Answers) -> str:
        gpus.cordon_gpu(box, gpu.uuid, answers["reason"] or None)
        return f"{gpu.label} is cordoned."

    if gpu.standing not in ("usable", "unproven"):
        return None
    consequence = "No new engine starts on it. One that runs there keeps serving."
    return Form(f"Cordon {gpu.label}", consequence, submit, _REASON)


def drain(gpu: GpuView) -> Form | None:
    if gpu.standing in ("evacuate", "missing"):
        return None
    return _drain(gpu.uuid, gpu.label, gpu.engine, gpu.pool)


def drain_under(engine: EngineView) -> Form | None:
    if not engine.gpus or engine.state not in ("starting", "warming", "ready"):
        return None
    label = f"GPU {words.known(engine.gpu_indexes[0])}"
    return _drain(engine.gpus[0], label, engine.id, engine.pool)


def uncordon(gpu: GpuView) -> Form | None:
    def submit(box: Connection, _: Answers) -> str:
        gpus.uncordon_gpu(box, gpu.uuid)
        return f"{gpu.label} is uncordoned."

    if gpu.standing not in ("cordoned", "evacuate"):
        return None
    causes = " ".join(cause.text for cause in gpu.causes)
    consequence = (
        f"Engines may start on it again, after a check under load. It was held for: {causes}"
    )
    return Form(f"Uncordon {gpu.label}", consequence, submit)


def _drain(uuid: str, label: str, engine: int | None, pool: str | None) -> Form:
    def submit(box: Connection, answers: Answers) -> str:
        gpus.drain_gpu(box, uuid, answers["reason"] or None)
        return f"{label} is being drained."

    moves = f"Engine {engine} of {pool} finishes its requests and moves, if a GPU is free. "
    consequence = moves * (engine is not None) + "The GPU stays empty until it is uncordoned."
    return Form(f"Drain {label}", consequence, submit, _REASON)
