"""`tokenbooth plan`."""

from typing import TYPE_CHECKING

import click

from appliance.billing.money import parse_amount
from appliance.cli.common import Invocation, with_invocation
from appliance.cli.progress import ProgressLine
from appliance.errors import Invalid, NotFound
from appliance.host.home import Home
from appliance.registry.capacity.estimate import KV_DTYPE_BYTES

if TYPE_CHECKING:
    from appliance.registry.capacity.hardware import Hardware


def _amount(text: str) -> int:
    try:
        nano = parse_amount(text)
    except Invalid as error:
        raise ValueError(str(error)) from error
    if nano < 0:
        raise ValueError("It cannot be below 0.")
    return nano


def _number(text: str, least: float, most: float) -> float:
    """Unlike click's own range, it refuses `nan`."""
    try:
        if least <= float(text) <= most:
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not a number from {least:g} to {most:g}, with a decimal point.")


def _size(text: str) -> int:
    return round(_number(text, 0.001, 100_000) * 10**9)


def _reserve(text: str) -> int:
    return round(_number(text, 0, 100_000) * 10**9)


def _share(text: str) -> float:
    return _number(text, 0.01, 1)


_GPUS = click.IntRange(1, 1024)
_COUNT = click.IntRange(min=1)


@click.command()
@click.argument("model")
@click.option("--gpu", metavar="NAME", help="Such as H100 or L40S. The default is this box's.")
@click.option("--gpu-gb", "gpu_bytes", type=_size, metavar="GB", help="Or each GPU's memory.")
@click.option("--gpus", type=_GPUS, metavar="N", help="How many GPUs one engine spans.")
@click.option("--pipeline-parallel", type=_GPUS, metavar="N", help="In how many stages.")
@click.option("--weights-gb", "weight_bytes", type=_size, metavar="GB", help="All of the weights.")
@click.option("--context", type=_COUNT, metavar="N", help="Tokens in each sequence.")
@click.option(
    "--kv-dtype",
    type=click.Choice(list(KV_DTYPE_BYTES), case_sensitive=False),
    help="The default is the manifest's, else auto, which is 16 bits.",
)
@click.option("--utilization", type=_share, metavar="SHARE", help="Of memory. The default is 0.92.")
@click.option(
    "--reserve-gb",
    "reserve_bytes",
    type=_reserve,
    metavar="GB",
    help="Each GPU's overhead. The default is 2.7, or 4.8 with tensor parallelism.",
)
@click.option(
    "--gpu-hour-cost", "gpu_hour_nano", type=_amount, metavar="AMOUNT", help="For the break-even."
)
@click.option("--price", "price_nano", type=_amount, metavar="AMOUNT", help="For a million tokens.")
@click.option("--tokens-per-second", type=_COUNT, metavar="N", help="What one engine sells.")
@with_invocation
def plan(
    invocation: Invocation, model: str, gpu: str | None, gpu_bytes: int | None, **terms: object
) -> None:
    """Estimate whether a model fits, how many sequences it holds, and where it breaks even.

    MODEL is a hub name, a folder, a manifest or a config.json. No weights are downloaded.
    A GB is 10^9 bytes.

    \b
    Examples:
      tokenbooth plan Qwen/Qwen3-8B
      tokenbooth plan Qwen/Qwen3-32B --gpu H100 --gpu-hour-cost 2.50 --price 1.00
      tokenbooth plan config.json --weights-gb 141.1 --gpu-gb 80 --gpus 4 --context 32768
    """
    import msgspec

    from appliance.cli.plan_text import plan_text
    from appliance.registry.capacity.planning import Question, make_plan
    from appliance.registry.capacity.sources import find_model

    asked, progress = msgspec.convert(terms, Question), ProgressLine()
    if asked.gpu_hour_nano is None and (asked.price_nano is not None or asked.tokens_per_second):
        raise click.UsageError("A break-even needs --gpu-hour-cost too.")
    kinds = _hardware(invocation.home, gpu, gpu_bytes)
    with progress:
        found = find_model(model, invocation.home, progress)
    answer = make_plan(found, kinds, asked)
    invocation.show(answer, lambda: plan_text(answer))


def _hardware(home: Home, name: str | None, memory_bytes: int | None) -> list["Hardware"]:
    from appliance.registry.capacity.hardware import Hardware, hardware_of, named_gpu

    if memory_bytes is not None:
        return [Hardware(name=name, memory_bytes=memory_bytes)]
    if name is not None:
        return [named_gpu(name)]

    from appliance.fleet.gpus import discover_gpus

    if kinds := hardware_of(discover_gpus(home)):
        return kinds
    raise NotFound("This box has no usable GPU. Name one with --gpu H100, or give --gpu-gb 80.")
