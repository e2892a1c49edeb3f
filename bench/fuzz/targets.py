"""Each parser with its seeds. A target returns when the input is read or cleanly refused."""

import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from appliance.errors import TokenboothError
from appliance.fleet import dcgm
from appliance.fleet.engine_client import NoAnswer, parse_metrics
from appliance.fleet.log_filter import without_content
from appliance.protocol import chunks, padding
from appliance.protocol.embeddings import read_embedded
from appliance.protocol.envelope import Envelope
from appliance.protocol.errors import ApiError
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.fields import FieldRules
from appliance.protocol.folding import Folder
from appliance.protocol.merging import merge
from appliance.protocol.messages.request import MessagesRequest
from appliance.protocol.meter import Meter
from appliance.protocol.requests import Request, parse_request
from appliance.protocol.responses.recalling import encoded, history, wanted_by
from appliance.protocol.responses.request import ResponsesRequest
from appliance.registry.manifest_files import read_manifest
from appliance.shipped import shipped_folder

SEEDS: dict[str, list[Any]] = json.loads(Path(__file__).with_name("seeds.json").read_bytes())


class Target(NamedTuple):
    run: Callable[[bytes], None]
    seeds: list[bytes]
    is_json: bool = False


def check_for_engine(request: Request) -> None:
    """Whatever was sent, the engine reads our salt and priority, and fetches nothing."""
    request.opening()
    sent = json.loads(request.for_engine(model="m", max_tokens=1, salt="ours", priority=7))
    assert (sent["cache_salt"], sent["priority"], sent["model"]) == ("ours", 7, "m")
    for message in sent.get("messages", ()):
        for part in message["content"] if isinstance(message.get("content"), list) else ():
            assert part["type"] != "image_url" or part["image_url"]["url"].startswith("data:image/")


def _body(data: bytes) -> None:
    for endpoint in Endpoint:
        try:
            request = parse_request(endpoint, data, FieldRules(lenient=len(data) % 2 == 0))
        except ApiError as error:
            error.fault.body("id")
        else:
            check_for_engine(request)


def _translated(data: bytes) -> None:
    rules = FieldRules(lenient=len(data) % 2 == 0)
    with suppress(ApiError):
        message = MessagesRequest(data, rules, only_counted=False)
        _check_chat(message.chat_body(model_reasons=rules.lenient))
    with suppress(ApiError):
        response = ResponsesRequest(data, rules)
        if not wanted_by(response):
            steps = history(response, {})
            _check_chat(response.chat_body(steps))
            encoded(steps)
            msgspec.json.encode(response.settings())


def _check_chat(body: object) -> None:
    check_for_engine(parse_request(Endpoint.CHAT, msgspec.json.encode(body)))


def _stream(data: bytes) -> None:
    """A JSON list stands for a stream of its items."""
    with suppress(chunks.BrokenStream):
        read_embedded(data, 1)
    chunks.error_in_body(data)
    if data.startswith(b"[{"):
        data = b"data: " + data[1:-1].replace(b',{"choices"', b'\n\ndata: {"choices"') + b"\n\n"
    for endpoint in (Endpoint.CHAT, Endpoint.TEXT):
        with suppress(chunks.BrokenStream):
            _relay(endpoint, data)


def _relay(endpoint: Endpoint, data: bytes) -> None:
    reader, meter, folder = chunks.ChunkReader(endpoint), Meter(1, 2), Folder(endpoint)
    envelope = Envelope(endpoint, "id", "m", 0, stream=True)
    for piece in (data[: len(data) // 3], data[len(data) // 3 :]):
        choices: list[chunks.AnyChoice] = []
        for chunk in reader.feed(piece):
            meter.note(chunk)
            folder.add(chunk)
            choices += chunk.choices
        frame = padding.pad_events(
            envelope.frame(merge(choices)), 512, partial(bytes.__mul__, b"x")
        )
        assert len(frame) % 512 == 0
    meter.counts()
    folder.calls_are_valid({"f"})
    envelope.with_usage(folder.choices(), None)


def _metrics(data: bytes) -> None:
    with suppress(NoAnswer):
        parse_metrics(data)
    with suppress(TokenboothError):
        dcgm.parse(data.decode(errors="replace"))
    without_content(data)


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="fuzz-")


def _manifest(data: bytes) -> None:
    file = Path(_scratch().name, "model.toml")
    file.write_bytes(data)
    with suppress(TokenboothError):
        read_manifest(file)


def json_seeds(name: str) -> list[bytes]:
    return [json.dumps(seed, separators=(",", ":")).encode() for seed in SEEDS[name]]


TARGETS = {
    "bodies": Target(_body, json_seeds("bodies"), is_json=True),
    "dialects": Target(_translated, json_seeds("dialects"), is_json=True),
    "streams": Target(_stream, json_seeds("streams"), is_json=True),
    "metrics": Target(_metrics, ["\n".join(lines).encode() for lines in SEEDS["metrics"]]),
    "manifests": Target(_manifest, [f.read_bytes() for f in shipped_folder("models").iterdir()]),
}
