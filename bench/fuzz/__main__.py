"""Fuzzes one parser for some CPU time. Needs atheris.

    python -m bench.fuzz bodies --cpu-minutes 10 --folder /var/tmp/fuzz

An input that crashes, or takes over 10 s, is written to the folder and ends the run.
"""

import argparse
import os
import time
from pathlib import Path
from random import Random

import atheris

from bench.fuzz.mutations import mutate_json

with atheris.instrument_imports(include=["appliance", "tomllib"], enable_loader_override=False):
    from bench.fuzz.targets import TARGETS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parser", choices=TARGETS)
    parser.add_argument("--cpu-minutes", type=float, default=10)
    parser.add_argument("--folder", type=Path, required=True, help="keeps the corpus between runs")
    arguments = parser.parse_args()
    target, corpus = TARGETS[arguments.parser], arguments.folder / arguments.parser
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    ends_at, runs = time.process_time() + 60 * arguments.cpu_minutes, 0

    def run(data: bytes) -> None:
        nonlocal runs
        target.run(data)
        runs += 1
        if time.process_time() > ends_at:
            minutes = arguments.cpu_minutes
            print(f"{arguments.parser}: {runs:,} inputs in {minutes:g} CPU-minutes", flush=True)
            os._exit(0)

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        random = Random(seed)
        as_tree = target.is_json and random.random() < 0.7
        tree = mutate_json(data, random.choice(target.seeds), random) if as_tree else None
        return (tree or atheris.Mutate(data, most))[:most]

    options = ["-max_len=16384", "-timeout=10", f"-artifact_prefix={corpus}-", "-verbosity=0"]
    atheris.Setup(["fuzz", str(corpus), *options], run, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
