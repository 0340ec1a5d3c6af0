"""Puts names on the task graph that the core lowers a layout to."""

from collections.abc import Sequence

import numpy as np

from shardwright.kernels.pipeline import (
    CATEGORIES,
    HOST_STREAM,
    STREAMS,
    TASK_KINDS,
    WORK_LETTERS,
    LoweredStep,
)
from shardwright.timeline import MemoryChanges, Tasks, Timeline, replay


def step_timeline(step: LoweredStep, ranks: int, gpus: Sequence[str] | None = None) -> Timeline:
    """`gpus` names each rank's, on a mixed cluster."""
    devices = tuple(f"rank {rank}" + (f" ({gpus[rank]})" if gpus else "") for rank in range(ranks))
    streams = [(rank, stream) for rank in range(ranks) for stream in STREAMS]
    if step.resource.max() >= len(streams):
        streams += [(rank, HOST_STREAM) for rank in range(ranks)]
    owners = np.array([rank for rank, _ in streams], np.int32)
    labels, rank_of_task = step.label.tolist(), owners[step.resource].tolist()
    return replay(
        Tasks(
            names=tuple(
                _name(label, rank) for label, rank in zip(labels, rank_of_task, strict=True)
            ),
            kinds=tuple(TASK_KINDS[label[0]] for label in labels),
            duration_s=step.duration,
            resource=step.resource,
            edge_src=step.edge_src,
            edge_dst=step.edge_dst,
            memory=MemoryChanges(
                task=step.memory_task,
                device=step.memory_rank,
                category=step.memory_category,
                bytes=step.memory_bytes,
            ),
            resources=tuple(f"{devices[rank]} {stream}" for rank, stream in streams),
            resource_device=owners,
            devices=devices,
            categories=CATEGORIES,
        )
    )


def _name(label: list[int], rank: int) -> str:
    """`2F5` is stage 2's forward of micro-batch 5; `gather 2F5.3` fetches its fourth unit."""
    kind, work, chunk, micro_batch, part = label
    if work < 0:
        return "gradient norm" if part == 0 else f"{TASK_KINDS[kind]} on rank {rank}"
    name = f"{chunk}{WORK_LETTERS[work]}{micro_batch}" + (f".{part}" if part >= 0 else "")
    return name if kind == work else f"{TASK_KINDS[kind]} {name}"
