"""The choices that a goal ranks: a method, a cluster and a length."""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple, TypeAlias

import numpy as np

from shardwright.job.job import Job
from shardwright.planners.layouts.goals.survey import Survey
from shardwright.planners.layouts.searching.recipes import Recipes
from shardwright.plans.figures import derived_figures

Score: TypeAlias = tuple[float, float]
"""Less is better. The time counts only between points of one tier."""

NO_BAR: Score = (math.inf, math.inf)

_FREE = 1e-30
"""Stands for a price of 0, so that free GPUs still rank by their hours."""


@dataclass(frozen=True, eq=False)
class Track:
    """One method on one kind of GPU."""

    job: Job
    recipes: Recipes
    kind: str
    counts: tuple[int, ...]

    @property
    def method(self) -> str:
        return self.job.recipe.method


class Point(NamedTuple):
    """A plan's *pace* is its step time for each sample of the batch."""

    number: int
    """The earlier point wins a tie."""
    track: Track
    gpus: int
    seq_len: int
    tier: int
    weight: float
    slowest_pace_s: float
    """That meets the deadline."""

    def score(self, pace_s: float) -> Score:
        return self.tier, self.weight * pace_s

    def pace_to_meet(self, bar: Score) -> float:
        if self.tier > bar[0]:
            return 0.0
        return min(bar[1] / self.weight if self.tier == bar[0] else math.inf, self.slowest_pace_s)


def points_of(tracks: list[Track], survey: Survey) -> list[Point]:
    points: list[Point] = []
    for track in tracks:
        price = track.job.recipe.gpu_hour_price
        gpus, seq_len = (np.ravel(each) for each in np.meshgrid(track.counts, survey.seq_lens or 1))
        size = SimpleNamespace(gpus=gpus, global_batch=1, seq_len=seq_len)
        at_unit_pace = derived_figures(track.job, size, 1.0, 0.0)
        weight = 1 / at_unit_pace["tokens_per_s_per_gpu"]
        weight *= (
            (1 if price is None else price or _FREE) if survey.goal == "cheapest" else 1 / gpus
        )
        tier = {"fewest-gpus": gpus, "longest-context": -seq_len}.get(survey.goal, 0 * gpus)
        slowest = (survey.deadline_days or math.inf) / at_unit_pace.get("days", np.ones(len(gpus)))
        columns = (each.tolist() for each in (gpus, seq_len, tier, weight, slowest))
        rows = enumerate(zip(*columns, strict=True), len(points))
        points += [Point(number, track, *row) for number, row in rows]
    return points
