"""Fixed layouts, priced as columns: of one job, or of jobs that differ only in numbers."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.errors import InputError
from shardwright.files.frames import Fields, Frame
from shardwright.hardware.mixed import MixedCluster
from shardwright.job.edits import take, with_edits
from shardwright.job.job import Job
from shardwright.job.layout import Accumulation, GivenLayout
from shardwright.kernels.arrays import Counts, distinct_rows, grouped
from shardwright.planners.layouts.given_rows import GivenRows
from shardwright.planners.layouts.listing.given import (
    COLUMNS,
    as_columns,
    numbers_or_reasons,
    with_tower,
)
from shardwright.planners.layouts.many import other_reasons, price_columns, price_given
from shardwright.planners.layouts.plan_rows import PREDICTED, Row, plan_row
from shardwright.planners.layouts.simulation import simulate

SIMULATE_FIELDS: Fields = {**PREDICTED, "dp": int}

_TOO_LARGE = "it needs more memory than the GPU has"


@dataclass(frozen=True, kw_only=True, eq=False)
class FixedLayouts:
    shared: Mapping[str, Any]
    """The keywords of `simulate` that are the same for all."""
    columns: Mapping[str, tuple[list[Any], Counts]]
    """For each of the others, its distinct values and which one each layout has."""

    def __len__(self) -> int:
        return len(self.columns["gpus"][1])

    def results(self) -> dict[str, NDArray[Any]]:
        """Only the rows whose status is not "invalid" have figures."""
        try:
            return self._priced()
        except InputError as error:
            texts = {"status": "invalid", "error": str(error)}
            return {name: np.full(len(self), text, object) for name, text in texts.items()}

    def _priced(self) -> dict[str, NDArray[Any]]:
        if isinstance(self.shared["gpu"], MixedCluster):
            return self._one_by_one()
        found = self._of_many_jobs() if self._of_job else self._of_one_job()
        errors = found["error"]
        outcome = np.where(errors != "", 2, ~found["fits"])
        errors[outcome == 1] = _TOO_LARGE
        found["verdict"][outcome == 2] = ""
        return found | {"status": np.array(["ok", "does_not_fit", "invalid"], object)[outcome]}

    @property
    def _of_job(self) -> list[str]:
        return [name for name in self.columns if name not in COLUMNS]

    def _at(self, row: int, names: Iterable[str]) -> Row:
        own = ((name, self.columns[name]) for name in names)
        return {**self.shared, **{name: values[which[row]] for name, (values, which) in own}}

    def _of_one_job(self) -> dict[str, NDArray[Any]]:
        job = _job_of(self.shared)
        split = GivenLayout(layers_per_stage=self.shared.get("layers_per_stage")).layers_per_stage
        numbers, refusals = self._numbers()
        if (passes := self.shared.get("grad_accum")) is not None:
            _follow_accumulation(numbers, refusals, Accumulation(grad_accum=passes))
        columns = as_columns(job, numbers)
        found = price_columns(job, columns, split=with_tower(job, split))
        errors = other_reasons(job, columns, self.shared.get("dp"), found["error"])
        return found | {
            "error": np.where(refusals != "", refusals, errors),
            "notes": _with_notes_of(job, found["note"]),
            "parameters": np.full(len(self), job.chain.parameters),
        }

    def _of_many_jobs(self) -> dict[str, NDArray[Any]]:
        """As `simulate_many` prices them, on a few tapes."""
        cells = {
            name: [values[at] for at in which] for name, (values, which) in self.columns.items()
        }
        found = price_given(GivenRows(Frame(None), {**self.shared, **cells})).columns("")
        notes = np.full(len(self), "", object)
        _, job = distinct_rows(*(self.columns[name][1].astype(np.int64) for name in self._of_job))
        for rows in grouped(np.arange(len(self)), job):
            with suppress(InputError):  # its rows have that error
                own = _job_of(self._at(rows[0], self._of_job))
                notes[rows] = _with_notes_of(own, found["note"][rows])
        return found | {"notes": notes}

    def _one_by_one(self) -> dict[str, NDArray[Any]]:
        """On a mixed cluster, each layout finds its own order of the machines."""
        rows = [_simulated(self._at(row, self.columns)) for row in range(len(self))]
        kinds = {**SIMULATE_FIELDS, "status": str, "error": str, "notes": str}
        return {
            name: np.array([row.get(name, kind()) for row in rows], object if kind is str else kind)
            for name, kind in kinds.items()
            if any(row.get(name) is not None for row in rows)
        }

    def _numbers(self) -> tuple[dict[str, NDArray[Any]], NDArray[Any]]:
        """A value out of range spoils only its own rows, where 1 stands in for it."""
        numbers, refusals = {}, np.full(len(self), "", object)
        for name, (values, which) in self.columns.items():
            distinct, reasons = numbers_or_reasons(name, values)
            if reasons.any():
                refusals = np.where(refusals != "", refusals, reasons[which])
            numbers[name] = distinct[which]
        return numbers, refusals


def _job_of(point: Mapping[str, Any]) -> Job:
    model, keywords = with_edits(point)
    take(keywords, "layers_per_stage", "dp", "grad_accum")
    return Job.of(model, **keywords)


def _with_notes_of(job: Job, of_layouts: NDArray[Any]) -> NDArray[Any]:
    of_job = job.notes
    distinct = {note: " ".join([*of_job, note]).strip() for note in set(of_layouts)}
    return np.array(list(map(distinct.get, of_layouts)), object)


def _simulated(point: Row) -> Row:
    try:
        model, keywords = with_edits(point)
        plan = simulate(model, **keywords)
    except InputError as error:
        return {"status": "invalid", "error": str(error)}
    outcome = {"status": "ok"} if plan.fits else {"status": "does_not_fit", "error": _TOO_LARGE}
    return plan_row(plan) | outcome | {"notes": " ".join(plan.notes)}


def _follow_accumulation(
    numbers: dict[str, NDArray[Any]], refusals: NDArray[Any], accumulation: Accumulation
) -> None:
    """Sets the micro-batch that grad_accum implies, and refuses the rows that contradict it."""
    gpus, batch, stated = numbers["gpus"], numbers["global_batch"], numbers.get("micro_batch")
    replica = numbers.get("tp", 1) * numbers.get("pp", 1) * numbers.get("cp", 1)
    dp = np.maximum(gpus // replica, 1)
    passes = dp * accumulation.grad_accum
    numbers["micro_batch"] = micro = np.maximum(batch // passes, 1) if stated is None else stated
    for at in np.flatnonzero((refusals == "") & (passes * micro != batch)):
        try:
            accumulation.batches(dp[at], batch[at], micro[at])
        except InputError as error:
            refusals[at] = str(error)
