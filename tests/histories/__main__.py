"""Plays random histories of DAG runs, and checks that no output is lost and each run has its own code."""

import argparse
import functools
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import tests.conftest  # noqa: F401  Leaves the real network, and turns metadata lookups off.


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.histories", description=__doc__)
    parser.add_argument("--count", type=int, default=2000, help="how many histories")
    parser.add_argument("--seed", type=int, default=0, help="that of the first; the others count on from it")
    parser.add_argument("--processes", type=int, default=2 * os.cpu_count(), help="how many at a time")
    parser.add_argument("--replay", type=int, metavar="SEED", help="play one, and show the tasks' logs")
    options = parser.parse_args()
    replaying = options.replay is not None
    seeds = [options.replay] if replaying else range(options.seed, options.seed + options.count)
    # Airflow reads this on import.
    os.environ["AIRFLOW__LOGGING__LOGGING_LEVEL"] = "INFO" if replaying else "CRITICAL"
    import sky_airflow
    from tests.histories.history import play

    print(f"Histories {seeds[0]} to {seeds[-1]}, against {Path(sky_airflow.__file__).parent}", flush=True)
    began, tally, rules, failed = time.monotonic(), Counter(), Counter(), 0
    with (
        tempfile.TemporaryDirectory(prefix="sky-histories-") as folder,
        multiprocessing.get_context("fork").Pool(min(options.processes, len(seeds))) as pool,
    ):
        for story in pool.imap_unordered(functools.partial(play, folder=Path(folder)), seeds):
            tally.update(story.tally)
            rules.update(story.breaches.keys())
            failed += bool(story.breaches)
            if story.breaches or replaying:
                print(f"\n{story}", flush=True)
    _show("What happened", tally)
    _show("Histories in which a rule was broken", rules)
    print(f"\nIt took {(time.monotonic() - began) / 60:.1f} minutes.")
    print(f"{len(seeds) - failed} passed, {failed} failed")
    return bool(failed)


def _show(title, counts):
    if counts:
        print(f"\n{title}:", *(f"{count:7}  {kind}" for kind, count in sorted(counts.items())), sep="\n")


sys.exit(main())
