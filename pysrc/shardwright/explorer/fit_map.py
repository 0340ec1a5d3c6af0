"""What fits, over batches and lengths around the picked plan's. The page asks batch by batch."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from shardwright.errors import InputError, NoValidLayoutError
from shardwright.explorer.question import Question, TypedJob
from shardwright.explorer.solving import Solution, picked_plan, solve
from shardwright.files.display import printable
from shardwright.job.layout import MAX_BATCH, MAX_SEQ_LEN
from shardwright.planners.layouts.goals.contest import Contest
from shardwright.planners.layouts.goals.points import Track, points_of
from shardwright.planners.layouts.goals.survey import Survey
from shardwright.planners.layouts.listing.space import Axes
from shardwright.planners.layouts.prediction import LayoutPlan
from shardwright.planners.layouts.search import merged, open_job
from shardwright.planners.layouts.searching.ranking import Effort
from shardwright.planners.layouts.searching.recipes import (
    SEARCHED,
    Recipes,
    recipes_of,
    split_choices,
)
from shardwright.planners.layouts.simulation import simulate

_BATCH_DOUBLINGS = range(-2, 3)
_LENGTH_DOUBLINGS = range(-2, 7)
"""The page ends at the first row above the plan's in which nothing fits."""
_NO_FIT = "No layout fits. Choose the cell for the nearest miss, and what would make it fit."

_Outcome: TypeAlias = LayoutPlan | InputError | None
"""None if some layouts are valid, but none of them fits."""


def column(question: Question) -> dict[str, Any]:
    """A launch keeps its layout. A search is made anew, on the picked plan's GPUs."""
    solution, plan = solve(question.job), picked_plan(question)
    batch = question.batch or plan.global_batch
    lengths = _doubled(plan.seq_len or 1, _LENGTH_DOUBLINGS, MAX_SEQ_LEN)
    if solution.check:
        outcomes = [_simulated(plan, batch, seq_len) for seq_len in lengths]
    else:
        refused = plan.job.refused_lengths(lengths)
        allowed = [seq_len for seq_len in lengths if seq_len not in refused]
        found = dict(zip(allowed, _searched(question.job, plan, batch, allowed), strict=True))
        outcomes = [refused.get(seq_len) or found[seq_len] for seq_len in lengths]
    return {
        "batches": _doubled(plan.global_batch, _BATCH_DOUBLINGS, MAX_BATCH),
        "lengths": lengths,
        "cells": [_cell(solution, outcome) for outcome in outcomes],
    }


def _doubled(value: int, doublings: range, most: int) -> list[int]:
    return sorted({min(max(int(value * 2.0**times), 1), most) for times in doublings})


def _simulated(plan: LayoutPlan, batch: int, seq_len: int) -> _Outcome:
    try:
        return simulate(plan, global_batch=batch, seq_len=seq_len)
    except InputError as error:
        return error


def _searched(
    typed: TypedJob, plan: LayoutPlan, batch: int, lengths: list[int]
) -> Iterator[_Outcome]:
    """All lengths share one listing and one set of tables, as in a search over a range of them."""
    keywords = typed.keywords()
    _, choices = split_choices({name: keywords[name] for name in SEARCHED if name in keywords})
    pins = {name: keywords[name] for name in Axes.model_fields if name in keywords}
    size = {"gpus": plan.gpus, "global_batch": batch, "seq_len": lengths[0]}
    job, axes = open_job(plan, choices), Axes(**pins | size)
    track = Track(job, recipes_of(job, choices), job.gpu.name, (plan.gpus,))
    points = points_of([track], Survey(seq_lens=tuple(lengths)))
    contest = Contest(points, axes, Effort(top=len(points), trials=0))
    fitting = {entry.point for entry in contest.run()}
    for point in points:
        own = axes.replace(seq_len=point.seq_len)
        if point in fitting:
            yield merged(contest.rankings(point), own, most=1)[0]
        else:
            yield _broken_rule(track.recipes, own)


def _broken_rule(recipes: Recipes, axes: Axes) -> InputError | None:
    errors = []
    for recipe in recipes.jobs:
        try:
            recipe.catalog(axes)
        except NoValidLayoutError as error:
            errors.append(error)
        else:
            return None
    return errors[0]


def _cell(solution: Solution, outcome: _Outcome) -> dict[str, Any]:
    if outcome is None:
        return {"verdict": "does_not_fit", "words": _NO_FIT}
    if isinstance(outcome, InputError):
        return {"verdict": "invalid", "words": printable(str(outcome))}
    return {
        "verdict": solution.verdict(outcome),
        "words": f"{outcome.caption}: {outcome.peak_memory_gib:.1f} GiB",
        "speed": f"{outcome.tokens_per_s_per_gpu:,.0f}" if outcome.fits else None,
    }
