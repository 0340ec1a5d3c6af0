"""A sharding plan as it is printed: the answer, the decisions, and what else was found."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from shardwright.files.display import GIB, Section, format_bytes, format_seconds, notes_sections
from shardwright.job.room import FITS
from shardwright.models.graph.folding import FoldedGraph
from shardwright.models.graph.modules import ROOT
from shardwright.planners.sharding.messages import Decisions, Message
from shardwright.planners.sharding.points import Point
from shardwright.plans import text
from shardwright.plans.plan import Plan

_FRONTIER_ROWS = 8
_MOST_PLAN_ROWS = 10
_LEAST_GAP_SHOWN = 0.001
_COUNTS = ("replicated", "kept", "regathered", "recomputed")


def sections(
    plan: Plan, decided: Decisions, frontier: Sequence[Point], baselines: Sequence[Point]
) -> list[Section]:
    """Where nothing fits, the other plans are of no interest."""
    lines = [*_answer(plan, decided), *_comparison(plan, baselines), *_memory(plan, frontier)]
    title = f"{'Over' if _is_over(plan) else 'Under'} {format_bytes(plan.memory_limit_bytes)}"
    found = [text.heading(plan), Section(title=title, lines=lines), _decisions(plan, decided)]
    if any(point.fits for point in frontier):
        found.append(_frontier(plan, frontier, baselines))
    return [*found, *notes_sections(plan.notes)]


def _is_over(plan: Plan) -> bool:
    return (plan.peak_bytes or 0) > plan.memory_limit_bytes


def _answer(plan: Plan, decided: Decisions) -> Iterator[str]:
    step, peak = format_seconds(plan.step_time_s), format_bytes(plan.peak_bytes or 0)
    low, high = map(format_seconds, plan.step_time_range_s)
    over = ", which is over the cap" * _is_over(plan)
    yield f"A step takes {step} (likely {low} to {high}) and peaks at {peak}{over}."
    if plan.micro_batches > 1:
        passes = f"{plan.micro_batches:,} micro-batches of {decided.micro_batch:,}"
        yield f"Each GPU accumulates gradients over {passes}."
    group = decided.shard_group or plan.gpus
    if group < plan.gpus and any(message.mode != "replicate" for message in decided.messages):
        yield f"Hybrid sharding: {plan.gpus // group:,} groups of {group:,} GPUs each hold a copy."
    yield from text.budget_lines(plan)


def _memory(plan: Plan, frontier: Sequence[Point]) -> Iterator[str]:
    held = plan.memory_by_stage_gib()[0]
    parts = (f"{n.replace('_', ' ')} {format_bytes(gib * GIB)}" for n, gib in held.items() if gib)
    yield f"At the peak: {', '.join(parts)}."
    if not _is_over(plan) and plan.host_memory_gib <= plan.job.room.host_gib():
        yield text.memory_verdict(plan.job, plan.peak_bytes or 0)
        yield from _safer(plan, frontier)
    yield from text.host_lines(plan)


def _comparison(plan: Plan, baselines: Sequence[Point]) -> Iterator[str]:
    if plan.gap is None:
        return
    against = "No uniform mode fits."
    if fitting := [point for point in baselines if point.fits]:
        rival = min(fitting, key=lambda point: point.step_time_s)
        against = (
            f"That is {rival.step_time_s / plan.step_time_s:.2f}× the speed of {rival.name}, "
            "the fastest uniform mode that fits."
        )
    yield against
    gap = max(plan.gap, _LEAST_GAP_SHOWN)
    bound = f"Not proved the best: it is within {gap:.1%} of the best under the cap."
    yield "Proved the best under the cap." if plan.optimal else bound


def _safer(plan: Plan, frontier: Sequence[Point]) -> Iterator[str]:
    """The cap that leaves room for the memory error, and what it costs."""
    room = plan.job.room
    safe = [p for p in frontier if p.fits and room.verdict(p.peak_bytes) == FITS]
    if plan.tight and safe:
        cap_gib = math.ceil(safe[-1].peak_bytes / GIB * 10) / 10
        step = format_seconds(safe[-1].step_time_s)
        yield f"For room to spare, pass --cap-gib {cap_gib:g}: a step then takes about {step}."


def _decisions(plan: Plan, decided: Decisions) -> Section:
    """Runs of messages that are treated alike share a row. If those are many, each mode has one."""
    messages, chain = list(decided.messages), plan.job.chain
    has_root = chain.groups[0] if isinstance(chain, FoldedGraph) else chain.tied_embeddings
    if messages[0].units == (ROOT,) and not has_root and len(messages) > 1:
        del messages[0]
    runs = [list(run) for _, run in groupby(messages, lambda m: (m.mode, _leads([m]), _delay([m])))]
    lines = [f"Reductions in flight: up to {decided.reduce_buffers}."]
    if not decided.reshard_after_backward and any(m.mode != "regather" for m in messages):
        lines.append("What is not regathered stays gathered until the last micro-batch.")
    if is_summed := len(runs) > _MOST_PLAN_ROWS:
        modes = dict.fromkeys(message.mode for message in messages)
        runs = [[message for message in messages if message.mode == mode] for mode in modes]
        lines.append("Prefetches are the deepest of each row; --json lists every message.")
    delays = any(message.reduce_delay for message in messages)
    rows = []
    for run in runs:
        names = [name for message in run for name in message.units]
        span = " to ".join(dict.fromkeys((names[0], names[-1])))
        counts = (len(names), len(run), sum(len(message.recompute) for message in run))
        shown = f"among {span}" if is_summed and len(names) > 1 and len(runs) > 1 else span
        rows.append((shown, run[0].mode, *map(str, counts), _leads(run), *[_delay(run)] * delays))
    columns = ("units", "mode", "count", "messages", "recomputed", "prefetch")
    return Section(
        title="Plan", columns=(*columns, *["reduction"] * delays), rows=rows, lines=lines
    )


def _leads(run: Sequence[Message]) -> str:
    leads = {
        "forward": max(message.forward_prefetch for message in run),
        "backward": max(message.backward_prefetch for message in run),
    }
    return ", ".join(f"{phase} {lead}" for phase, lead in leads.items() if lead) or "none"


def _delay(run: Sequence[Message]) -> str:
    latest = max(run, key=lambda message: message.reduce_delay)
    late = f"{1 - latest.cut:.0%} delayed by {latest.reduce_delay}"
    return late if latest.reduce_delay else "at once"


def _frontier(plan: Plan, frontier: Sequence[Point], baselines: Sequence[Point]) -> Section:
    peaks = np.array([point.peak_bytes for point in frontier])
    marks = [
        *np.geomspace(max(peaks[0], 1), max(peaks[-1], 1), _FRONTIER_ROWS),
        max(plan.memory_limit_bytes, peaks[0]),
    ]
    shown = [frontier[at] for at in np.unique(np.searchsorted(peaks, marks, "right") - 1)]
    points = sorted([*shown, *baselines], key=lambda point: point.peak_bytes)
    counts = {name: name for name in _COUNTS}
    if any(point.shard_group < plan.gpus for point in points):
        counts = {"group": "shard_group", **counts}
    if any(point.micro_batch < plan.global_batch // plan.gpus for point in points):
        counts = {"micro-batch": "micro_batch", **counts}
    own = [p for p in shown if (p.step_time_s, p.peak_bytes) == (plan.step_time_s, plan.peak_bytes)]
    rows = [
        (
            "this plan" if point in own else point.name,
            format_bytes(point.peak_bytes),
            format_seconds(point.step_time_s),
            "yes" if point.fits else "no",
            *(f"{getattr(point, name):,}" for name in counts.values()),
        )
        for point in points
    ]
    fits = "in cap" if plan.memory_limit_bytes > plan.job.room.allocation_limit_bytes else "fits"
    columns = ("plan", "peak", "step", fits, *counts)
    return Section(title="Time against memory", columns=columns, rows=rows)
