"""Finds the best points for a goal, and searches in full only those that may win."""

from contextlib import suppress
from math import inf

from shardwright.errors import NoValidLayoutError
from shardwright.planners.layouts.goals.points import Point
from shardwright.planners.layouts.goals.sieve import sieves_of
from shardwright.planners.layouts.goals.standings import Entry, Standings
from shardwright.planners.layouts.listing.space import Axes
from shardwright.planners.layouts.searching.ranking import Effort
from shardwright.planners.layouts.searching.recipes import RecipeJob
from shardwright.planners.layouts.searching.relief import changes, leading_pace_s, with_relief
from shardwright.planners.layouts.searching.search_steps import Ranked, rank


class Contest:
    """Each method's winner is the one that a full search of every point and recipe gives."""

    def __init__(self, points: list[Point], axes: Axes, effort: Effort) -> None:
        self._axes, self._effort = axes, effort
        self._sieves, self.standings = sieves_of(points, axes, effort), Standings(effort.top)
        self.searched: dict[Point, dict[int, Ranked]] = {}
        """For each recipe, by its number."""
        self._relieved: dict[Point, list[tuple[RecipeJob, Ranked]]] = {}

    def run(self) -> list[Entry]:
        """First splits pick the points to show. The rest are ruled out by bounds, or tried."""
        if self._effort.exhaustive:
            for sieve in self._sieves:
                for point in sieve.points:
                    self._search(point, sieve.recipe)
            return self.standings.shown()

        first_splits = Standings(self._effort.top)
        for sieve in sorted(self._sieves, key=lambda sieve: sieve.turn):
            for point, pace_s in sieve.paces(first_splits.to_be_shown):
                first_splits.enter(Entry(point, sieve.recipe, pace_s))
        for entry in first_splits.shown():
            self._search(entry.point, entry.recipe)
        for sieve in self._sieves:
            for point in sieve.rivals(self._limit):
                self._search(point, sieve.recipe)
            for point in sieve.relieved_rivals(self._limit):
                self._search(point, sieve.recipe)
        return self.standings.shown()

    def rankings(self, point: Point) -> list[tuple[RecipeJob, Ranked]]:
        recipes, searched = point.track.recipes.jobs, self.searched[point]
        plain = [(recipes[number], searched[number]) for number in sorted(searched)]
        return sorted([*plain, *self._relieved[point]], key=lambda each: changes(each[0]))

    def _limit(self, point: Point, recipe: int) -> float:
        is_done = recipe in self.searched.get(point, ())
        return 0.0 if is_done else self.standings.to_win(point, recipe)

    def _search(self, point: Point, recipe: int) -> None:
        axes = self._axes.replace(gpus=point.gpus, seq_len=point.seq_len)
        own, effort = point.track.recipes.jobs[recipe], self._effort.replace(top=1, trials=0)
        limit = inf if effort.exhaustive else self.standings.to_be_shown(point, recipe) or inf
        with suppress(NoValidLayoutError):
            found = with_relief([(own, rank(own, axes, effort, None, limit))], axes, effort, limit)
            plain, *relieved = ((each, ranked._replace(rankers=())) for each, ranked in found)
            self.searched.setdefault(point, {})[recipe] = plain[1]
            self._relieved.setdefault(point, []).extend(relieved)
            if plain[1].candidates:
                self.standings.enter(Entry(point, recipe, leading_pace_s(found)))
