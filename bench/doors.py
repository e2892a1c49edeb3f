"""Sends generated input to every route of both APIs, on a simulated box of its own.

    python -m bench.doors --draws 50

It fails on a 500, a dropped connection, a call that takes two minutes, an answer that is not as
its OpenAPI document says, or an error in the box's logs. Routes and commands that need a thing
to act on are first tried on other boxes, and it fails if one of those is never accepted there.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from bench.door_preparations import PREPARATIONS, PreparedTrial, Preparer
from bench.door_prepared_commands import COMMAND_PREPARATIONS, PreparedCommandTrial
from tests.support.door_box import Furniture, furnished_box
from tests.support.door_commands import CommandTrial
from tests.support.door_trial import Trial


def _try_commands(furniture: Furniture, most_odd: int | None, only: str) -> bool:
    trial = CommandTrial(furniture).run(most_odd, only)
    print(f"commands: {trial.statuses.total():,} runs of {len(trial.tried)} commands")
    print("  by exit status:", dict(trial.statuses))
    refused = trial.tried - trial.accepted - COMMAND_PREPARATIONS.keys()
    print("  never accepted:", ", ".join(sorted(refused)))
    return _report_command_faults(trial)


def _report_command_faults(trial: CommandTrial) -> bool:
    for fault, example in trial.faults.items():
        print(f"  FAULT {fault}\n    {example}", flush=True)
    return bool(trial.faults)


def _try_prepared_command(name: str, most_odd: int | None) -> bool:
    """On a box of its own, since an odd value that is accepted may spoil it for the next."""
    with tempfile.TemporaryDirectory() as folder, furnished_box(Path(folder)) as furniture:
        trial = PreparedCommandTrial(Preparer(furniture, Path(folder))).run(most_odd, f"^{name}$")
        print(f"{name}: {trial.statuses[0]} of {trial.statuses.total()} accepted", flush=True)
        return _report_command_faults(trial) | _check_box(furniture) or not trial.accepted


def _report(door: str, trial: Trial, accepted_elsewhere: set[str]) -> bool:
    print(f"{door}: {trial.statuses.total():,} calls to {len(trial.routes)} routes")
    print("  by status:", dict(sorted(trial.statuses.items())))
    for route in sorted(trial.routes - trial.accepted - accepted_elsewhere):
        print(f"  never accepted: {route} {trial.first_refusals.get(route)}")
    for fault, example in trial.faults.items():
        print(f"  FAULT {fault[0]}: {fault[1]}\n    {example}", flush=True)
    return bool(trial.faults)


def _check_box(furniture: Furniture) -> bool:
    for line in (complaints := furniture.complaints()):
        print("LOGGED", line)
    furniture.box.assert_books_balance()
    return bool(complaints)


def _try_prepared(routes: list[str], given: argparse.Namespace) -> tuple[bool, set[str]]:
    """Also gives the accepted routes. Other routes' input would undo what is set up for these."""
    failed, accepted = False, set()
    only = f"^({'|'.join(map(re.escape, routes))})$"
    with tempfile.TemporaryDirectory() as folder, furnished_box(Path(folder)) as furniture:
        preparer = Preparer(furniture, Path(folder))
        for door in ("gateway", "admin"):
            trial = PreparedTrial(preparer, door)
            trial.run(draws=given.draws, most_odd=given.odd, seed=given.seed, only=only)
            failed |= _report(f"{door}, prepared", trial, set())
            for route, calls in trial.by_route.items():
                print(f"  {route}: {sum(calls)} of {len(calls)} accepted", flush=True)
            accepted |= trial.accepted & trial.routes
        failed |= _check_box(furniture)
    return failed or accepted != set(routes), accepted


def _try_all(given: argparse.Namespace, accepted_elsewhere: set[str]) -> bool:
    failed = False
    with tempfile.TemporaryDirectory() as folder, furnished_box(Path(folder)) as furniture:
        for door in ("gateway", "admin"):
            trial = Trial(furniture, door)
            trial.run(draws=given.draws, most_odd=given.odd, seed=given.seed, only=given.only)
            failed |= _report(door, trial, accepted_elsewhere)
            if door == "gateway":
                failed |= _try_commands(furniture, given.odd, given.only)
        return _check_box(furniture) or failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=50, help="valid and invalid, for each route")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--odd", type=int, help="odd values for each field (all, if not given)")
    parser.add_argument("--only", default="", help="a pattern for routes, like 'POST /tenants'")
    parser.add_argument("--prepared", action="store_true", help="only what needs a thing to act on")
    given = parser.parse_args()
    routes = [route for route in PREPARATIONS if re.search(given.only, route)]
    commands = [name for name in COMMAND_PREPARATIONS if re.search(given.only, name)]
    if given.prepared and not (routes or commands):
        known = ", ".join([*PREPARATIONS, *COMMAND_PREPARATIONS])
        parser.error(f"--only matches none of these: {known}")
    failed, accepted = _try_prepared(routes, given) if routes else (False, set())
    for name in commands:
        failed |= _try_prepared_command(name, given.odd)
    if not given.prepared:
        failed |= _try_all(given, accepted)
    sys.exit(failed)


if __name__ == "__main__":
    main()
