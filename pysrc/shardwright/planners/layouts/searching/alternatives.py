"""The fastest layouts under falling limits on memory."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from shardwright.errors import InputError
from shardwright.files.display import GIB
from shardwright.job.job import Job
from shardwright.job.layout import Layout
from shardwright.planners.layouts.listing.space import Axes
from shardwright.planners.layouts.searching.ranking import Candidate, Effort, Ranker
from shardwright.planners.layouts.searching.recipes import RecipeJob
from shardwright.planners.layouts.searching.search_steps import rank
from shardwright.plans.plan import Alternative, Alternatives

_CAP_RATIO = 0.9
_LEADERS, _FOR_EACH_CAP = 30, 10
_WORST_SLOWDOWN = 2


def alternatives_to(chosen: Alternative, job: Job, axes: Axes) -> Alternatives:
    recipe = RecipeJob(job, catalogs={})
    leaders = _leaders(recipe, axes, _LEADERS)
    points = set(map(_point, leaders))
    points.update(_under_falling_caps(recipe, axes, points, _FOR_EACH_CAP, refines=True))
    frontier = unbeaten(points)
    return Alternatives(
        used="peak memory",
        unit="GiB",
        chosen=chosen,
        frontier=frontier,
        beaten=sorted(points.difference(frontier)),
        limit=_largest(job).room.allocation_limit_bytes / GIB,
        leaders=[_point(other)._replace(name=str(other.layout)) for other in leaders],
        origin="A plan does not keep the search that found it. These layouts were searched again, "
        "with this plan's batch and settings, and with no limits on their degrees.",
    )


def frontier_of(job: Job, axes: Axes, leaders: Sequence[Alternative]) -> list[Alternative]:
    """Quicker: only the frontier, of first splits. `leaders` are a search's, if there was one."""
    recipe = RecipeJob(job, catalogs={})
    leaders = leaders or list(map(_point, _leaders(recipe, axes, 1)))
    return unbeaten([*leaders, *_under_falling_caps(recipe, axes, leaders, 1, refines=False)])


def unbeaten(points: Iterable[Alternative]) -> list[Alternative]:
    """Those that no other beats in both figures, leanest first.

    >>> [p.use for p in unbeaten([Alternative(3, 1), Alternative(1, 4), Alternative(2, 5)])]
    [1, 3]
    """
    frontier: list[Alternative] = []
    for point in sorted(points):
        if not frontier or point.step_time_s < frontier[-1].step_time_s:
            frontier.append(point)
    return frontier


def _leaders(recipe: RecipeJob, axes: Axes, top: int) -> list[Candidate]:
    try:
        found = rank(recipe, axes, Effort(top=top, trials=0)).candidates
    except InputError:  # the plan may be one that no search would list
        return []
    return [each for each in found if each.step_time_s <= _WORST_SLOWDOWN * found[0].step_time_s]


def _under_falling_caps(
    recipe: RecipeJob, axes: Axes, leaders: Collection[Alternative], top: int, *, refines: bool
) -> list[Alternative]:
    """The best layouts under each cap. All caps share one set of tables, and split layers anew."""
    if not leaders:
        return []
    fastest = min(leaders, key=lambda point: point.step_time_s)
    slowest_s, effort = _WORST_SLOWDOWN * fastest.step_time_s, Effort(top=top, trials=0)
    pace_s = np.array([slowest_s / max(axes.global_batch)])
    ranker = Ranker.of(recipe, axes, recipe.catalog(axes), pace_s)
    points, cap = list[Alternative](), _CAP_RATIO * fastest.use * GIB
    while found := ranker.entries(ranker.under(cap).rank(effort, slowest_s)):
        points += [_point(entry.candidate(0.0)) for entry in found]
        if refines:
            points += map(_point, _leaders(replace(recipe, most_bytes=cap), axes, 1))
        cap = _CAP_RATIO * found[0].peak_bytes
    return points


def _point(found: Candidate) -> Alternative:
    return Alternative(found.peak_bytes / GIB, found.step_time_s, _degrees(found.layout))


def _largest(job: Job) -> Job:
    return max(job.by_gpu, key=lambda own: own.hardware.memory_gib)


def _degrees(layout: Layout) -> str:
    degrees = {"tp": layout.tp, "pp": layout.pp, "cp": layout.cp, "ep": layout.ep}
    parts = [f"{name} {degree}" for name, degree in degrees.items() if degree > 1]
    if layout.zero_stage > 1:
        parts.append(f"ZeRO {layout.zero_stage}")
    if layout.recompute_layers:
        parts.append(f"{layout.recompute_label} recomputed")
    elif layout.recompute != "none":
        parts.append(f"{layout.recompute} recompute")
    return ", ".join(parts) or f"dp {layout.dp}"
