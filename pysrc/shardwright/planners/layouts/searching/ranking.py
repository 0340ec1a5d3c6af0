"""Has the core rank some settings of a recipe."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
from pydantic import Field

from shardwright.files.checked import Checked
from shardwright.files.cpus import usable_cpus
from shardwright.job.layout import Layout
from shardwright.kernels.arrays import Flags, Floats
from shardwright.kernels.pipeline import (
    COMPUTE_STEP_FIELDS,
    STATE_FIELDS,
    Outcomes,
    PipelineJob,
    Ranking,
)
from shardwright.planners.layouts.columns import FEWEST, Columns
from shardwright.planners.layouts.listing.catalog import IDENTITY, Catalog, Space
from shardwright.planners.layouts.listing.space import (
    Axes,
    list_expert_variants,
    list_variants,
    varies_experts,
    varies_sequence_parallel,
)
from shardwright.planners.layouts.pricing.tables import build_tables
from shardwright.planners.layouts.searching.recipes import RecipeJob
from shardwright.planners.layouts.searching.screen import Screen
from shardwright.planners.layouts.validity.gpu_orders import GpuOrders

TRIALS = 3
MAX_TOP = 1_000_000

_FEW_SETTINGS = 100

_Cutoffs: TypeAlias = Callable[[Columns], Floats]
"""The slowest step of interest, for each setting."""


class Effort(Checked):
    top: Annotated[int, Field(ge=1, le=MAX_TOP)] = 10
    exhaustive: bool = False
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    work_cap: Annotated[int, Field(ge=1, lt=2**62)] | None = None
    """Stop soon after timing this many layouts."""
    trials: int = TRIALS
    """With 0, nothing is put forward but the winner."""
    brief: bool = False
    """Keep each layout's first split, as refining it can take seconds."""

    @property
    def thread_count(self) -> int:
        return self.threads or usable_cpus()


class Candidate(NamedTuple):
    layout: Layout
    global_batch: int
    step_time_s: float
    peak_bytes: float
    lower_bound_s: float
    """On the step of any layout that fits, scaled to this one's batch."""

    @property
    def pace_s(self) -> float:
        return self.step_time_s / self.global_batch


class Scope(NamedTuple):
    """How far a search looks for a better variant or split than the leader's."""

    budget: int = 0
    """In replayed passes, as a count gives the same answer on every machine."""
    reach: float = np.inf
    """How many times slower than the leader a layout's first split may be."""
    slack: float = np.inf
    """The same for the bound on a setting that is also tried without sequence parallelism."""


PROOF = Scope(slack=1)
"""For settings that are listed both with sequence parallelism and without it."""
_FIRST_SPLITS = Scope()


class _Entry(NamedTuple):
    row: Mapping[str, Any]
    gpu_order: tuple[str, ...] | None
    split: tuple[int, ...]
    step_time_s: float
    peak_bytes: float
    weight: float

    @property
    def score(self) -> float:
        return self.step_time_s * self.weight

    @property
    def key(self) -> list[Any]:
        """The variants of a layout share this."""
        return [self.row[name] for name in (*IDENTITY, "schedule", "virtual_stages")]

    def candidate(self, least_score: float) -> Candidate:
        layout = Layout.from_row(self.row, self.split, self.gpu_order)
        batch = self.row["global_batch"]
        bound_s = least_score / self.weight
        return Candidate(layout, batch, self.step_time_s, self.peak_bytes, bound_s)


