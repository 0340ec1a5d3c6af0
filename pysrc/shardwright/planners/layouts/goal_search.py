"""The search over several methods, clusters and lengths, as a `LayoutSearch`."""

import time
from dataclasses import replace

from shardwright.errors import NothingFitsError, NoValidLayoutError
from shardwright.files.display import format_duration
from shardwright.planners.layouts import search_text
from shardwright.planners.layouts.goals.contest import Contest
from shardwright.planners.layouts.goals.points import Track, points_of
from shardwright.planners.layouts.goals.standings import Entry
from shardwright.planners.layouts.goals.survey import Survey
from shardwright.planners.layouts.listing.space import Axes
from shardwright.planners.layouts.prediction import LayoutPlan
from shardwright.planners.layouts.search import (
    LayoutSearch,
    fullness,
    merged,
    nearest_miss,
    search_recipes,
)
from shardwright.planners.layouts.searching.ranking import Effort


class TooLateError(NothingFitsError):
    """Some plan fits, but none meets the deadline."""


def search_points(tracks: list[Track], survey: Survey, axes: Axes, effort: Effort) -> LayoutSearch:
    """One plan for each of the best points. `axes` gives all but the GPU count and the length."""
    began, contest = time.perf_counter(), Contest(points_of(tracks, survey), axes, effort)
    if not (entries := contest.run()):
        raise _why_none(tracks, survey, axes, effort)

    winner = entries[0]
    recipes, axes = winner.point.track.recipes, _at(axes, winner)
    recipe = recipes.jobs[winner.recipe]
    (tier, score), error = winner.order[0], recipe.job.time_error
    plans = [
        replace(
            _plan_of(entry, contest, axes),
            ties_with_winner=entry.order[0] <= (tier, score * (1 + error)),
        )
        for entry in entries
    ]

    left_out = dict(survey.left_out)
    for name in contest.standings.without_entry(tracks):
        own = [track for track in tracks if name in (track.method, track.kind)]
        left_out[name] = str(_why_none(own, survey, axes, effort))

    searches = [ranked for each in contest.searched.values() for ranked in each.values()]
    at_winner = search_recipes(recipes, axes, effort.replace(top=1), survey.deadline_days)
    return replace(
        at_winner,
        plans=tuple(plans),
        layouts_considered=sum(ranked.considered for ranked in searches),
        layouts_simulated=sum(ranked.simulated for ranked in searches),
        survey=survey.replace(left_out=tuple(left_out.items())),
        search_s=time.perf_counter() - began,
    )


def too_late(fastest: LayoutPlan, survey: Survey) -> TooLateError:
    over = format_duration(((fastest.days or 0) - (survey.deadline_days or 0)) * 86_400)
    return TooLateError(
        f"no plan finishes within {survey.deadline}. The nearest is {over} late: "
        f"{search_text.outline(fastest)}, with {fastest.caption}.",
        fastest,
    )


def _why_none(
    tracks: list[Track], survey: Survey, axes: Axes, effort: Effort
) -> NothingFitsError | NoValidLayoutError:
    """For tracks of which no point has a plan."""
    if survey.deadline_days:
        points = points_of(tracks, survey.replace(goal="fastest", deadline_days=None))
        contest = Contest(points, axes, effort.replace(top=1))
        for fastest in contest.run()[:1]:
            return too_late(_plan_of(fastest, contest, axes), survey)

    misses, errors = [], []
    for track in tracks:
        # The most GPUs and the shortest sequence, among the points that have a valid layout.
        for point in sorted(points_of([track], survey), key=lambda p: (-p.gpus, p.seq_len)):
            own = axes.replace(gpus=point.gpus, seq_len=point.seq_len)
            try:
                misses.append(nearest_miss(track.recipes.jobs, own, effort.threads))
                break
            except NoValidLayoutError as error:
                errors.append(error)
    if not misses:
        return errors[0]
    nearest = min(misses, key=fullness)
    where = f", {search_text.point_title(nearest)},"
    return NothingFitsError(search_text.shortfall(nearest, where), nearest)


def _at(axes: Axes, entry: Entry) -> Axes:
    return axes.replace(gpus=entry.point.gpus, seq_len=entry.point.seq_len)


def _plan_of(entry: Entry, contest: Contest, axes: Axes) -> LayoutPlan:
    return merged(contest.rankings(entry.point), _at(axes, entry), most=1)[0]
