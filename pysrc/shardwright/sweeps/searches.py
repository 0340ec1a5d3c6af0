"""One point of a search, as rows."""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from shardwright.errors import InputError
from shardwright.files.frames import Fields
from shardwright.job.edits import with_edits
from shardwright.job.job import Job
from shardwright.job.layout import JobSize
from shardwright.job.settings import Recipe
from shardwright.planners.burst import plan_burst
from shardwright.planners.layouts.listing.catalog import Catalog
from shardwright.planners.layouts.listing.space import Axes
from shardwright.planners.layouts.plan_rows import OF_A_PLAN, Row, attributes, plan_row
from shardwright.planners.layouts.search import search_recipes
from shardwright.planners.layouts.searching.outlook import Outlook
from shardwright.planners.layouts.searching.ranking import Effort
from shardwright.planners.layouts.searching.recipes import Recipes, recipes_of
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


_SIZES, _WORK = tuple(JobSize.model_fields), ("exhaustive", "work_cap")
LIMITS = (*Axes.model_fields, *_WORK)
"""The inputs of a layout search that are no part of its job."""
NOT_RULED = (
    *("network_gbps", "node_network_gbps", "latency_us", "memory_gib"),
    *("nvlink_gb_per_s", "hbm_gb_per_s", "bf16_tflops"),
)
"""Those of its job that no rule for layouts reads."""


@dataclass
class _Lists:
    """What the recipes with one set of rules share."""

    outlook: Outlook | None
    catalogs: dict[Axes, Catalog] = field(default_factory=dict)


class LayoutSearches:
    """Points of one job share their prices. Those that differ only in NOT_RULED share lists."""

    def __init__(self, coming: Sequence[Row] = ()) -> None:
        self._coming = [_parted(point) for point in coming]
        self._recipes: list[tuple[Row, Recipes, dict[Recipe, _Lists]]] = []

    def __call__(self, point: Row, top: int) -> list[Row]:
        of_job, limits, work = _parted(point)
        recipes, effort = self._recipes_at(of_job), Effort(top=top, threads=1, trials=0, **work)
        found = search_recipes(recipes, Axes(**limits), effort, None)
        shared = attributes(found, _EFFORT) | {"notes": " ".join(found.notes)}
        return [plan_row(plan) | shared for plan in found.plans]

    def _recipes_at(self, of_job: Row) -> Recipes:
        lists: dict[Recipe, _Lists] = {}
        for other, recipes, own_lists in self._recipes:
            if other == of_job:
                return recipes
            if _without(other, NOT_RULED) == _without(of_job, NOT_RULED):
                lists = own_lists
        model, keywords = with_edits(of_job)
        jobs, notes = recipes_of(Job.of(model, **keywords))
        for place, own in enumerate(jobs):
            if own.job.recipe not in lists:
                lists[own.job.recipe] = _Lists(self._outlook(own.job, of_job))
            shared = lists[own.job.recipe]
            jobs[place] = replace(own, catalogs=shared.catalogs)
            if shared.outlook:
                with suppress(InputError):  # the point that needs such a row will say so
                    shared.outlook.price(own)
        self._recipes.append((of_job, Recipes(jobs, notes), lists))
        return Recipes(jobs, notes)

    def _outlook(self, job: Job, of_job: Row) -> Outlook | None:
        own = [limits for other, limits, _ in self._coming if other == of_job]
        alike = (each for each in own if _without(each, _SIZES) == _without(own[0], _SIZES))
        with suppress(InputError):
            return Outlook.of(job, [Axes(**limits) for limits in alike])
        return None


def _parted(point: Row) -> tuple[Row, Row, Row]:
    """The keywords of its job, its axes and its effort."""
    limits = {name: point[name] for name in Axes.model_fields if name in point}
    return _without(point, LIMITS), limits, {name: point[name] for name in _WORK if name in point}


def _without(point: Row, names: Container[str]) -> Row:
    return {name: value for name, value in point.items() if name not in names}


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
