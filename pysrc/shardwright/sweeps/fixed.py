"""Fixed layouts of one job, priced as columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.errors import InputError
from shardwright.files.frames import Fields
from shardwright.hardware.mixed import MixedCluster
from shardwright.job.edits import with_edits
from shardwright.job.job import Job
from shardwright.job.layout import Accumulation, GivenLayout
from shardwright.kernels.arrays import Counts
from shardwright.models.loading import AnyModel
from shardwright.planners.layouts.given import as_columns, numbers_or_reasons, wrong_dp
from shardwright.planners.layouts.many import price_columns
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
        model, shared = with_edits(self.shared)
        if isinstance(shared["gpu"], MixedCluster):
            return self._one_by_one(model, shared)
        split = GivenLayout(layers_per_stage=shared.pop("layers_per_stage", None)).layers_per_stage
        dp, accumulation = shared.pop("dp", None), shared.pop("grad_accum", None)
        job = Job.of(model, **shared)
        numbers, refusals = self._numbers()
        if dp is not None or accumulation is not None:
            _follow_batches(numbers, refusals, dp, Accumulation(grad_accum=accumulation))
        found = price_columns(job, as_columns(job, numbers), split=split)

        errors = np.where(refusals != "", refusals, found["error"])
        outcome = np.where(errors != "", 2, ~found["fits"])
        errors[outcome == 1] = _TOO_LARGE
        distinct_notes = {note: " ".join([*job.notes, note]).strip() for note in set(found["note"])}
        return found | {
            "status": np.array(["ok", "does_not_fit", "invalid"], object)[outcome],
            "error": errors,
            "notes": np.array(list(map(distinct_notes.get, found["note"])), object),
            "parameters": np.full(len(self), job.chain.parameters),
        }

    def _one_by_one(self, model: AnyModel, shared: Row) -> dict[str, NDArray[Any]]:
        """On a mixed cluster, each layout finds its own order of the machines."""
        rows = []
        for at in range(len(self)):
            own = {name: values[which[at]] for name, (values, which) in self.columns.items()}
            rows.append(_simulated(model, shared | own))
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


def _simulated(model: AnyModel, keywords: Row) -> Row:
    try:
        plan = simulate(model, **keywords)
    except InputError as error:
        return {"status": "invalid", "error": str(error)}
    outcome = {"status": "ok"} if plan.fits else {"status": "does_not_fit", "error": _TOO_LARGE}
    return plan_row(plan) | outcome | {"notes": " ".join(plan.notes)}


def _follow_batches(
    numbers: dict[str, NDArray[Any]],
    refusals: NDArray[Any],
    given_dp: int | None,
    accumulation: Accumulation,
) -> None:
    """Sets the micro-batch that grad_accum implies, and refuses the rows that contradict either."""
    gpus, batch, stated = numbers["gpus"], numbers["global_batch"], numbers.get("micro_batch")
    replica = numbers.get("tp", 1) * numbers.get("pp", 1) * numbers.get("cp", 1)
    dp = np.maximum(gpus // replica, 1)
    for at in np.flatnonzero((refusals == "") & (dp != given_dp) & (given_dp is not None)):
        refusals[at] = wrong_dp(gpus[at], given_dp or 0, dp[at])
    if accumulation.grad_accum is None:
        return
    passes = dp * accumulation.grad_accum
    numbers["micro_batch"] = micro = np.maximum(batch // passes, 1) if stated is None else stated
    for at in np.flatnonzero((refusals == "") & (passes * micro != batch)):
        try:
            accumulation.batches(dp[at], batch[at], micro[at])
        except InputError as error:
            refusals[at] = str(error)
