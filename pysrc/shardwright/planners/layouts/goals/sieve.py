"""Times and bounds many points at once, from one set of tables."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import groupby
from typing import TypeAlias

import numpy as np

from shardwright.kernels.arrays import Floats
from shardwright.planners.layouts.columns import Columns
from shardwright.planners.layouts.goals.listings import FEW_SETTINGS, Listing, Listings
from shardwright.planners.layouts.goals.points import Point
from shardwright.planners.layouts.listing.space import Axes, list_variants
from shardwright.planners.layouts.searching.ranking import PROOF, Effort, Ranker
from shardwright.planners.layouts.searching.relief import relieved_places
from shardwright.planners.layouts.searching.switch_sets import SWITCHES, open_switches

Limit: TypeAlias = Callable[[Point, int], float]
"""The slowest pace of interest, at a point and with a recipe. It only falls; 0 is no interest."""

_POINTS_IN_A_SIEVE = 32
_POINTS_AT_A_TIME = 4
"""Between these, the limits fall."""
_NO_LIMIT_S = 1e100
"""The core's weights must be finite."""


class Sieve:
    """Some points of a track, with one recipe. Its tables are built when a limit needs them."""

    def __init__(
        self, points: list[Point], place: int, recipe: int, listings: Listings, effort: Effort
    ) -> None:
        self.points, self.recipe, self._listings, self._effort = points, recipe, listings, effort
        self._own = points[0].track.recipes.jobs[recipe]
        self._job = self._own.job
        self.turn = place, -len({*self._own.chosen} & {*SWITCHES})
        """For first splits. The most switches are likely to win, and so to lower the limits."""

    def paces(self, limit: Limit) -> Iterator[tuple[Point, float]]:
        """The points at which a first split meets the limit, each with the best such pace."""
        rest, count = self.points, _POINTS_AT_A_TIME
        while limits := self._limits(rest, limit):
            if self._exact is not None:
                yield from ((p, s) for p, s in self._exact.items() if s <= limits.get(p, 0))
                return
            some, rest = list(limits)[:count], list(limits)[count:]
            found = self._search({point: limits[point] for point in some}, limits)
            yield from found.items()
            count = _POINTS_AT_A_TIME if found else 2 * count

    def rivals(self, limit: Limit) -> Iterator[Point]:
        """The points at which the bounds allow some layout, variant and split to meet the limit."""
        rest, screened = self.points, dict[Point, float]()
        while limits := self._limits(rest, limit):
            if not limits.items() <= screened.items():
                rest, screened = self._survivors(limits), limits
            else:
                first, *rest = limits
                yield first

    def relieved_rivals(self, limit: Limit) -> Iterator[Point]:
        """The points at which a switch that these tables lack may meet the limit."""
        limits = self._limits(self.points, limit) if open_switches(self._job) else {}
        if not limits or (listing := self._listing) is None:
            return
        ranker = listing.ranker(self._own, paces := self._as_array(limits))
        places = listing.places_of(ranker.space.settings)
        found = relieved_places(ranker, places, paces, listing.count(paces), self._effort)
        yield from (self.points[place] for place in sorted(found))

    def _limits(self, points: list[Point], limit: Limit) -> dict[Point, float]:
        return {point: at for point in points if (at := limit(point, self.recipe))}

    @property
    def _listing(self) -> Listing | None:
        return self._listings.of(self._job, [(point.gpus, point.seq_len) for point in self.points])

    @cached_property
    def _exact(self) -> dict[Point, float] | None:
        """The best pace at each point that fits, if every variant can be timed outright."""
        if (listing := self._listing) and not listing.is_complete:
            return None
        return self._search(dict.fromkeys(self.points, _NO_LIMIT_S), {})

    def _search(
        self, limits: Mapping[Point, float], later: Mapping[Point, float]
    ) -> dict[Point, float]:
        """The points that come `later` are priced with these, if they have a limit already."""
        if (listing := self._listing) is None:
            return {}
        paces = self._as_array(limits)
        ahead = self._as_array({point: at for point, at in later.items() if at < np.inf})
        ranker = listing.ranker(self._own, np.maximum(paces, ahead))
        places = listing.places_of(ranker.space.settings)
        kept = np.flatnonzero((paces > 0)[places])
        if not len((tables := ranker.tables.with_settings(kept)).pipelines):
            return {}
        places, batch = places[kept], ranker.space.settings.global_batch[kept]
        # The core takes one cutoff, so each setting is weighed against its own.
        best = tables.search(
            weight=1 / (paces[places] * batch),
            cutoff=1.0,
            identity=places,
            family=places,
            top=1,
            families=len(limits),
            least_memory=False,
            exhaustive=False,
            work_cap=2**62,
            threads=self._effort.thread_count,
        ).best
        found = zip(places[best.setting], best.step_time / batch[best.setting], strict=True)
        return {self.points[place]: float(pace_s) for place, pace_s in found}

    def _survivors(self, limits: Mapping[Point, float]) -> list[Point]:
        if (exact := self._exact) is not None or (listing := self._listing) is None:
            return [p for p, at in limits.items() if exact and p in exact and exact[p] <= at]

        def cutoffs(s: Columns) -> Floats:
            return self._as_array(limits)[listing.places_of(s)] * s.global_batch

        job, axes = self._job, self._listings.axes
        ranker = listing.ranker(self._own, self._as_array(limits))
        leaders = ranker.leaders(cutoffs, PROOF, self._effort)
        if 0 < len(left := leaders.settings) <= FEW_SETTINGS:
            varied = Ranker(self._own, axes, list_variants(job, axes, leaders))
            s = varied.space.settings
            left = s.take(varied.tables.promising(cutoffs(s), self._effort.thread_count))
        return [self.points[place] for place in np.unique(listing.places_of(left))]

    def _as_array(self, limits: Mapping[Point, float]) -> Floats:
        return np.array([min(limits.get(point, 0.0), _NO_LIMIT_S) for point in self.points])


def sieves_of(points: list[Point], axes: Axes, effort: Effort) -> list[Sieve]:
    """The likely winners come first, so that the limits fall early."""
    chunks, listings = [], Listings(axes)
    for track, own in groupby(points, lambda point: point.track):
        ordered = sorted(own, key=_promise)
        size = _POINTS_IN_A_SIEVE * (1 if track.job.framework.rules.parallelism else 8)
        size = max(size // len(axes.global_batch), 1)
        chunks += [ordered[start : start + size] for start in range(0, len(ordered), size)]
    return [
        Sieve(chunk, place, recipe, listings, effort)
        for place, chunk in enumerate(sorted(chunks, key=lambda chunk: _promise(chunk[0])))
        for recipe in range(len(chunk[0].track.recipes.jobs))
    ]


def _promise(point: Point) -> tuple[float, ...]:
    """Its score at the GPUs' peak rate. Of equals, fewer GPUs and shorter sequences come nearer."""
    at_peak = point.seq_len / point.gpus / point.track.job.hardware.bf16_tflops
    return point.tier, float(f"{point.weight * at_peak:.4g}"), point.seq_len, point.gpus
