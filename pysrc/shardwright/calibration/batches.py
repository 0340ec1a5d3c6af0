"""Predicts runs, a job at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import numpy as np

from shardwright.calibration.runs import Run
from shardwright.errors import InputError
from shardwright.files.display import GIB
from shardwright.job.job import Job
from shardwright.kernels.arrays import Counts, Flags, Floats
from shardwright.kernels.pipeline import CATEGORIES, Outcomes, PipelineJob
from shardwright.planners.layouts.columns import Columns
from shardwright.planners.layouts.pricing.evaluation import Split, evaluate, tables_for
from shardwright.planners.layouts.validity.rule import Tier

_ENDLESS_GIB = 1e9
_MOST_PAID_TO_FIT = 1.05
_ENDS = ("last_rank_gib", "resident_gib", "last_rank_resident_gib")
_STATE = np.isin(CATEGORIES, ("weights", "gradients", "optimizer_state"))


@dataclass(frozen=True, kw_only=True, eq=False)
class Predictions:
    """NaN for a run that could not be predicted."""

    step_time_s: Floats
    allocated_gib: Floats
    """On the fullest rank, or on the last where that is the one that the run measured."""
    reserved_gib: Floats
    """On rank 0, which is the one that frameworks log."""
    device_gib: Floats
    """There too, with the memory outside the allocator, as nvidia-smi has it."""
    last_rank_gib: Floats
    """Allocated, on the last rank."""
    resident_gib: Floats
    """Allocated between steps. NaN in a pipeline."""
    last_rank_resident_gib: Floats
    """The same on the last rank, in a pipeline too."""
    free_gib: Floats
    free_host_gib: Floats
    verdict: Floats
    """A place in `VERDICTS`."""
    time_error: Floats

    @property
    def fits(self) -> Flags:
        return (self.free_gib >= 0) & (self.free_host_gib >= 0)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Batch:
    job: Job
    rows: Counts
    layouts: Columns
    splits: Sequence[Split | None]
    split_of: Counts
    host_bytes: Floats
    of_last_rank: Flags


class Predictor:
    """Checks the runs once, so that a fit can predict them again and again.

    A run that happened is not held to a framework's rules, only to arithmetic.
    """

    def __init__(self, runs: Sequence[Run | str]) -> None:
        self.errors = [run if isinstance(run, str) else "" for run in runs]
        self._batches: list[_Batch] = []
        by_job: dict[int, dict[int, Run]] = {}
        for row, run in enumerate(runs):
            if isinstance(run, Run):
                by_job.setdefault(id(run.job), {})[row] = run
        for members in by_job.values():
            try:
                self._add(np.array(list(members)), list(members.values()))
            except InputError as error:
                for row in members:
                    self.errors[row] = str(error)

    def predict(
        self, adjust: Callable[[Job], Job] = lambda job: job, *, by_rank: bool = False
    ) -> Predictions:
        """The last rank's and the resident memory take longer, and come only `by_rank`."""
        columns = {field.name: np.full(len(self.errors), np.nan) for field in fields(Predictions)}
        for batch in self._batches:
            job = adjust(batch.job)
            tables, order = tables_for(job, batch.layouts, batch.splits, batch.split_of)
            found, gpus = tables.evaluate(), batch.layouts.gpus[order]
            runtime_gib = job.room.runtime_gib(gpus)
            reserved_gib = job.room.reserved_bytes(found.first_rank_peak) / GIB
            if job.framework.behaviour.stranded_share is not None:
                # Its cache grows only as far as the device allows.
                needed_gib = job.room.needed_bytes(found.first_rank_peak, gpus) / GIB
                most_gib = np.maximum(job.hardware.memory_gib, needed_gib) - runtime_gib
                reserved_gib = np.minimum(reserved_gib, most_gib)
            own = {
                "step_time_s": found.step_time,
                "allocated_gib": found.peak / GIB,
                "reserved_gib": reserved_gib,
                "device_gib": reserved_gib + runtime_gib,
                "free_gib": job.room.free_gib(found.peak, gpus),
                "free_host_gib": job.room.free_host_gib(batch.host_bytes[order], gpus),
                "verdict": job.room.verdict(found.peak, gpus, batch.host_bytes[order]),
                "time_error": job.time_error,
            }
            if by_rank or batch.of_last_rank.any():
                own |= zip(_ENDS, _ends(tables, found) / GIB, strict=True)
                of_last = batch.of_last_rank[order]
                own["allocated_gib"] = np.where(of_last, own["last_rank_gib"], own["allocated_gib"])
            for name, values in own.items():
                columns[name][batch.rows[order]] = values
        return Predictions(**columns)

    def _add(self, rows: Counts, runs: Sequence[Run]) -> None:
        job = runs[0].job
        columns = Columns.of(
            **{name: [run.numbers[name] for run in runs] for name in runs[0].numbers}
        )
        found = evaluate(job, columns, Tier.ARITHMETIC, _splits(job, columns, runs))
        for index in np.flatnonzero(~found.valid):
            self.errors[rows[index]] = found.problem(int(index))
        if found.valid.any():
            chosen = found.variant[found.valid]
            self._batches.append(
                _Batch(
                    job=job,
                    rows=rows[found.valid],
                    layouts=found.variants.take(chosen),
                    splits=found.splits,
                    split_of=found.split_of[chosen],
                    host_bytes=found.host_bytes(job)[found.valid],
                    of_last_rank=np.array(list(map(_is_of_last_rank, runs)))[found.valid],
                )
            )


def _is_of_last_rank(run: Run) -> bool:
    """Without a pipeline, the last rank is the fullest."""
    facts = run.measured
    return facts.memory_rank == "last" and run.numbers["pp"] > 1 and bool(facts.peak_mem_alloc_gib)


def _splits(job: Job, columns: Columns, runs: Sequence[Run]) -> list[Split | None]:
    """One that is not stated is chosen to fit, unless that costs more than anyone would pay."""
    splits = [run.split for run in runs]
    unstated = np.flatnonzero([split is None for split in splits] & (columns.pp > 1))
    if not len(unstated):
        return splits
    both = (job, job.changed(memory_gib=_ENDLESS_GIB))
    fitted, free = (evaluate(own, columns.take(unstated), Tier.ARITHMETIC) for own in both)
    if fitted.outcomes and free.outcomes:
        fastest_s = free.outcomes.step_time[free.outcome]
        bent = fitted.outcomes.step_time[fitted.outcome] > _MOST_PAID_TO_FIT * fastest_s
        for index in np.flatnonzero(free.valid & bent):
            splits[unstated[index]] = free.outcomes.split(free.outcome[index])
    return splits


def _ends(tables: PipelineJob, found: Outcomes) -> Floats:
    """[_ENDS, layout]. In a pipeline, the last rank's state is read at its peak."""
    ends = np.empty((len(_ENDS), len(found)))
    for index in range(len(found)):
        split = found.split(index)
        one = tables.only(int(found.pipeline[index]), int(found.setting[index]), split)
        last, whole = one.memory_by_category()[-1], one.state_of_one_rank()
        state, buffers = last[_STATE].sum() if np.isnan(whole) else whole, one.lasting_buffers()
        ends[:, index] = last.sum(), whole + buffers, state + buffers
    return ends