@dataclass(frozen=True, eq=False)
class Ranker:
    """Some settings of a recipe. They are priced when they are first searched."""

    recipe: RecipeJob
    axes: Axes
    space: Space
    screen: Screen | None = None
    covered_s: Any = np.inf
    """The screen holds back only settings that cannot meet this pace."""

    @classmethod
    def of(
        cls, recipe: RecipeJob, axes: Axes, catalog: Catalog, pace_s: Floats | None = None
    ) -> "Ranker":
        """Of a large catalog, only what could meet `pace_s`, or else the most promising."""
        if not Screen.suits(recipe.job, catalog):
            return cls(recipe, axes, catalog.whole)
        screen = Screen(recipe.job, catalog, recipe.priced)
        covered_s = next(screen.steps()) if pace_s is None else pace_s
        return cls(recipe, axes, screen.space(covered_s), screen, covered_s)

    @property
    def listed_settings(self) -> int:
        """With those that the screen holds back."""
        return int(self.screen.catalog.sizes.sum()) if self.screen else len(self.space.settings)

    def within(self, pace_s: float | Floats) -> "Ranker":
        """One that has every setting that could meet the pace."""
        if self.screen is None or np.all(pace_s <= self.covered_s):
            return self
        return replace(self, space=self.screen.space(pace_s), covered_s=pace_s)

    def widening(self, pace_s: float) -> Iterator[tuple["Ranker", float]]:
        """Ever wider ones, each with the pace that it covers, up to this one."""
        yield self, min(self.covered_s, pace_s)
        for step_s in self.screen.steps(pace_s) if self.screen and self.covered_s < pace_s else ():
            if step_s >= pace_s:
                yield self.within(pace_s), pace_s
                return
            if step_s > self.covered_s:
                yield self.within(step_s), step_s

    @cached_property
    def tables(self) -> PipelineJob:
        space, recipe = self.space, self.recipe
        ranges = (space.first_setting, space.end_setting)
        return build_tables(
            recipe.job, space.settings, space.pipelines, ranges, priced=recipe.priced
        ).under(recipe.most_bytes)

    def under(self, most_bytes: float) -> "Ranker":
        capped = replace(self, recipe=replace(self.recipe, most_bytes=most_bytes))
        vars(capped)["tables"] = self.tables.under(most_bytes)
        return capped

    def price_with_variants(self) -> None:
        """For a few settings, one call that prices their variants too costs less than two."""
        job, axes = self.recipe.job, self.axes
        if len(self.space.settings) <= _FEW_SETTINGS:
            vary = list_expert_variants if varies_experts(job, axes) else list_variants
            _ = Ranker(self.recipe, axes, vary(job, axes, self.space)).tables

    def rank(
        self,
        effort: Effort,
        cutoff: float = np.inf,
        scope: Scope = _FIRST_SPLITS,
        *,
        least_memory: bool = False,
    ) -> Ranking:
        identity = self.space.identity.astype(np.int32)
        return self.tables.search(
            weight=_weights(self.axes, self.space.settings),
            identity=identity,
            family=np.zeros_like(identity),
            top=effort.top,
            families=0,
            least_memory=least_memory,
            exhaustive=effort.exhaustive,
            cutoff=cutoff,
            budget=scope.budget,
            reach=scope.reach,
            work_cap=effort.work_cap or 2**62,
            threads=effort.thread_count,
        )

    def among(
        self, settings: Flags, effort: Effort, pace_s: float, *, roomy: bool = False
    ) -> "Timed | None":
        """The fastest first splits of these settings that take at most `pace_s` for each sample.

        With `roomy`, none is tight on memory.
        """
        if not len(kept := np.flatnonzero(settings)):
            return None
        if "tables" not in vars(self) and len(kept) < len(settings):  # the rest need no prices
            own = Ranker(self.recipe, self.axes, self.space.take(kept))
            return own.among(settings[kept], effort, pace_s, roomy=roomy)
        tables = (self._roomy_tables if roomy else self.tables).with_settings(kept)
        if not len(tables.pipelines):
            return None
        best = tables.search(
            weight=1 / self.space.settings.global_batch[kept],
            identity=self.space.identity[kept].astype(np.int32),
            family=np.zeros(len(kept), np.int32),
            top=effort.top,
            families=0,
            least_memory=False,
            exhaustive=False,
            cutoff=pace_s,
            needed=0,
            work_cap=effort.work_cap or 2**62,
            threads=effort.thread_count,
        ).best
        if not len(best):
            return None
        ranges = np.searchsorted(kept, [self.space.first_setting, self.space.end_setting])
        pipelines = np.flatnonzero(ranges[0] < ranges[1]).astype(np.int32)
        return Timed(
            self,
            replace(
                best, setting=kept[best.setting].astype(np.int32), pipeline=pipelines[best.pipeline]
            ),
        )

    @cached_property
    def _roomy_tables(self) -> PipelineJob:
        steps = self.tables.compute_steps.copy()
        limits = steps[:, COMPUTE_STEP_FIELDS.index("memory_limit")]
        for kind, own in enumerate(self.recipe.job.by_gpu):
            room, rows = own.room, self.tables.rows[:, kind, 0]
            careful = replace(room, recipe=room.recipe.replace(headroom=room.tight_share))
            limits[rows] = np.minimum(limits[rows], careful.allocation_limits(self.axes.gpus) - 1)
        return replace(self.tables, compute_steps=np.maximum(steps, 0))

    def varied(self, score: float, scope: Scope, effort: Effort) -> "Ranker | None":
        """The variants of the settings that could reach this score, with some variant and split."""
        job, axes = self.recipe.job, self.axes
        slack = scope.slack if varies_sequence_parallel(job, axes) else 1
        ranker = self.within(slack * score / max(axes.global_batch))
        leaders = ranker.leaders(lambda s: score / _weights(axes, s), scope, effort)
        if not len(leaders.settings):
            return None
        return Ranker(self.recipe, axes, list_variants(job, axes, leaders))

    def leaders(self, cutoffs: _Cutoffs, scope: Scope, effort: Effort) -> Space:
        """The settings of which some variant, with some split, could meet its cutoff."""
        job, axes, ranker = self.recipe.job, self.axes, self
        if varies_experts(job, axes):
            # A larger expert_tp also divides whole weights.
            leaders = self._hopeful(cutoffs, scope, effort, ["optimizer_state"])
            if not len(leaders.settings):
                return leaders
            ranker = Ranker(self.recipe, axes, list_expert_variants(job, axes, leaders))
        # Fewer shards hold no less state, but may need no traffic and no buffers.
        return ranker._hopeful(cutoffs, scope, effort, ["weights", "gradients", "optimizer_state"])

    def _hopeful(self, cutoffs: _Cutoffs, scope: Scope, effort: Effort, held: list[str]) -> Space:
        """The settings that could meet their cutoff, if their parameters cost only `held`."""
        cutoff = cutoffs(s := self.space.settings)
        if varies_sequence_parallel(self.recipe.job, self.axes):
            cutoff[s.sequence_parallel == 1] *= scope.slack
        state = self.tables.state * [name in held for name in STATE_FIELDS]
        hopeful = replace(self.tables, state=state)
        return self.space.take(hopeful.promising(cutoff, effort.thread_count, scope.reach))

    def entries(self, ranking: Ranking) -> list[_Entry]:
        return self.entries_at(ranking.best, list(range(len(ranking.best))))

    def entries_at(self, best: Outcomes, places: list[int]) -> list[_Entry]:
        weights = max(self.axes.global_batch) / self.space.settings.global_batch[best.setting]
        figures = np.column_stack([best.step_time, best.peak, weights])
        orders, entries = GpuOrders(self.recipe.job), []
        for at, own in zip(places, figures[places].tolist(), strict=True):
            row = self.space.row(best.pipeline[at], best.setting[at])
            if row["recompute_layers"] == FEWEST and best.recomputed[at] < max(best.split(at)):
                row = {**row, "recompute_layers": int(best.recomputed[at])}
            names = orders.names(row["pp"], row["gpu_order"])
            entries.append(_Entry(row, names, best.split(at), *own))
        return entries


@dataclass(frozen=True)
class Timed:
    """Some layouts of a ranker, fastest first, without a Python object for each."""

    ranker: Ranker
    outcomes: Outcomes

    @property
    def columns(self) -> Columns:
        space, found = self.ranker.space, self.outcomes
        shapes = space.pipelines.take(found.pipeline)
        own = {"schedule": shapes.schedule, "virtual_stages": shapes.virtual_stages}
        return replace(space.settings.take(found.setting), **own)

    def candidate(self, at: int) -> Candidate:
        """Its bound is left for the caller to give."""
        return self.ranker.entries_at(self.outcomes, [at])[0].candidate(0.0)


def _weights(axes: Axes, settings: Columns) -> Floats:
    return np.asarray(max(axes.global_batch) / settings.global_batch)
