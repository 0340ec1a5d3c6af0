"""Pipelined steps, over dense cost tables. The names here follow the order of csrc/pipeline."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from shardwright import _core
from shardwright.kernels.arrays import Flags, Floats, Indices

MAX_CHUNKS = _core.MAX_CHUNKS
MAX_PASSES = _core.MAX_PASSES

UNIT_FIELDS = (
    *("forward", "input_gradient", "weight_gradient", "host_forward", "host_backward"),
    *("first_gather", "forward_gather", "backward_gather", "reduce", "last_reduce"),
    *("late_reduce", "optimizer", "late_gather"),
    *("weights", "gradients", "optimizer_state", "buffers"),
    *("activations", "logits", "deferred", "working"),
)
STEP_FIELDS = (
    *("near_send", "far_send", "stages_per_domain", "link_taken", "handoff", "overhead"),
    *("host_serial", "overlap_cost", "lazy_gradients", "memory_limit"),
)
PIPELINE_FIELDS = (
    *("schedule", "ranks", "virtual_stages", "micro_batches"),
    *("first_setting", "end_setting", "blocking_sends", "split"),
)
SCHEDULES = (
    *("gpipe", "1f1b", "interleaved", "looped_bfs"),
    *("zb1p", "interleaved_zb", "zbv", "dualpipev", "auto", "custom"),
)
ORDER_FIELDS = ("rank", "work", "chunk", "micro_batch", "paired")
WORK_LETTERS = "FBIW"  # as in PyTorch's pipeline schedules
CATEGORIES = ("weights", "gradients", "optimizer_state", "activations", "logits", "buffers")
TASK_KINDS = (
    *("forward", "backward", "input_gradient", "weight_gradient"),
    *("gather", "reduce", "send", "optimizer", "overhead"),
)
STREAMS = ("compute", "data link", "pipeline link")

FIRST_BLOCK_UNIT = 2
BEST_SPLIT = -1
EVEN_SPLIT = -2


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class Outcomes:
    """Timed layouts, one entry each."""

    pipeline: Indices
    setting: Indices
    fits: Flags
    step_time: Floats
    peak: Floats
    first_rank_peak: Floats
    split_starts: Indices
    splits: Indices

    def __len__(self) -> int:
        return len(self.pipeline)

    def split(self, index: int) -> tuple[int, ...]:
        end = self.split_starts[index + 1] if index + 1 < len(self) else len(self.splits)
        return tuple(self.splits[self.split_starts[index] : end].tolist())


class Ranking(NamedTuple):
    best: Outcomes
    simulated: int
    untried_bound: float


class LoweredStep(NamedTuple):
    duration: Floats
    resource: Indices
    label: Indices
    """[task, (kind, its pass's kind, chunk, micro-batch, part)]"""
    edge_src: Indices
    edge_dst: Indices
    memory_task: Indices
    memory_rank: Indices
    memory_category: Indices
    memory_bytes: Floats


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class PipelineJob:
    """Layouts of one model: each pipeline, run with each setting in its range."""

    units: Floats
    """[row, unit, UNIT_FIELDS]. The units are the embedding, the head, then the blocks."""
    steps: Floats
    """[row, STEP_FIELDS]"""
    rows: Indices
    """[setting, 2]. A setting's costs are the sum of these two rows."""
    layer_unit: Indices
    pipelines: Indices
    """[pipeline, PIPELINE_FIELDS]. A split is BEST_SPLIT, EVEN_SPLIT or an offset in `splits`."""
    splits: Indices
    forward_only: bool
    order: Indices = field(default_factory=lambda: np.empty((0, len(ORDER_FIELDS)), np.int32))
    """[pass, ORDER_FIELDS], for the pipelines whose schedule is custom."""

    def evaluate(self, threads: int = 1) -> Outcomes:
        return _outcomes(*self._bound().evaluate(threads))

    def search(
        self,
        *,
        weight: Floats,
        identity: Indices,
        family: Indices,
        top: int,
        families: int,
        least_memory: bool,
        exhaustive: bool,
        work_cap: int,
        threads: int,
    ) -> Ranking:
        """csrc/pipeline/search.hpp explains the arguments."""
        best, simulated, untried_bound = self._bound().search(
            weight, identity, family, top, families, least_memory, exhaustive, work_cap, threads
        )
        return Ranking(_outcomes(*best), simulated, untried_bound)

    def memory_by_category(self) -> Floats:
        """[rank, CATEGORIES] at each rank's peak, for the first layout. Its split must be fixed."""
        return self._bound().memory_by_category()

    def lower(self) -> LoweredStep:
        """The task graph of the first layout. Its split must be fixed."""
        return LoweredStep(*self._bound().lower())

    def first_order(self) -> Indices:
        """[pass, ORDER_FIELDS] of the first layout, rank by rank. Its split must be fixed."""
        return self._bound().order()

    def held_to(self, order: Indices) -> Self:
        """The same job, with every pipeline running this order."""
        pipelines = self.pipelines.copy()
        pipelines[:, PIPELINE_FIELDS.index("schedule")] = SCHEDULES.index("custom")
        return replace(self, pipelines=pipelines, order=order)

    def _bound(self) -> _core.PipelineJob:
        return _core.PipelineJob(
            self.units,
            self.steps,
            self.rows,
            self.layer_unit,
            self.pipelines,
            self.splits,
            self.forward_only,
            self.order,
        )


def check_order(order: Indices, ranks: int, virtual_stages: int, micro_batches: int) -> None:
    """Raises ArrayError, naming the passes, if the order is incomplete or deadlocks."""
    _core.check_order(order, ranks, virtual_stages, micro_batches)


def _outcomes(places: Indices, measures: Floats, splits: Indices) -> Outcomes:
    return Outcomes(
        pipeline=places[:, 0],
        setting=places[:, 1],
        fits=places[:, 2].astype(np.bool_),
        step_time=measures[:, 0],
        peak=measures[:, 1],
        first_rank_peak=measures[:, 2],
        split_starts=places[:, 3],
        splits=splits,
    )
