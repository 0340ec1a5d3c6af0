"""The layout planner: data, tensor, pipeline, context and expert degrees for a transformer."""

from shardwright.layouts.layout import Layout
from shardwright.layouts.many import simulate_many
from shardwright.layouts.planning import plan
from shardwright.layouts.prediction import KIND, LayoutPlan
from shardwright.layouts.search import LayoutSearch
from shardwright.layouts.simulation import plan_from_body, simulate

__all__ = [
    "KIND",
    "Layout",
    "LayoutPlan",
    "LayoutSearch",
    "plan",
    "plan_from_body",
    "simulate",
    "simulate_many",
]
