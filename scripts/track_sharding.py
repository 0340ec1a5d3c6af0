"""Runs searched sharding plans under `FSDPMemTracker`, and prints their peaks against their caps.

Usage: python -m scripts.track_sharding [--configs] [ARCHITECTURE...]
Plans are made for captured modules or, with --configs, from decoders' configs.
It runs on a CPU, as rank 0 of a group whose collectives move nothing. It fails if a plan passes
its predicted peak, since a cap may lie right there.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias, get_args

import torch
import torch.distributed as dist
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardwright
from scripts.architectures import ARCHITECTURES, DECODERS, Architecture
from shardwright import LayerGraph, Model, ShardingPlan, Transformer
from shardwright.job.settings import Attention

RANKS, PRECISIONS, BATCH = (2, 8, 64), ("fp32", "bf16"), 4
CAPS = (0.02, 0.3, 0.7)
"""Of the way from the leanest plan's peak to the fastest's."""
OPTIMIZERS: dict[str, Any] = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}
SLOW_LINKS: dict[str, Any] = {"gpus_per_node": 1, "network_gbps": 10}
"""Over these, plans share messages and prefetch."""
CONFIG_JOBS = (
    (2, "bf16", 128, 2000),
    (2, "bf16", 256, 50),
    (8, "fp32", 64, 500),
    (64, "bf16", 16, 2001),
)
"""Ranks, precision, tokens and vocabulary: the loss, a block or the weights set the peak."""

Tracked: TypeAlias = tuple[ShardingPlan, int]


@contextmanager
def fake_ranks(count: int) -> Iterator[None]:
    """This process as rank 0 of `count`, with collectives that move nothing."""
    dist.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def captured(architecture: Architecture, precision: str) -> LayerGraph:
    model, inputs = architecture.build(), architecture.inputs(2)
    return shardwright.from_torch(model, inputs, half=precision != "fp32")


def configured(architecture: Architecture) -> Transformer | Model:
    with TemporaryDirectory() as folder:
        architecture.config().save_pretrained(folder)
        return shardwright.load_model(folder)


def searched_plans(
    model: Any, gpus: int, precision: str, caps: tuple[float, ...] = CAPS, **settings: Any
) -> Iterator[ShardingPlan]:
    job: dict[str, Any] = {"gpus": gpus, "global_batch": BATCH * gpus, "precision": precision}
    job |= {"work_cap": 300_000} | (SLOW_LINKS if gpus == 8 else {}) | settings
    peaks = [point.peak_bytes for point in shardwright.plan_sharding(model, **job).frontier]
    for share in caps:
        cap_bytes = min(peaks) + share * (max(peaks) - min(peaks))
        yield shardwright.plan_sharding(model, cap_gib=cap_bytes / 2**30, **job)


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


def track_module(architecture: Architecture) -> Iterator[Tracked]:
    for precision in PRECISIONS:
        graph = captured(architecture, precision)
        for gpus in RANKS:
            for plan in searched_plans(graph, gpus, precision):
                yield plan, tracked_peak(architecture, plan)


def track_config(architecture: Architecture) -> Iterator[Tracked]:
    for attention, (gpus, precision, seq_len, vocab) in product(get_args(Attention), CONFIG_JOBS):
        decoder = architecture.attending(attention, seq_len, vocab)
        model = configured(decoder)
        job = {"seq_len": seq_len, "attention": attention, "packed": attention != "efficient"}
        for plan in searched_plans(model, gpus, precision, CAPS, **job):
            # A CPU has flash attention only through SDPA, which some models lack or always mask.
            if plan.job.attention_under(model.checkpoint.usual_attention) == attention:
                yield plan, tracked_peak(decoder, plan)


def main(arguments: list[str]) -> int:
    names = [name for name in arguments if name != "--configs"]
    known, track = (ARCHITECTURES, track_module) if names == arguments else (DECODERS, track_config)
    passed = 0
    print("| architecture | plans | tracked over predicted | most of a cap |\n|---|---|---|---|")
    for name in names or known:
        tracked = list(track(known[name]))
        errors = [peak / plan.peak_bytes for plan, peak in tracked]
        fill = max(peak / plan.cap_bytes for plan, peak in tracked)
        passed += sum(error > 1 for error in errors)
        spread = f"{min(errors):.4f} to {max(errors):.4f}"
        print(f"| {name} | {len(tracked)} | {spread} | {fill:.4f} |", flush=True)
    print(f"{passed} plans passed their predicted peaks.")
    return int(passed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
