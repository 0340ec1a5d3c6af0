"""Prints every speed ratio against the reference programs, timed side by side in one run.

Usage, on an idle machine: python scripts/compare_peers.py
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import burst, engine


def show(work: str, peer: str, ratio: float) -> None:
    print(f"| {work} | {peer} | {ratio:,.{1 if ratio < 10 else 0}f}× |", flush=True)


def main() -> None:
    pipeline = engine.AgainstDeepFlow()
    try:
        pipeline.setup()
    except NotImplementedError as missing:
        raise SystemExit(f"This script {missing}.") from None
    print("| work | peer | times as fast |\n|---|---|---|")
    show("`kernels.simulate`, 31,232 tasks", "DeepFlow", pipeline.track_speedup())

    blocks = burst.InceptionBlocks()
    blocks.setup()
    work = "`kernels.schedule_branches`, Inception block after layer 6, 4 GPUs"
    show(work, "DeepPool", blocks.track_times_as_fast_as_deeppool())

    whole = burst.MeasuredProfiles()
    profiles, sizes = whole.params
    for profile in profiles:
        for gpus in sizes:
            whole.setup(profile, gpus)
            ratio = whole.track_times_as_fast_as_deeppool(profile, gpus)
            show(f"`plan_burst`, {profile}, {gpus:,} GPUs", "DeepPool", ratio)


if __name__ == "__main__":
    main()
