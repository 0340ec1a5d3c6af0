"""From a typed job to its plans. The last few are kept, as every view asks about the same one."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwright.checking.pricing import price_launch
from shardwright.checking.result import LaunchCheck
from shardwright.errors import InputError, NothingFitsError
from shardwright.explorer.question import Picked, TypedJob, blaming
from shardwright.files.cache import Cache
from shardwright.files.sandbox import only_these_files
from shardwright.files.text import read_json
from shardwright.models.model import Model
from shardwright.models.transformer import Transformer, load_model
from shardwright.models.transformer.loading import from_config
from shardwright.planners import layouts
from shardwright.planners.layouts.goal_search import TooLateError
from shardwright.planners.layouts.goals.clusters import read_clusters
from shardwright.planners.layouts.prediction import LayoutPlan
from shardwright.planners.layouts.search import LayoutSearch

_NEEDED = {"plan": ("model", "gpu", "global_batch", "seq_len"), "check": ("gpu",)}


@dataclass(frozen=True, kw_only=True)
class Solution:
    plans: tuple[LayoutPlan, ...]
    """The rows of the ranking."""
    first: int = 0
    """The one that is shown unless another is picked."""
    search: LayoutSearch | None = None
    check: LaunchCheck | None = None
    shortfall: str = ""
    """Why nothing fits. The only plan is then the nearest miss."""
    is_late: bool = False
    """That miss is of the deadline."""

    def row_of(self, pick: int | None) -> int:
        return self.first if pick is None or pick >= len(self.plans) else pick

    def verdict(self, plan: LayoutPlan) -> str:
        """The library's, but never plain `tight` or `fits` for what it doubts or turned down."""
        if not plan.fits:
            return "unlikely_to_fit" if plan.verdict == "tight" else plan.verdict
        if self.shortfall and plan is self.plans[0]:
            return "too_slow" if self.is_late else "too_tight"
        return "may_not_fit" if self.check and self.check.lower_bound else plan.verdict


_SOLVED: Cache[Solution] = Cache(4)


def solve(job: TypedJob) -> Solution:
    return _SOLVED.get(repr(job), lambda: _solution(job))


def picked_plan(picked: Picked) -> LayoutPlan:
    solution = solve(picked.job)
    return solution.plans[solution.row_of(picked.pick)]


def _solution(job: TypedJob) -> Solution:
    keywords = job.keywords()
    for name in _NEEDED[job.mode]:
        if name not in keywords:
            with blaming(name):
                raise InputError(f"{name} is missing; give one.")
    with only_these_files(job.files):
        with blaming("gpu"):
            read_clusters(keywords["gpu"])
        for name in ("model", "teacher"):
            if name in keywords:
                with blaming(name):
                    keywords[name] = _model(keywords[name], job)
        return _searched(keywords) if job.mode == "plan" else _checked(job, keywords)


def _model(name: str, job: TypedJob) -> Transformer | Model:
    """By its reader alone. Capturing one that has none would run its code."""
    if name in job.files and Path(name).suffix.lower() == ".json":
        return from_config(read_json(name), Path(name).stem, name)
    return load_model(name)


def _searched(keywords: dict[str, Any]) -> Solution:
    try:
        found = layouts.plan(**keywords)
    except NothingFitsError as error:
        is_late = isinstance(error, TooLateError)
        return Solution(plans=(error.nearest,), shortfall=str(error), is_late=is_late)
    plans = _each_once([*found.plans, found.recommended, found.conventional])
    return Solution(plans=plans, first=plans.index(found.recommended), search=found)


def _checked(job: TypedJob, keywords: dict[str, Any]) -> Solution:
    with blaming("files"):
        if not job.launch_files:
            raise InputError("there is no launch yet. Paste its script or config, or drop them.")
    found = LaunchCheck.of(price_launch(job.launch_files, keywords))
    others = (each.plan for each in (*found.suggestions, *found.learning_changes))
    return Solution(plans=_each_once([found.plan, *others]), check=found)


def _each_once(plans: Iterable[LayoutPlan | None]) -> tuple[LayoutPlan, ...]:
    distinct: list[LayoutPlan] = []
    for plan in plans:
        if plan is not None and plan not in distinct:
            distinct.append(plan)
    return tuple(distinct)
