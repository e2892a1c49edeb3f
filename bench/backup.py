"""What a backup costs the desk: `python -m bench.backup --history 1000000 --folder /var/tmp`.

The desk admits and settles requests with real commits, alone and then beside `tokenbooth backup`.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click

from appliance.host.home import Home
from bench.desk_cost import Case

_ALONE_SECONDS = 10
_PAUSE_SECONDS = 0.01


def _latencies(desk: Case, going: Callable[[], bool]) -> str:
    taken = []
    while going():
        began = time.perf_counter()
        desk.cpu_us(1, 1)
        taken.append(1000 * (time.perf_counter() - began))
        time.sleep(_PAUSE_SECONDS)
    cuts = statistics.quantiles(taken, n=100, method="inclusive")
    return f"median {cuts[49]:.1f} ms, p99 {cuts[98]:.1f} ms, worst {max(taken):.1f} ms"


@click.command()
@click.option("--history", default=1_000_000, help="Settled requests in the store.")
@click.option("--folder", type=Path, help="On the disk to measure.")
def main(history: int, folder: Path | None) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        desk = Case(Path(scratch), history=history)
        home = Home(desk.folder)
        until = time.monotonic() + _ALONE_SECONDS
        click.echo(f"Alone:         {_latencies(desk, lambda: time.monotonic() < until)}")
        file, began = Path(scratch, "box.tar.gz"), time.monotonic()
        words = ["backup", str(file), "--without-secrets", "--home", str(home.root)]
        # Its messages are dropped: the made-up history was never paid for, which it would report.
        with subprocess.Popen(
            [sys.executable, "-m", "appliance", *words],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as backup:
            click.echo(f"Beside backup: {_latencies(desk, lambda: backup.poll() is None)}")
        store_mb, file_mb = (path.stat().st_size // 10**6 for path in (home.store, file))
        click.echo(f"{store_mb} MB became {file_mb} MB in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
