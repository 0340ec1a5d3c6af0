"""A burst plan in words and tables, the answer first."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile

from shardwright.costs.layers import Origin
from shardwright.files.display import (
    Section,
    format_bytes,
    format_ranks,
    format_seconds,
    notes_sections,
)
from shardwright.models.graph import Layer
from shardwright.planners.burst.free_time import FreeTime
from shardwright.planners.burst.priced import PricedPlan
from shardwright.planners.burst.schedule import PlannedLayer
from shardwright.plans import text

_MOST_FREE_ROWS = 8
_WINDOWS_SHOWN = 2
_SLIGHT_SPEEDUP, _SLIGHT_SAVING = 1.02, 0.05
_NUMBER = re.compile(r"[ _]\d+$")


def sections(plan: PricedPlan, *, every_op: bool) -> list[Section]:
    title = f"{plan.title}, batch {plan.global_batch:,}"
    title += f": {plan.method} plan" * (plan.method != "search")
    tables = [_free_table(plan), _layer_table(plan, every_op=every_op)]
    return [
        Section(title=title, lines=_answer(plan)),
        *(table for table in tables if table.rows),
        *notes_sections(plan.notes),
    ]


def _answer(plan: PricedPlan) -> list[str]:
    peaks = plan.peak_bytes_by_rank
    fullest = format_ranks(rank for rank, peak in enumerate(peaks) if peak == plan.peak_bytes)
    memory = (
        f"{text.memory_verdict(plan.job, plan.peak_bytes)} The peak is "
        f"{format_bytes(plan.peak_bytes)}, on GPU {fullest}."
    )
    limit = f"limit {plan.amplification_limit:g}" if plan.amplification_limit else "no limit"
    used = f"{format_seconds(plan.gpu_seconds)} used"
    if plan.overlap and plan.data_parallel_gpu_seconds:
        used += f" (DDP: {format_seconds(plan.data_parallel_gpu_seconds)})"
    lines = [
        *_against_ddp(plan),
        f"GPU-time: {used}, "
        f"{format_seconds(plan.free_gpu_seconds)} ({_free_share(plan):.0%}) free for other jobs.",
    ]
    lines = [*lines, memory] if plan.fits else [memory, *lines]
    lines.append(f"Highest amplification: {plan.amplification:.2f} ({limit}). {_proof(plan)}")
    return [line.strip() for line in lines] + text.budget_lines(plan)


def _free_share(plan: PricedPlan) -> float:
    return plan.free_gpu_seconds / (plan.gpus * plan.step_time_s or 1)


def _against_ddp(plan: PricedPlan) -> Iterator[str]:
    step, gpus = f"Step: {format_seconds(plan.step_time_s)}", min(plan.gpus, plan.global_batch)
    if not plan.data_parallel_s or not plan.speedup:
        yield f"{step}."
        return
    rival = "DDP" if plan.overlap else "data parallelism with no overlap"
    yield (
        f"{step}, against {format_seconds(plan.data_parallel_s)} for {rival} on {gpus:,} "
        f"GPU{'s' * (gpus > 1)}: {plan.speedup:.2f}× its speed."
    )
    if not plan.overlap:
        return
    if plan.is_data_parallel:
        ranks = plan.layers[0].ranks
        how = "is plain DDP" if len(ranks) > 1 else "runs every layer"
        yield f"This plan {how} on GPU {format_ranks(ranks)}."
    is_slower = round(plan.speedup, 2) < 1
    saved = 1 - plan.gpu_seconds / (plan.data_parallel_gpu_seconds or plan.gpu_seconds)
    if not plan.data_parallel_fits:
        yield "That DDP does not fit in memory."
    elif plan.is_data_parallel and len(plan.layers[0].ranks) == gpus:
        if plan.method == "search":
            yield "DDP is the better choice: bursting gains nothing here."
    elif is_slower and saved < _SLIGHT_SAVING:
        yield "DDP is simply better: it is faster, and this plan saves little or no GPU-time."
    elif plan.speedup < _SLIGHT_SPEEDUP and saved < _SLIGHT_SAVING:
        yield "DDP is the better choice: bursting gains next to nothing here."
    elif is_slower:
        yield (
            f"DDP is faster, and the better choice unless other jobs can use the {saved:.0%} of "
            "its GPU-time that this plan saves."
        )


def _proof(plan: PricedPlan) -> str:
    if plan.gap is None:
        return ""
    if plan.optimal:
        return "The step is proved optimal."
    which = "the proved" if plan.bound_is_best else "a"
    bound = format_seconds(plan.lower_bound_s)
    return f"The step is {plan.gap:.1%} above {which} lower bound of {bound}."


def _free_table(plan: PricedPlan) -> Section:
    def row(free: FreeTime) -> tuple[str, ...]:
        by_length = sorted(free.windows_s, key=lambda window: window[0] - window[1])
        shown = [" to ".join(map(format_seconds, w)) for w in sorted(by_length[:_WINDOWS_SHOWN])]
        if more := len(by_length[_WINDOWS_SHOWN:]):
            shown.append(f"{more} shorter")
        share = free.seconds / plan.step_time_s
        when = "the whole step" if share == 1 else ", ".join(shown)
        return format_ranks(free.ranks), format_seconds(free.seconds), f"{share:.0%}", when

    worth_it = [free for free in plan.free_times if free.seconds >= 0.005 * plan.step_time_s > 0]
    left_out = len(worth_it[_MOST_FREE_ROWS:])
    return Section(
        columns=("Free GPUs", "each", "of the step", "when"),
        rows=list(map(row, worth_it[:_MOST_FREE_ROWS])),
        lines=[f"--json lists {left_out} more sets of GPUs."] * (left_out > 0),
    )


def _layer_table(plan: PricedPlan, *, every_op: bool) -> Section:
    if every_op:
        columns, rows = ("id", "layer"), [(str(p.id), p.name, *_cells([p])) for p in plan.layers]
    else:
        columns = ("Layers", "ops")
        rows = [(name, str(len(run)), *_cells(run)) for name, run in _by_module(plan)]
    line = "Times cover forward and backward"
    if any(layer.origin == Origin.EXTRAPOLATED for layer in plan.layers):
        line += "; * marks an extrapolated one"
    return Section(
        columns=(
            *columns,
            "split",
            "GPUs",
            "start",
            "transfer",
            "compute",
            "sync",
            "amplification",
        ),
        rows=rows,
        lines=[f"{line}." + " --every-op lists each op." * (not every_op), _mean_gpu(plan)],
    )


def _mean_gpu(plan: PricedPlan) -> str:
    """The layers' times leave out the optimizer and what the host does once a step."""
    parts = plan.time_breakdown_s().items()
    shown = (f"{part} {format_seconds(s)}" for part, s in parts if s >= 0.005 * plan.step_time_s)
    return f"A GPU's step, on average: {', '.join(shown)}."


