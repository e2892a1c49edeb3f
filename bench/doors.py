"""Sends generated input to every route of both APIs, on a simulated box of its own.

    python -m bench.doors --draws 50

It fails on a 500, a dropped connection, a call that takes two minutes, an answer that is not as
its OpenAPI document says, or an error in the box's logs.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.support.door_box import Furniture, furnished_box
from tests.support.door_commands import CommandTrial
from tests.support.door_trial import Trial


def _try_commands(furniture: Furniture, most_odd: int | None, only: str) -> bool:
    trial = CommandTrial(furniture).run(most_odd, only)
    print(f"commands: {trial.statuses.total():,} runs of {len(trial.tried)} commands")
    print("  by exit status:", dict(trial.statuses))
    print("  never accepted:", ", ".join(sorted(trial.tried - trial.accepted)))
    for fault, example in trial.faults.items():
        print(f"  FAULT {fault}\n    {example}", flush=True)
    return bool(trial.faults)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=50, help="valid and invalid, for each route")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--odd", type=int, help="odd values for each field (all, if not given)")
    parser.add_argument("--only", default="", help="a pattern for routes, like 'POST /tenants'")
    given = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory() as folder, furnished_box(Path(folder)) as furniture:
        for door in ("gateway", "admin"):
            trial = Trial(furniture, door)
            trial.run(draws=given.draws, most_odd=given.odd, seed=given.seed, only=given.only)
            print(f"{door}: {trial.statuses.total():,} calls to {len(trial.routes)} routes")
            print("  by status:", dict(sorted(trial.statuses.items())))
            for route in sorted(trial.routes - trial.accepted):
                print(f"  never accepted: {route} {trial.first_refusals.get(route)}")
            for fault, example in trial.faults.items():
                print(f"  FAULT {fault[0]}: {fault[1]}\n    {example}", flush=True)
            failed |= bool(trial.faults)
            if door == "gateway":
                failed |= _try_commands(furniture, given.odd, given.only)
        for line in (complaints := furniture.complaints()):
            print("LOGGED", line)
        furniture.box.assert_books_balance()
    sys.exit(failed or bool(complaints))


if __name__ == "__main__":
    main()
