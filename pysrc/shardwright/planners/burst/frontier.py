"""Step time against GPU-time, as the amplification limit loosens."""

from dataclasses import dataclass

import numpy as np

from shardwright.errors import NothingFitsError
from shardwright.planners.burst.accounting import Accounting
from shardwright.planners.burst.job import BurstJob
from shardwright.planners.burst.overlap.search import LIMITS
from shardwright.planners.burst.schedule import highest_amplification

_LIMITS_TRIED = 16


@dataclass(frozen=True, kw_only=True, slots=True)
class FrontierPoint:
    amplification: float
    """The limit that gives this plan."""
    step_time_s: float
    lower_bound_s: float
    gpu_seconds: float


def find_frontier(job: BurstJob) -> tuple[FrontierPoint, ...]:
    """The plans that no other beats in both step time and GPU-time, slowest first."""
    points = []
    for limit in _limits_to_try(job):
        try:
            plan = Accounting(job.changed(amplification=limit)).search()
        except NothingFitsError:
            continue
        points.append(
            FrontierPoint(
                amplification=limit,
                step_time_s=plan.step_time_s,
                lower_bound_s=plan.lower_bound_s,
                gpu_seconds=plan.gpu_seconds,
            )
        )
    frontier: list[FrontierPoint] = []
    for point in sorted(points, key=lambda point: (point.gpu_seconds, point.step_time_s)):
        if not frontier or point.step_time_s < frontier[-1].step_time_s:
            frontier.append(point)
    return tuple(frontier)


def _limits_to_try(job: BurstJob) -> list[float]:
    """The job's own, and a geometric series from 1 to the last that binds."""
    unlimited = Accounting(job.changed(amplification=None))
    fastest = unlimited.price(unlimited.search().placement)
    series = np.geomspace(1, highest_amplification(fastest.layers), _LIMITS_TRIED)
    series = np.ceil(series * 100) / 100
    if job.overlaps:  # its search takes a limit as the rung below
        series = LIMITS[LIMITS.searchsorted(series)]
    return sorted({job.limits.amplification or 1.0, *series[np.isfinite(series)].tolist()})
