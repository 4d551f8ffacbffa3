"""python -m bench.detection: planted faults, beside the same runs left healthy."""

from __future__ import annotations

import argparse
import itertools
import logging
import warnings
from collections.abc import Sequence

from bench.detection import cases, scores, training


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.detection", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1000, help="the first case's; the rules were tuned under 1000")
    add("--cases", type=int, default=40, help="how many faults to plant")
    add("--fault", choices=cases.FAULTS, action="append", help="plant only this one")
    add("--checked", type=int, default=10, help="how many also get the slow enable_check_numerics")
    add("--verbose", action="store_true", help="print the findings of the cases that are missed")
    args = parser.parse_args(arguments)
    wanted = (c for c in cases.draw(args.seed) if c.fault in (args.fault or cases.FAULTS))
    results = []
    for number, faulty in enumerate(itertools.islice(wanted, args.cases)):
        for case in (faulty, faulty.healthy()):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                runs, found = training.watched(case)
                is_stopped = training.is_stopped(case) if number < args.checked else None
            results.append(score := scores.score(case, runs, found, is_stopped))
            is_missed = not score.is_right and (score.did_harm or not case.fault)
            print(f"{'MISSED ' * is_missed}{case}: {score.said}", flush=True)
            if is_missed and args.verbose:
                print(*found, sep="\n")
    print(f"\n{scores.summary(results)}")


if __name__ == "__main__":
    logging.getLogger("probe").setLevel(logging.CRITICAL)
    main()
