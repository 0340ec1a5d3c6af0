"""One point of a search, as rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from shardwright.files.frames import Fields
from shardwright.job.edits import with_edits
from shardwright.job.job import Job
from shardwright.planners.burst import plan_burst
from shardwright.planners.layouts.plan_rows import OF_A_PLAN, Row, attributes, plan_row
from shardwright.planners.layouts.ranking import Effort
from shardwright.planners.layouts.recipes import Recipes, recipes_of
from shardwright.planners.layouts.search import search_recipes
from shardwright.planners.layouts.space import Axes
from shardwright.planners.sharding import plan_sharding

Search: TypeAlias = Callable[[Row, int], list[Row]]
"""The best rows of one point, up to a number."""

_PROOF: Fields = {"optimal": bool, "gap": float}
_EFFORT: Fields = {**_PROOF, "layouts_considered": int, "layouts_simulated": int}

PLAN_FIELDS: Fields = {**OF_A_PLAN, **_EFFORT}
_BURST: Fields = {
    **dict.fromkeys(("step_time_s", "lower_bound_s", "data_parallel_s", "speedup"), float),
    **dict.fromkeys(("gpu_seconds", "free_gpu_seconds", "peak_memory_gib"), float),
    "verdict": str,
    **_PROOF,
}
BURST_FIELDS: Fields = {**_BURST, "highest_amplification": float}
_SHARDING: Fields = {
    "micro_batch": int,
    "shard_group": int,
    "step_time_s": float,
    "lower_bound_s": float,
    **_PROOF,
    "peak_memory_gib": float,
    "verdict": str,
}
SHARD_FIELDS: Fields = {**_SHARDING, "best_uniform_s": float}


LIMITS = (*Axes.model_fields, "exhaustive", "work_cap")
"""The inputs of a layout search that are no part of its job."""
NOT_RULED = (
    *("network_gbps", "node_network_gbps", "latency_us", "memory_gib"),
    *("nvlink_gb_per_s", "hbm_gb_per_s", "bf16_tflops"),
)
"""Those of its job that no rule for layouts reads."""


class LayoutSearches:
    """Points of one job share their prices. Those that differ only in NOT_RULED share lists."""

    def __init__(self) -> None:
        self._recipes: list[tuple[Row, Recipes]] = []

    def __call__(self, point: Row, top: int) -> list[Row]:
        limits = {name: point.pop(name) for name in LIMITS if name in point}
        work = {name: limits.pop(name) for name in Effort.model_fields if name in limits}
        recipes, effort = self._recipes_at(point), Effort(top=top, threads=1, trials=0, **work)
        found = search_recipes(recipes, Axes(**limits), effort, None)
        shared = attributes(found, _EFFORT) | {"notes": " ".join(found.notes)}
        return [plan_row(plan) | shared for plan in found.plans]

    def _recipes_at(self, point: Row) -> Recipes:
        catalogs = {}
        for other, recipes in self._recipes:
            if other == point:
                return recipes
            if _ruled(other) == _ruled(point):
                catalogs = {own.job.recipe: own.catalogs for own in recipes.jobs}
        model, keywords = with_edits(point)
        jobs, notes = recipes_of(Job.of(model, **keywords))
        jobs = [replace(own, catalogs=catalogs.get(own.job.recipe, {})) for own in jobs]
        self._recipes.append((point, Recipes(jobs, notes)))
        return Recipes(jobs, notes)


def _ruled(point: Row) -> Row:
    return {name: value for name, value in point.items() if name not in NOT_RULED}


def burst_rows(point: Row, _top: int) -> list[Row]:
    graph, keywords = with_edits(point, "graph")
    plan = plan_burst(graph, **keywords)
    return [
        attributes(plan, _BURST)
        | {"highest_amplification": plan.amplification, "notes": " ".join(plan.notes)}
    ]


def shard_rows(point: Row, _top: int) -> list[Row]:
    model, keywords = with_edits(point)
    plan = plan_sharding(model, **keywords)
    uniform_s = [baseline.step_time_s for baseline in plan.baselines if baseline.fits]
    return [
        attributes(plan, _SHARDING)
        | {"notes": " ".join(plan.notes)}
        | {"best_uniform_s": min(uniform_s, default=None)}
    ]
