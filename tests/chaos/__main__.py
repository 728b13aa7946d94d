"""Runs each storm on each database, prints its counts, and fails if a guarantee was broken."""

import argparse
import asyncio
import logging
import sys
from itertools import product

from support.databases import ALL_KINDS, DURABLE, MissingServerError, Places

from .storm import storm
from .unattended import unattended_storm

STORMS = {"callers": storm, "unattended": unattended_storm}


def main():
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    parser.add_argument("--database", nargs="+", choices=ALL_KINDS, default=DURABLE)
    parser.add_argument("--storm", nargs="+", choices=STORMS, default=list(STORMS))
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--time-limit", type=float, default=1800, help="seconds for each storm")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    logging.basicConfig(level=logging.ERROR)
    broken = False
    for name, kind in product(options.storm, options.database):
        with Places() as places:
            database = places.create(kind)
            report = asyncio.run(
                STORMS[name](database, runs=options.runs, seed=options.seed, time_limit=options.time_limit)
            )
            database.drop()
        print(
            f"{name} on {kind}, seed {options.seed}: {'FAILED' if report.found else 'passed'}\n{report}\n",
            flush=True,
        )
        broken |= bool(report.found)
    return int(broken)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except MissingServerError as error:
        sys.exit(str(error))
    except TimeoutError:
        sys.exit("FAILED: the storm didn't end within --time-limit.")
