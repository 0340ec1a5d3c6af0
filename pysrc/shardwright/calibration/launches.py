"""Reads launches and their logs as runs."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shardwright.calibration.run_columns import Measured
from shardwright.calibration.runs import Run, Runs
from shardwright.checking.measured import Measured as Compared
from shardwright.checking.measured import measured
from shardwright.checking.pricing import price_launch
from shardwright.errors import InputError
from shardwright.files.display import GIB
from shardwright.files.tables import Table
from shardwright.files.text import PathLike
from shardwright.job.layout import GivenLayout
from shardwright.planners.layouts.listing.given import layout_numbers
from shardwright.planners.layouts.prediction import LayoutPlan

_SIZE = ("gpus", "seq_len", "global_batch")
_FACTS = ("status", "step_time_s", "peak_mem_alloc_gib", "peak_mem_reserved_gib")


def read_launches(
    launches: Sequence[tuple[Sequence[PathLike], PathLike]], said: Mapping[str, Any]
) -> Runs:
    """Each has its files and its log. `said` is what `check` takes besides, and holds for all."""
    runs, rows = [], []
    notes: dict[str, None] = {}
    advice = ""
    for own, log in launches:
        try:
            plan = price_launch(own, said).plan
            found = measured(plan, log)
            runs.append(_run(plan, _facts(found)))
        except InputError as error:
            raise InputError(f"{own[0]}: {error}") from error
        if not advice and (hint := found.padding_hint()):
            advice = f"{Path(log).name}: {hint} "
        notes |= dict.fromkeys((*plan.remarks, *plan.job.notes, *_log_notes(found, log)))
        names = {"launch": " ".join(map(str, own)), "log": log, "model": plan.job.model.name}
        cells = names | {"gpu": plan.gpu.name} | {name: getattr(plan, name) for name in _SIZE}
        cells |= {"layout": plan.layout} | {n: getattr(runs[-1].measured, n) for n in _FACTS}
        rows.append({name: "" if cell is None else str(cell) for name, cell in cells.items()})
    table = Table(
        columns=tuple(rows[0]),
        headings=tuple(rows[0]),
        rows=tuple(rows),
        lines=tuple(range(1, len(rows) + 1)),
        header_line=0,
        separator=",",
        decimal_comma=False,
    )
    advice += "Check that each log is of its launch and of this GPU; `check --log` compares them."
    return Runs(table=table, runs=tuple(runs), notes=tuple(notes), advice=advice)


def _run(plan: LayoutPlan, facts: Measured) -> Run:
    if plan.job.is_mixed or plan.layout.order:
        raise InputError(
            "a run must be on one kind of GPU, with a named schedule. Compare this one with check."
        )
    numbers = layout_numbers(plan.job, GivenLayout(**plan.layout.model_dump()))
    numbers |= {name: getattr(plan, name) or 1 for name in _SIZE}
    return Run(job=plan.job, numbers=numbers, split=plan.layout.layers_per_stage, measured=facts)


def _facts(found: Compared) -> Measured:
    log, plan = found.log, found.plan
    if found.log_problem:
        raise InputError(found.log_problem)
    if log.host_kill and not (log.steps or found.failure):
        raise InputError(
            "its host probably ran out of memory before a step was timed. Give the log of a run "
            "that trained."
        )
    if log.steps and log.steps.global_batch not in (None, plan.global_batch):
        raise InputError(
            f"its global batch is {plan.global_batch:,}, but its log's is "
            f"{log.steps.global_batch:,}. Give the log of this launch."
        )
    if found.failure and found.failure.is_own:
        return Measured(status="OOM")
    peaks = {"peak_mem_alloc_gib": log.allocated_bytes, "peak_mem_reserved_gib": log.reserved_bytes}
    # A log may be of any pipeline rank, and its first step is not yet the fullest.
    is_peak = plan.layout.pp == 1 and not log.memory_is_early
    facts: dict[str, Any] = {name: size / GIB for name, size in peaks.items() if size and is_peak}
    has_run = found.step_time_s and not found.failure
    return Measured(step_time_s=found.step_time_s, status="OK" if has_run else None, **facts)


def _log_notes(found: Compared, path: PathLike) -> Iterator[str]:
    log, name = found.log, Path(path).name
    yield from (f"{name}: {note}" for note in (log.steps.notes if log.steps else ()))
    if found.failure and not found.failure.is_own:
        yield f"{name}: It did not have the whole GPU, so its running out of memory is not used."
    has_memory = log.allocated_bytes or log.reserved_bytes
    if has_memory and (found.plan.layout.pp > 1 or log.memory_is_early):
        yield f"{name}: Its memory is of a pipeline or of the first step, so it is not used."
