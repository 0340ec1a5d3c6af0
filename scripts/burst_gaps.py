"""Prints the burst planner's gap, time and memory for every built-in graph.

Usage: python scripts/burst_gaps.py [GRAPH ...] [--gpus N ...]
"""

import argparse
import itertools
import resource
import statistics
import sys
import time

from shardwright import NothingFitsError, load_graph, plan_burst
from shardwright.models.graph import NETWORKS

GPUS = ("a100", "h100")
COUNTS = [8, 12, 16, 24, 32, 64, 200, 1024]
SAMPLES_EACH = (1, 4, 16, 32, 64)
LIMITS = (2, None)
TARGET = 0.15


def row(name: str, counts: list[int]) -> str:
    graph, seconds = load_graph(name), []
    gaps: dict[float | None, list[float]] = {limit: [] for limit in LIMITS}
    for gpu, count, each, limit in itertools.product(GPUS, counts, SAMPLES_EACH, LIMITS):
        job = {"gpus": count, "global_batch": count * each, "amplification": limit}
        began = time.process_time()
        try:
            gaps[limit].append(plan_burst(graph, gpu=gpu, **job).gap or 0)  # type: ignore[arg-type]
        except NothingFitsError as error:
            print(f"{name} on {gpu}, {job}: {error}", file=sys.stderr)
        seconds.append(time.process_time() - began)
    every = [gap for own in gaps.values() for gap in own]
    cells = [f"{statistics.median(own):.0%} / {max(own):.0%}" for own in gaps.values()]
    cells.append(f"{sum(gap <= TARGET for gap in every)} of {len(every)}")
    return f"| {name} | {' | '.join(cells)} | {max(seconds):.1f} s |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=list(NETWORKS))
    parser.add_argument("--gpus", nargs="+", type=int, default=COUNTS)
    args = parser.parse_args()
    print(f"| graph | gap, limit 2 | gap, no limit | within {TARGET:.0%} | slowest |")
    print("|---|---:|---:|---:|---:|")
    for name in args.graphs:
        print(row(name, args.gpus), flush=True)
    print(f"\nPeak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB")


if __name__ == "__main__":
    main()
