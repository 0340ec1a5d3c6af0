"""Runs searched sharding plans under `FSDPMemTracker`, and prints their peaks against their caps.

Usage: python -m scripts.track_sharding [ARCHITECTURE...]
It runs on a CPU, as rank 0 of a group whose collectives move nothing. It fails if a plan passes
its predicted peak, since a cap may lie right there.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardwright
from scripts.architectures import ARCHITECTURES, Architecture
from shardwright import ShardingPlan

RANKS, PRECISIONS, BATCH = (2, 8, 64), ("fp32", "bf16"), 4
CAPS = (0.02, 0.3, 0.7)
"""Of the way from the leanest plan's peak to the fastest's."""
OPTIMIZERS: dict[str, Any] = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}
SLOW_LINKS: dict[str, Any] = {"gpus_per_node": 1, "network_gbps": 10}
"""Over these, plans share messages and prefetch."""


@contextmanager
def fake_ranks(count: int) -> Iterator[None]:
    """This process as rank 0 of `count`, with collectives that move nothing."""
    dist.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def searched_plans(
    architecture: Architecture, gpus: int, precision: str, caps: tuple[float, ...] = CAPS
) -> Iterator[ShardingPlan]:
    model, inputs = architecture.build(), architecture.inputs(2)
    graph = shardwright.from_torch(model, inputs, half=precision != "fp32")
    job: dict[str, Any] = {"gpus": gpus, "global_batch": BATCH * gpus, "precision": precision}
    job |= {"work_cap": 300_000} | (SLOW_LINKS if gpus == 8 else {})
    peaks = [point.peak_bytes for point in shardwright.plan_sharding(graph, **job).frontier]
    for share in caps:
        cap_bytes = min(peaks) + share * (max(peaks) - min(peaks))
        yield shardwright.plan_sharding(graph, cap_gib=cap_bytes / 2**30, **job)


def tracked_peak(architecture: Architecture, plan: ShardingPlan) -> int:
    """Of the second step, when the optimizer's state is there."""
    model, inputs = architecture.build(), architecture.inputs(plan.micro_batch)
    with fake_ranks(plan.gpus), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        shardwright.apply_sharding(model, plan)
        recipe = plan.job.recipe
        optimizer = OPTIMIZERS[recipe.optimizer](model.parameters(), foreach=True)
        tracker: Any = FSDPMemTracker(model, optimizer)

        def step() -> None:
            for own in shardwright.accumulate(model, [inputs] * min(plan.accumulation_steps, 3)):
                model(**own).loss.backward()
                tracker.reset_mod_stats()
            optimizer.step()
            optimizer.zero_grad(set_to_none=not recipe.keep_gradients)

        step()
        tracker.track_inputs(tuple(inputs.values()))
        with tracker:
            step()
    return int(sum(device["Total"] for device in tracker.get_tracker_snapshot("peak").values()))


def main(names: list[str]) -> int:
    passed = 0
    print("| architecture | plans | tracked over predicted | most of a cap |\n|---|---|---|---|")
    for name in names or ARCHITECTURES:
        errors, fills = [], []
        for gpus, precision in product(RANKS, PRECISIONS):
            for plan in searched_plans(ARCHITECTURES[name], gpus, precision):
                peak = tracked_peak(ARCHITECTURES[name], plan)
                errors.append(peak / plan.peak_bytes)
                fills.append(peak / plan.cap_bytes)
        passed += sum(error > 1 for error in errors)
        spread = f"{min(errors):.4f} to {max(errors):.4f}"
        print(f"| {name} | {len(fills)} | {spread} | {max(fills):.4f} |", flush=True)
    print(f"{passed} plans passed their predicted peaks.")
    return int(passed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
