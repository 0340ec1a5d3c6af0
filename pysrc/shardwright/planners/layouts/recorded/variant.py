"""The tapes of one way to settle what a call left open, and the core's tables from them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardwright.job.job import Job
from shardwright.kernels.arrays import Counts, Floats, Indices, distinct_rows, grouped
from shardwright.kernels.pipeline import PIPELINE_FIELDS, Outcomes, PipelineJob
from shardwright.kernels.tape import Recorder, Tape, Text, Traced
from shardwright.planners.layouts.columns import Columns
from shardwright.planners.layouts.pricing.evaluation import preference
from shardwright.planners.layouts.pricing.tables import host_bytes
from shardwright.planners.layouts.recorded.stand_ins import period_of
from shardwright.plans.figures import derived_numbers

UNTIMED = (1.0, 1.0)
"""Stands in for the step time and the peak, until the core has found them."""

_COSTS = ("compute", "compute_steps", "state", "state_steps")
_INDICES = ("pipelines", "recomputed")
_RANGE = [PIPELINE_FIELDS.index(name) for name in ("first_setting", "end_setting")]


class Form:
    """A dict whose traced numbers are left blank."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._numbers = [value for value in values.values() if type(value) is Traced]
        self.kinds = {n: type(_python(v.value)) for n, v in values.items() if type(v) is Traced}
        self.values = {n: None if n in self.kinds else _python(v) for n, v in values.items()}

    def take_numbers(self) -> list[Traced]:
        """In the order of the blanks."""
        numbers, self._numbers = self._numbers, []
        return numbers

    def filled(self, numbers: Floats) -> dict[str, Any]:
        values = self.values.copy()
        for (name, kind), number in zip(self.kinds.items(), numbers.tolist(), strict=True):
            values[name] = kind(number)
        return values

    def columns(self, numbers: Floats) -> dict[str, Any]:
        """The same for many rows, of `numbers` as [row, blank]."""
        blanks = zip(self.kinds.items(), numbers.T, strict=True)
        return self.values | {name: column.astype(kind) for (name, kind), column in blanks}


def _python(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic | np.ndarray) else value


class Timed(NamedTuple):
    variant: "Variant"
    found: Mapping[str, Any]
    outcomes: Outcomes

    def rank(self) -> list[Any]:
        return preference(self.outcomes, self.found["headroom"])[::-1]


class Variant:
    def __init__(
        self,
        recorder: Recorder,
        job: Job,
        columns: Columns,
        tables: PipelineJob,
        note: Text,
        outcome: Sequence[Any],
    ) -> None:
        """`tables` are those of one setting. `outcome` is the traced step time and peak."""
        held = host_bytes(job, columns)[0] if job.recipe.uses_host else 0.0
        self.figures = Form(derived_numbers(job, job.size, outcome[0], outcome[1], held))
        self.figures_tape = Tape(recorder, {"figures": self.figures.take_numbers()})
        self.given, self.row = Form({**job.given, "gpu": None}), Form(columns.row(0))
        outputs = {name: getattr(tables, name) for name in (*_COSTS, *_INDICES)}
        blanks: dict[str, Any] = dict.fromkeys(outputs)
        self._tables, self._note = replace(tables, **blanks), note
        self._period = period_of(job.model)
        outputs |= {"given": self.given.take_numbers(), "row": self.row.take_numbers()}
        outputs |= {"headroom": job.room.headroom_bytes, "layers": job.chain.layers}
        self._tape = Tape(recorder, outputs | {"parameters": job.chain.parameters})

    def timed(self, inputs: Sequence[float]) -> Timed:
        found = self._tape.run_one(inputs)
        own = {name: found[name] for name in _COSTS}
        own |= {name: found[name].astype(np.int32) for name in _INDICES}
        tables = replace(self._tables, **own, layer_unit=self._layer_unit(found["layers"]))
        return Timed(self, found, tables.evaluate(1, found["headroom"]))

    def timed_rows(self, inputs: Floats, threads: int) -> tuple[dict[str, Any], Floats]:
        """The columns of their results, and the keys of their `preference`."""
        found, count = self._tape.run(inputs), inputs.shape[1]
        timed, keys = inputs.copy(), np.empty((3, count))
        # The core takes one model and one headroom at a time.
        layers, headroom = found["layers"], found["headroom"]
        _, kinds = distinct_rows(layers.astype(np.int64), headroom.copy().view(np.int64))
        for rows in grouped(np.arange(count), kinds):
            own = found if len(rows) == count else {name: v[rows] for name, v in found.items()}
            tables, order = self._stacked(own, threads)
            outcomes, rows = tables.evaluate(threads, own["headroom"][0]), rows[order]
            timed[0, rows], timed[1, rows] = outcomes.step_time, outcomes.peak
            keys[:, rows] = preference(outcomes, own["headroom"][0])
        figures = self.figures.columns(self.figures_tape.run(timed)["figures"])
        others = {"dp": self.row.columns(found["row"])["dp"], "parameters": found["parameters"]}
        return figures | others | {"step_time_s": timed[0], "note": self._note.run(inputs)}, keys

    def _stacked(self, found: Mapping[str, Floats], threads: int) -> tuple[PipelineJob, Counts]:
        """One job with a setting for each row, and the rows in the order of those settings."""
        one, count = self._tables, len(found["layers"])
        shapes = found["pipelines"][:, 0].astype(np.int32)
        # Settings that share a pipeline are replayed together, but by one thread.
        _, kinds = distinct_rows(np.arange(count) * threads // count, *shapes.T)
        order, ends = np.argsort(kinds, kind="stable"), np.cumsum(sizes := np.bincount(kinds))
        pipelines = shapes[order[ends - 1]]
        pipelines[:, _RANGE] = np.column_stack([ends - sizes, ends])
        each = np.array([found[name].shape[1] for name in ("compute", "state")])
        tables: dict[str, Any] = {n: found[n].reshape(-1, *found[n].shape[2:]) for n in _COSTS}
        return replace(
            one,
            **tables,
            rows=(one.rows + order[:, None, None] * each).astype(np.int32),
            plain_rows=(one.plain_rows + np.arange(count)[:, None] * each[0])
            .ravel()
            .astype(np.int32),
            recomputed=found["recomputed"][order].ravel().astype(np.int32),
            pipelines=pipelines,
            layer_unit=self._layer_unit(found["layers"][0]),
        ), order

    def _layer_unit(self, layers: float) -> Indices:
        """See `with_open_depth`."""
        recorded = self._tables.layer_unit
        if (more := int(layers) - len(recorded)) <= 0:
            return recorded[: int(layers)]
        return np.concatenate([recorded, np.resize(recorded[-self._period :], more)])
