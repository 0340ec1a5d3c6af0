"""One run of `simulate`'s checks, rules and formulas on traced numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardwright.errors import InputError
from shardwright.files.checked import BUILDER
from shardwright.hardware import Hardware
from shardwright.job.job import Job
from shardwright.job.layout import Layout
from shardwright.kernels.tape import Recorder, Tape, Text, TracedArray, is_traced
from shardwright.models.loading import AnyModel
from shardwright.models.model import Model
from shardwright.models.transformer import Transformer
from shardwright.planners.layouts.columns import Columns
from shardwright.planners.layouts.prediction import LayoutPlan
from shardwright.planners.layouts.pricing.evaluation import (
    launch_note,
    rules_for,
    tables_for,
    variants_of,
)
from shardwright.planners.layouts.recorded.inputs import Call, Number
from shardwright.planners.layouts.recorded.stand_ins import build_traced, with_open_depth
from shardwright.planners.layouts.recorded.variant import UNTIMED, Timed, Variant
from shardwright.planners.layouts.request import Request
from shardwright.planners.layouts.validity.gpu_orders import GpuOrders
from shardwright.planners.layouts.validity.rules import strictest_tier


class Recording:
    """Holds for every call whose numbers pass its guards. It prices them all, or refuses them all.

    The code that prices a single call makes it, so no check, rule or formula is repeated here.
    The inputs of its tapes are a step time, a peak, and then the call's numbers.
    """

    def __init__(self, call: Call, numbers: Mapping[Number, Any]) -> None:
        self.variants: list[Variant] = []
        self.refusal: Text | None = None
        builder = BUILDER.set(build_traced)
        with Recorder() as recorder:
            try:
                outcome = [recorder.input(value) for value in UNTIMED]
                traced = {number: recorder.input(value) for number, value in numbers.items()}
                self._record(recorder, call.with_numbers(traced), outcome)
            except InputError as error:
                self.refusal = Text(recorder, str(error))
            finally:
                BUILDER.reset(builder)
            self.guards = Tape(recorder, {"hold": recorder.guards_hold()})
            recorder.forget()

    def plan(self, model: AnyModel, gpu: Hardware, numbers: Sequence[float]) -> LayoutPlan | None:
        """None if it does not hold for these numbers."""
        inputs = [*UNTIMED, *numbers]
        if not (self.variants and self.guards.run_one(inputs)["hold"]):
            return None
        timed = [variant.timed(inputs) for variant in self.variants]
        best = timed[0] if len(timed) == 1 else min(timed, key=Timed.rank)
        variant, found, outcomes = best
        inputs[: len(UNTIMED)] = step_time_s, peak = outcomes.step_time.item(), outcomes.peak.item()
        return LayoutPlan.with_figures(
            variant.figures.filled(variant.figures_tape.run_one(inputs)["figures"]),
            job=Job(model, variant.given.filled(found["given"]) | {"gpu": gpu}),
            layout=Layout.from_row(variant.row.filled(found["row"]), outcomes.split(0)),
            step_time_s=step_time_s,
            peak_bytes=peak,
            chosen=self._chosen,
        )

    def _record(self, recorder: Recorder, call: Call, outcome: Sequence[Any]) -> None:
        model = with_open_depth(call.model) if isinstance(call.model, Transformer) else call.model
        request = Request.fresh(model).changed({**call.keywords, "gpu": call.gpu})
        job, self._chosen, row = request.job, request.chosen, request.row()
        if not _is_plain(request):
            raise NotImplementedError("this kind of job is not recorded")
        variants = variants_of(job, _columns(row), 1, GpuOrders(job, request.layout.gpu_order))
        splits, split_of = [None, request.split], np.full(1, int(request.split is not None))
        refusals = []
        for columns in (variants.take(np.array([at])) for at in range(len(variants))):
            broken = [rule for rule in rules_for(job, columns, splits, split_of) if not rule.holds]
            if refusing := [rule for rule in broken if rule.tier <= strictest_tier(job)]:
                refusals.append(refusing[0].text)
                continue
            request.check_dp(columns.row(0)["dp"])
            tables, _ = tables_for(job, columns, splits, split_of)
            note = Text(recorder, next(filter(None, map(launch_note, broken)), ""))
            self.variants.append(Variant(recorder, job, columns, tables, note, outcome))
        if not self.variants:
            raise InputError(refusals[0])


def record(
    call: Call, numbers: Mapping[Number, Any], plain: LayoutPlan | InputError
) -> Recording | None:
    """None, unless it gives this call the answer that `plain` code gave."""
    values = list(numbers.values())
    try:
        recording = Recording(call, numbers)
        if isinstance(plain, LayoutPlan):
            found = recording.plan(plain.job.model, plain.job.given["gpu"], values)
            agrees = found is not None and _outcome(found) == _outcome(plain)
        else:
            inputs = np.array([*UNTIMED, *values])[:, None]
            refusal = recording.refusal
            agrees = refusal is not None and str(plain).startswith(refusal.run(inputs)[0])
    except Exception:  # the formulas of a user's own part may do anything
        return None
    return recording if agrees else None


def _outcome(plan: LayoutPlan) -> tuple[Any, ...]:
    return plan.layout, plan.step_time_s, plan.peak_bytes, plan.mfu, plan.free_memory_gib


def _is_plain(request: Request) -> bool:
    """Its cost is that of formulas, and its schedule is a built-in one."""
    job = request.job
    is_measured = job.calibration.op_times or "op_times" in job.given or job.cost_model
    is_built = request.layout.schedule in ("auto", "custom")
    return isinstance(job.chain, Model) and not (is_measured or is_built)


def _columns(row: Mapping[str, Any]) -> Columns:
    traced = {n: np.array([v]).view(TracedArray) for n, v in row.items() if is_traced(v)}
    return replace(Columns.of(**{n: v for n, v in row.items() if n not in traced}), **traced)
