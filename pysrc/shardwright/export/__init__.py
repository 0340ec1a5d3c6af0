"""Saved plans: open them, compare them, and write them for other tools."""

from shardwright.export.comparison import PlanComparison, compare_plans
from shardwright.export.loading import Plan, PlanSource, as_plan, load_plan
from shardwright.export.result import Export
from shardwright.export.targets import FRAMEWORK_TARGETS, TARGETS, export_plan, target_name

__all__ = [
    "FRAMEWORK_TARGETS",
    "TARGETS",
    "Export",
    "Plan",
    "PlanComparison",
    "PlanSource",
    "as_plan",
    "compare_plans",
    "export_plan",
    "load_plan",
    "target_name",
]
