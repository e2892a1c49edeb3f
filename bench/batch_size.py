"""The gateway's memory while a batch of 50,000 lines and 200 MB is uploaded, run and downloaded.

python -m bench.batch_size [--lines N] [--json]
"""

import argparse
import json
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import IO, Any

from appliance.benchmark.figures import Figure, report
from bench.batch_impact import SETTINGS
from bench.live_box import fixed_box
from tests.support.batching import charged, line, numbered, submit

_LINE_BYTES = 4000
_MOST_GROWTH_MB = 64
_PATIENCE_SECONDS = 3600


def _peak_mb(pid: int) -> float:
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert found is not None
    return int(found[1]) / 1000


def _write_input(file: IO[bytes], lines: int) -> None:
    random = Random(1)
    words = ["question", "answer", "between", "because", "through", "another"]
    for number in range(lines):
        room = _LINE_BYTES - len(line(f"line-{number}", "x"))
        text = " ".join(random.choices(words, k=_LINE_BYTES // 6))[:room]
        file.write(line(f"line-{number}", text) + b"\n")
    file.seek(0)


def _ended(client: Any, batch: Any) -> Any:
    for _ in range(_PATIENCE_SECONDS):
        if (batch := client.batches.retrieve(batch.id)).output_file_id or batch.errors:
            break
        time.sleep(1)
    return batch


def measure(box: Any, lines: int) -> Iterator[Figure]:
    client = box.tenant(credit="1000").openai()
    box.inject(tokens_per_second=5000)
    # So that the tokenizer and the code are loaded before the first reading.
    _ended(client, submit(client, numbered(200)))
    pids = {"the worker": box.worker_pids()[0], "the desk": box.desk()["pid"]}
    before, began = {name: _peak_mb(pid) for name, pid in pids.items()}, time.monotonic()
    with tempfile.TemporaryFile() as file:
        _write_input(file, lines)
        batch = _ended(client, submit(client, file))
    size = sum(map(len, _download(client, batch.input_file_id, "iter_bytes")))
    seconds = time.monotonic() - began
    yield Figure(
        "input", f"{lines:,} lines, {size / 1e6:.0f} MB, {batch.status} in {seconds:.0f} s"
    )
    billed, answered = charged(box, batch), set()
    for text in _download(client, batch.output_file_id, "iter_lines"):
        answer = json.loads(text)
        if billed.pop(answer["response"]["request_id"], None):
            answered.add(answer["custom_id"])
    value = f"{len(answered):,}, with {len(billed)} other charges"
    yield Figure(
        "lines answered and billed once", value, "all", len(answered) == lines and not billed
    )
    for name, pid in pids.items():
        growth = _peak_mb(pid) - before[name]
        value = f"{before[name]:.0f} MB, and {growth:.0f} MB more with the batch"
        target = f"under {_MOST_GROWTH_MB} MB more"
        yield Figure(f"peak memory of {name}", value, target, growth < _MOST_GROWTH_MB)


def _download(client: Any, file_id: str, pieces: str) -> Iterator[Any]:
    with client.files.with_streaming_response.content(file_id) as response:
        yield from getattr(response, pieces)()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lines", type=int, default=50_000, help="of 4,000 bytes each")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    if not 1 <= given.lines <= 50_000:
        parser.error("--lines must be from 1 to 50000")
    settings = f"{SETTINGS}[gateway]\nworkers = 1\n[logs]\nrequests = false\n"
    with fixed_box(2, settings=settings) as box:
        figures = measure(box, given.lines)
        return report("The largest batch, on a simulated box", figures, as_json=given.json)


if __name__ == "__main__":
    sys.exit(main())
