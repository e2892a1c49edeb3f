"""Runs a simulated 8-GPU box under load and faults, and compares its books with its clients'.

    python -m bench.drill                        # 30 minutes
    python -m bench.drill --minutes 4 --seed 7

It exits with 1 if a check fails, and then keeps the box's home and the clients' books.
"""

import argparse
import secrets
import signal
import sys
import tempfile
from pathlib import Path

import msgspec

from bench.drill import report
from bench.drill.course import Course
from bench.drill.shapes import shapes
from bench.drill.small_disk import SmallDisk, enter_own_mounts
from bench.drill.stage import GPUS, TENANTS, Stage

_TRACES = Path(__file__).resolve().parents[3] / "shared" / "traces"
# Its disk holds the records of about two hours.
_MOST_MINUTES = 90


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m bench.drill", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=30, help="of load (default: 30)")
    parser.add_argument("--seed", type=int, default=0, help="draws the traffic and the faults")
    parser.add_argument("--folder", type=Path, help="a new one, for the report (default: in /tmp)")
    parser.add_argument("--traces", type=Path, default=_TRACES, help="default: ../shared/traces")
    parser.add_argument("--keep", action="store_true", help="keep the home and books in any case")
    chosen = parser.parse_args()
    if not 0 < chosen.minutes <= _MOST_MINUTES:
        parser.error(f"--minutes must be above 0, and at most {_MOST_MINUTES}")
    if chosen.folder and chosen.folder.exists():
        parser.error(f"{chosen.folder} exists. Name a new folder.")
    return chosen


def main() -> int:
    chosen = _arguments()
    enter_own_mounts()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    source, traffic = shapes(chosen.traces, chosen.seed)
    folder = (chosen.folder or Path(tempfile.mkdtemp(prefix="drill-"))).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    heading = (
        f"# A drill of {chosen.minutes:g} minutes, seed {chosen.seed}\n\n"
        f"{GPUS} simulated GPUs, {TENANTS} tenants, and traffic shaped by {source}."
    )
    print(f"{heading}\nIts folder is {folder}.\n", flush=True)
    disk, has_passed = SmallDisk(folder / "home"), False
    stage = Stage(folder, disk, marker=f"marker{secrets.token_hex(5)}")
    course = Course(stage, traffic, 60 * chosen.minutes, chosen.seed)
    try:
        outcome = course.run()
        summary = report.summary(heading, outcome, stage.books.faults)
        (folder / "report.md").write_text(summary + report.fault_list(stage.books.faults))
        print(f"\n{summary}\nThe report is {folder / 'report.md'}.")
        has_passed = not any(verdict.findings for verdict in outcome.verdicts)
    except KeyboardInterrupt:
        print("Interrupted, so nothing was judged.")
    finally:
        if keep := chosen.keep or not has_passed:
            kept = {"books": stage.books, "samples": course.watch.samples}
            (folder / "books.json").write_bytes(msgspec.json.encode(kept))
            print(f"The box's home and the clients' books are kept in {folder}.")
        disk.close(keep=keep)
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
