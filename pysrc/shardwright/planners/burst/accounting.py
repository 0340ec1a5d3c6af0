"""Searching and pricing, with overlap or without."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Protocol

import numpy as np

from shardwright.errors import NothingFitsError
from shardwright.files.display import format_bytes
from shardwright.planners.burst import search as without_overlap
from shardwright.planners.burst.job import BurstJob
from shardwright.planners.burst.lowering import PlainSchedule
from shardwright.planners.burst.memory import Holdings, Memory
from shardwright.planners.burst.overlap.costs import StepCosts
from shardwright.planners.burst.overlap.schedule import OverlapSchedule
from shardwright.planners.burst.overlap.search import Search
from shardwright.planners.burst.placement import Placement
from shardwright.planners.burst.schedule import PlannedLayer, highest_amplification
from shardwright.planners.burst.search import Found
from shardwright.planners.burst.tables import ROUNDING
from shardwright.planners.burst.units import units_of
from shardwright.plans import plan
from shardwright.timeline import TaskGraph


class Schedule(Protocol):
    @property
    def step_time_s(self) -> float: ...

    @property
    def gpu_seconds(self) -> float: ...

    @property
    def layers(self) -> tuple[PlannedLayer, ...]:
        """In the graph's order."""

    def spans(self) -> Iterator[plan.GpuSpan]: ...

    def task_graph(self, memory: Sequence[Holdings]) -> TaskGraph: ...


class Accounting:
    """One job's. What it works out for one plan serves the next."""

    def __init__(self, job: BurstJob) -> None:
        self.job = job

    @cached_property
    def memory(self) -> Memory:
        return self._costs.memory if self.job.overlaps else Memory(self.job, units_of(self.job))

    @cached_property
    def _costs(self) -> StepCosts:
        return StepCosts(self.job)

    def as_run(self, placement: Placement) -> Placement:
        """With overlap, an activation runs right after the layer whose choice it shares."""
        if not self.job.overlaps:
            return placement
        wiring = self._costs.wiring
        turn = np.argsort(placement.order)[wiring.head[wiring.task]]
        return replace(placement, order=turn.argsort(kind="stable"))

    def data_parallel(self) -> Placement:
        """Every layer on every GPU that can have a sample."""
        gpus = min(self.job.limits.gpus, self.job.limits.global_batch)
        return self.as_run(Placement.uniform(range(len(self.job.graph)), gpus))

    def price(self, placement: Placement) -> Schedule:
        if self.job.overlaps:
            return OverlapSchedule(self._costs, placement)
        return PlainSchedule(self.job, placement)

    def search(self) -> Found:
        if not self.job.overlaps:
            return without_overlap.search(self.job)
        search = Search(self._costs)
        search.run()
        if search.best is None:
            raise NothingFitsError(self._why_nothing_fits())
        found = self.judge(search.best)
        return found._replace(notes=(without_overlap.CAPPED,) * search.is_capped)

    def judge(self, placement: Placement) -> Found:
        """Its bound is over plans that may use its splits, and reach its amplification."""
        schedule, limit = self.price(placement), self.job.limits.limit
        step_s, reached = schedule.step_time_s, highest_amplification(schedule.layers)
        limit = reached if reached > limit * (1 + 2 * ROUNDING) else limit
        also = sorted({layer.split for layer in schedule.layers})
        notes: tuple[str, ...]
        if self.job.overlaps:
            bound_s = Search(self._costs).bound_s(step_s, limit, also)
            is_best, notes = bound_s >= step_s * (1 - plan.ROUNDING), ()
        else:
            best = without_overlap.search(self.job.changed(amplification=limit), also)
            bound_s, is_best, notes = best.lower_bound_s, best.bound_is_best, best.notes
        return Found(placement, step_s, schedule.gpu_seconds, min(bound_s, step_s), is_best, notes)

    def _why_nothing_fits(self) -> str:
        job, spread = self.job, self.data_parallel()
        amplification = highest_amplification(self.price(spread).layers)
        needed, room = self.memory.peak_bytes(spread), job.room.allocation_limit_bytes
        if needed <= room:
            return (
                f"No plan was found that fits within the amplification limit of "
                f"{job.limits.limit:g}. DDP fits, and reaches {amplification:.2f}; raise the limit."
            )
        looser = ", a looser amplification limit" if job.limits.amplification else ""
        return (
            f"No plan was found that fits. DDP needs {format_bytes(needed)} on each GPU, which has "
            f"room for {format_bytes(room)}. Give more GPUs{looser} or a smaller batch, or use "
            "`shardwright shard`, which can shard, recompute and accumulate."
        )
