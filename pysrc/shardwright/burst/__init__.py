"""The burst planner: how many GPUs each layer gets, and which."""

from shardwright.burst.frontier import FrontierPoint
from shardwright.burst.planner import (
    Baseline,
    burst_plan_from_dict,
    load_burst_plan,
    plan_burst,
)
from shardwright.burst.result import BURST_KIND, BurstPlan
from shardwright.burst.schedule import PlannedLayer
from shardwright.burst.splits import Split

__all__ = [
    "BURST_KIND",
    "Baseline",
    "BurstPlan",
    "FrontierPoint",
    "PlannedLayer",
    "Split",
    "burst_plan_from_dict",
    "load_burst_plan",
    "plan_burst",
]