def _by_module(plan: PricedPlan) -> Iterator[tuple[str, list[PlannedLayer]]]:
    """Each outermost module, cut wherever its layers' GPUs change."""
    pairs = zip(plan.graph.layers, plan.layers, strict=True)
    stretches = Counter(module for module, _ in groupby(plan.graph.layers, _outermost))
    for module, members in groupby(pairs, lambda pair: _outermost(pair[0])):
        planned = (layer for _, layer in members)
        runs = [list(run) for _, run in groupby(planned, lambda own: (own.split, own.ranks))]
        for run in runs:
            is_whole = len(runs) == stretches[module] == 1 and len(run) > 1 and "." in run[0].name
            yield module if is_whole else _span_name(run[0].name, run[-1].name), run


def _span_name(first: str, last: str) -> str:
    """
    >>> _span_name("mixed.left.conv", "mixed.right.relu"), _span_name("a.b.conv", "a.b.relu")
    ('mixed.left to right', 'a.b')
    >>> _span_name("net.h.0.norm", "net.h.3.mlp"), _span_name("net.h.4.mlp", "net.norm")
    ('net.h.0 to 3', 'net.h.4 to norm')
    """
    starts, ends = first.split("."), last.split(".")
    shared = len(list(takewhile(bool, map(str.__eq__, starts, ends))))
    if shared == min(len(starts), len(ends)) or (shared >= 2 and not starts[shared].isdigit()):
        return ".".join(starts[:shared])

    def numbered(parts: list[str]) -> list[str]:
        """A block in a list is known by its number."""
        has_number = shared > 0 and "".join(parts[shared + 1 : shared + 2]).isdigit()
        return parts[: shared + 1 + has_number]

    return f"{'.'.join(numbered(starts))} to {'.'.join(numbered(ends)[shared:])}"


def _outermost(layer: Layer) -> str:
    """Layers of the model itself go together, as do numbered ones such as `block 3`."""
    first, dot, _ = layer.name.partition(".")
    if dot:
        return first
    return _NUMBER.sub("", first) if " " in first else ""


def _cells(run: Sequence[PlannedLayer]) -> tuple[str, ...]:
    def total(times_s: Iterator[float]) -> str:
        return format_seconds(seconds) if (seconds := sum(times_s)) else "-"

    limited = [layer.amplification for layer in run if not layer.exempt]
    exempt = f"{max(layer.amplification for layer in run):.2f} exempt"
    extrapolated = any(layer.origin == Origin.EXTRAPOLATED for layer in run)
    return (
        str(run[0].split),
        format_ranks(run[0].ranks),
        format_seconds(run[0].start_s),
        total(layer.transfer_s for layer in run),
        total(layer.compute_s for layer in run) + "*" * extrapolated,
        total(layer.sync_s for layer in run),
        f"{max(limited):.2f}" if limited else exempt,
    )
