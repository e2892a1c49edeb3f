"""Runs seeds of the whole box in simulated time, and says what they met.

python -m bench.whole_box --seeds 10000
python -m bench.whole_box --replay 17
"""

import argparse
import gc
import sys
import time
from collections import Counter

from bench.whole_box.layouts import empty_home
from bench.whole_box.run import simulate

_PROGRESS_EVERY = 500


def run_seeds(seeds: range) -> bool:
    times: Counter[str] = Counter()
    met_in: Counter[str] = Counter()
    failed, began = 0, time.process_time()
    with empty_home() as home:
        for done, seed in enumerate(seeds, 1):
            world = simulate(seed, home)
            times.update(world.tally)
            met_in.update(world.tally.keys())
            if world.violation:
                failed += 1
                print(f"Seed {seed} failed {world.violation}")
                print(f"  Replay it: python -m bench.whole_box --replay {seed}", flush=True)
            if done % _PROGRESS_EVERY == 0:
                print(f"{done:,} seeds run, {failed} failed", file=sys.stderr, flush=True)
    each = (time.process_time() - began) / len(seeds)
    print(f"\n{'':60} {'times':>9} {'in seeds':>9}")
    for kind in sorted(times):
        print(f"{kind:60} {times[kind]:9,} {met_in[kind]:9,}")
    passed = f"{len(seeds) - failed:,} of {len(seeds):,} seeds passed"
    print(f"\n{passed}, at {each * 1000:.0f} ms of CPU each.")
    return not failed


def replay(seed: int) -> bool:
    with empty_home() as home:
        world = simulate(seed, home)
    print(world.told())
    print(f"Seed {seed} {f'failed {world.violation}' if world.violation else 'passed.'}")
    return world.violation is None


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m bench.whole_box",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--seeds", type=int, default=100, help="how many to run (100)")
    parser.add_argument("--first", type=int, default=0, help="the seed to begin with (0)")
    parser.add_argument("--replay", type=int, metavar="SEED", help="print all that one seed does")
    given = parser.parse_args()
    if given.seeds < 1:
        parser.error("--seeds must be 1 or more")
    gc.freeze()
    gc.set_threshold(50_000)
    if given.replay is not None:
        return not replay(given.replay)
    return not run_seeds(range(given.first, given.first + given.seeds))


if __name__ == "__main__":
    sys.exit(main())
