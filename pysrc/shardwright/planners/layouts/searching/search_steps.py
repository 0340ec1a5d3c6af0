"""Ranks one recipe's layouts by their first splits, then tries the leaders' variants and splits."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from shardwright.job.job import Job
from shardwright.planners.layouts.columns import Columns
from shardwright.planners.layouts.listing.space import Axes, list_among
from shardwright.planners.layouts.searching.ranking import Candidate, Effort, Ranker, Scope
from shardwright.planners.layouts.searching.recipes import RecipeJob

_SMALL_JOB = Scope(100_000_000)
_MEDIUM_JOB = Scope(2_500_000, reach=1.06, slack=1.03)
_LARGE_JOB = Scope(400_000, reach=1.03, slack=1.03)


class Ranked(NamedTuple):
    candidates: list[Candidate]
    considered: int
    simulated: int
    rankers: tuple[Ranker, ...] = ()
    """Of all the layouts, then of the leaders' variants."""


Rankings: TypeAlias = Sequence[tuple[RecipeJob, Ranked]]


class Part(NamedTuple):
    """Some settings of a search. They get the budget of all its layouts."""

    settings: Columns
    layouts: int


def rank(
    recipe: RecipeJob, axes: Axes, effort: Effort, part: Part | None = None, rival_s: float = np.inf
) -> Ranked:
    """The fastest layouts that fit. Those that could win get their best variant and split.

    To win, a layout must also meet `rival_s`, the pace of another recipe.
    """
    job, batch = recipe.job, max(axes.global_batch)
    first, considered = _listed(recipe, axes, effort, part)
    for listed, pace_s in first.widening(np.inf):
        ranking = listed.rank(effort, pace_s * batch)
        if len(ranking.best) >= effort.top:
            break
    found = listed.entries(ranking)
    cutoff, simulated = found[0].score if found else np.inf, ranking.simulated
    rankers, untried = [listed], np.inf
    usual = (
        _scope(job, axes, part.layouts if part else considered)
        if found
        else Scope(_LARGE_JOB.budget)
    )
    usual = usual._replace(budget=0) if effort.brief else usual
    # If the reach leaves out even the leader, and that is not refined yet, try without one.
    scopes = dict.fromkeys([usual, usual if _is_unequal(job) else Scope(usual.budget)])
    if (rival := rival_s * batch) < cutoff:
        cutoff, scopes = rival, {usual: None}
    for scope in scopes:
        if (varied := listed.varied(cutoff, scope, effort)) is None:
            continue
        # The same in an exhaustive search, so that both find one winner.
        refined = varied.rank(effort.replace(top=1, trials=0, exhaustive=False), cutoff, scope)
        if winners := varied.entries(refined):
            found = [*winners, *(entry for entry in found if entry.key != winners[0].key)]
            ranking, simulated = refined, max(simulated, refined.simulated)
            rankers.append(varied)
            break
        if (untried := refined.untried_bound) < np.inf:  # the work cap stopped it
            break
    bound = min(untried, ranking.untried_bound, found[0].score if found else np.inf)
    return Ranked(
        [entry.candidate(bound) for entry in found], considered, simulated, tuple(rankers)
    )


def leanest(recipe: RecipeJob, axes: Axes, threads: int | None) -> Candidate:
    ranker = Ranker(recipe, axes, recipe.catalog(axes).whole)
    effort = Effort(top=1, trials=0, threads=threads)
    (entry,) = ranker.entries(ranker.rank(effort, least_memory=True))
    return entry.candidate(entry.score)


def is_small(job: Job, axes: Axes, layouts: int) -> bool:
    """Then only bounds may rule out a variant."""
    return layouts <= 500 or (job.chain.layers <= 12 and axes.gpus <= 16)


def _scope(job: Job, axes: Axes, layouts: int) -> Scope:
    if is_small(job, axes, layouts):
        return _SMALL_JOB
    scope = _MEDIUM_JOB if axes.gpus <= 64 else _LARGE_JOB
    if _is_unequal(job):  # a first split is then further from the best
        return scope._replace(budget=4 * scope.budget, reach=1.15)
    return scope


def _is_unequal(job: Job) -> bool:
    return job.is_mixed or len(set(job.chain.layer_unit)) > 1


def _listed(recipe: RecipeJob, axes: Axes, effort: Effort, part: Part | None) -> tuple[Ranker, int]:
    """The settings to start from, and how many layouts there are in all."""
    if part:
        ranker = Ranker(recipe, axes, list_among(recipe.job, axes, part.settings))
        ranker.price_with_variants()
        return ranker, len(ranker.space)
    catalog = recipe.catalog(axes)
    if effort.exhaustive or effort.work_cap:  # what these time depends on what they are given
        return Ranker(recipe, axes, catalog.whole), catalog.layouts
    return Ranker.of(recipe, axes, catalog), catalog.layouts
