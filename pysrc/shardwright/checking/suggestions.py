"""What to change in a launch. Each suggestion is priced, valid, and in the tool's own words."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

from shardwright.checking.changes import (
    Change,
    layout_changes,
    learning_changes,
    narrowing_stages,
    recipe_changes,
    setting_of,
)
from shardwright.errors import InputError, NothingFitsError
from shardwright.frameworks.reading.reading import Edits
from shardwright.job.job import Job
from shardwright.planners.layouts.advice import other_hardware
from shardwright.planners.layouts.listing.space import Axes
from shardwright.planners.layouts.prediction import LayoutPlan
from shardwright.planners.layouts.search import fullness, search
from shardwright.planners.layouts.searching.ranking import Effort
from shardwright.planners.layouts.searching.recipes import FRAMEWORK_LISTS, Choices
from shardwright.planners.layouts.searching.switch_sets import SWITCHES
from shardwright.planners.layouts.simulation import simulate, simulate_despite_rules

MOST_SHOWN = 5
LEAST_GAIN = 0.01
"""A smaller one is not worth an edit."""

_MOST_LAYOUTS = 2000
_OVERLAPS = ("dp_overlap", "param_gather_overlap", "pp_overlap", "tp_overlap")
_AFTER_FAILURE = 0.1
"""Assumed: the share of a GPU to free after a run failed, as a log does not say what it lacked."""


class Suggestion(NamedTuple):
    """A change to a launch, with what it would gain."""

    change: Change
    """Keywords of `simulate` or `check`."""
    edits: tuple[str, ...]
    """The same in the launch's own syntax."""
    plan: LayoutPlan
    gain: float
    """In tokens a second, as a share of the launch's own."""
    step_time_s: float
    """The plan's or, where `is_scaled`, what the gain makes of the launch's."""
    is_scaled: bool = False
    """A calibration covers only one of the two plans, so the gain is found without it."""
    narrows_gradients: bool = False
    """It reduces them in 16 bits, where the launch does so in fp32."""

    def to_dict(self) -> dict[str, Any]:
        figures = ("fits", "verdict", "peak_memory_gib", "free_memory_gib", "host_memory_gib")
        return {
            "change": {k: list(v) if isinstance(v, tuple) else v for k, v in self.change.items()},
            "edits": list(self.edits),
            "gain": self.gain,
            "step_time_s": self.step_time_s,
            "is_scaled": self.is_scaled,
            **{name: getattr(self.plan, name) for name in figures},
        }


class Advice(NamedTuple):
    smallest: tuple[Suggestion, ...]
    """Of one setting each or, if no one setting makes the job run, of the fewest found."""
    best: Suggestion | None
    """Left out unless it beats those."""
    learning: tuple[Suggestion, ...]
    hardware: tuple[str, ...]
    """Only if no change of the launch makes it fit."""


def advise(
    plan: LayoutPlan, edits: Edits, *, ran_out: bool = False, is_fragmented: bool = False
) -> Advice:
    """The two flags say what happened to a run of this plan, whatever was predicted."""
    adviser = _Adviser(plan, edits, ran_out)
    of_recipe = adviser.priced(recipe_changes(plan))
    of_layout = adviser.priced(layout_changes(plan, is_short=adviser.is_short))
    singles = [each for each in (*of_layout, *of_recipe) if not _narrows(each.plan, plan)]
    smallest = adviser.best_of_each(singles)
    if not smallest and adviser.is_short:
        smallest = adviser.best_of_each(adviser.combined(singles))
    best = adviser.best_overall(of_recipe)
    narrowed = [each for each in of_layout if _narrows(each.plan, plan)]
    if best and best.narrows_gradients:
        winner, best = best, adviser.best_overall(of_recipe, keeps_gradients=True)
        if not (best and _is_as_good(best.plan, winner.plan)):
            narrowed.append(_Priced(winner.change, winner.plan))
    if best and any(_is_as_good(each.plan, best.plan) for each in smallest):
        best = None
    altered = adviser.priced(learning_changes(plan, is_short=adviser.is_short))
    learning = adviser.best_of_each([*altered, *narrowed])
    if is_fragmented and not plan.job.recipe.expandable_segments:
        smallest = adviser.with_segments_first(smallest, best)
        best = None if best and best.change in [each.change for each in smallest] else best
    hardware: Iterable[str] = ()
    if not (plan.fits or smallest or best):
        hardware = other_hardware(_opened(plan.job, ()), _axes(plan), (), adviser.nearest)
        learning = learning or adviser.best_of_each(adviser.made_to_fit(altered))
    return Advice(smallest, best, learning, tuple(hardware))


class _Priced(NamedTuple):
    change: Change
    plan: LayoutPlan


class _Adviser:
    def __init__(self, plan: LayoutPlan, edits: Edits, ran_out: bool) -> None:
        self._plan, self._edits = plan, cache(partial(edits, plan))
        self.is_short = ran_out or not plan.fits
        self._runs = not self.is_short and not plan.broken_rules(plan.framework)
        self._least_free = 0.0
        if ran_out:
            self._least_free = max(_free_share(plan), 0) + _AFTER_FAILURE
        self.nearest = plan
        """Of the plans that do not fit, the one that came closest."""

    def priced(self, changes: Iterable[Change]) -> list[_Priced]:
        found = []
        for change in changes:
            with suppress(InputError):
                found.append(_Priced(change, simulate(self._plan, **change)))
        return found

    def best_of_each(self, candidates: Iterable[_Priced]) -> tuple[Suggestion, ...]:
        """For each setting its best value, best first. Room matters most to a job that failed."""

        def rank(each: _Priced) -> tuple[bool, float]:
            return self.is_short and not self._is_roomy(each.plan), -_gain(each.plan, self._plan)

        helping = sorted(filter(self._helps, candidates), key=rank)
        found: dict[Any, Suggestion] = {}
        for each in helping:
            setting = "zero_stage" if _narrows(each.plan, self._plan) else setting_of(each.change)
            name = setting, each.change.get("method")
            if len(found) == MOST_SHOWN or name in found:
                continue
            # Adapters go to bf16 only where the tool gives no choice.
            parts = (other for other in helping if other.change.items() < each.change.items())
            is_needless = "method" in each.change and any(map(self._worded, parts))
            if not is_needless and (worded := self._worded(each)):
                found[name] = worded
        return tuple(found.values())

    def combined(self, singles: Sequence[_Priced]) -> list[_Priced]:
        """Adds the changes that free most memory until the job fits, then drops the needless."""
        taken = _Priced({}, self._plan)
        savers = [each for each in singles if _is_leaner(each.plan, self._plan)]
        for saver in sorted(savers, key=lambda each: -each.plan.free_memory_gib):
            if not self._is_roomy(taken.plan) and saver.change.keys().isdisjoint(taken.change):
                for each in self.priced([taken.change | saver.change]):
                    if _is_leaner(each.plan, taken.plan) and self._worded(each):
                        taken = each
        if not self._fits(taken.plan):
            return []
        is_enough = self._is_roomy if self._is_roomy(taken.plan) else self._fits
        for name in reversed(taken.change):
            for each in self.priced([_without(taken.change, name)]):
                if is_enough(each.plan) and self._worded(each):
                    taken = each
        return [taken]

    def with_segments_first(
        self, smallest: Sequence[Suggestion], best: Suggestion | None
    ) -> tuple[Suggestion, ...]:
        """They win back what the log shows as lost, which is more than any prediction has."""
        starts = ({}, *(each.change for each in (*smallest, *filter(None, [best]))))
        for start in starts:
            for each in self.priced([start | {"expandable_segments": True}]):
                if each.plan.fits and (worded := self._worded(each)):
                    others = (own for own in smallest if own.change not in (start, each.change))
                    return (worded, *others)[:MOST_SHOWN]
        return tuple(smallest)

    def best_overall(
        self, of_recipe: Sequence[_Priced], *, keeps_gradients: bool = False
    ) -> Suggestion | None:
        """A search with the recipe's gains taken, over the values that the tool can be told."""
        told = [each for each in of_recipe if self._edits(each.plan)]
        gains: Change = (
            {"no_sync": False} if self.is_short and self._plan.job.recipe.no_sync else {}
        )
        for each in sorted(told, key=lambda each: -each.plan.step_time_s):
            is_searched = setting_of(each.change) in (*FRAMEWORK_LISTS, *SWITCHES)
            if not is_searched and _dominates(each.plan, self._plan):
                gains |= each.change
        choices = tuple(
            (name, (getattr(self._plan.job.recipe, name), *others))
            for name in FRAMEWORK_LISTS
            if (others := [each.change[name] for each in told if setting_of(each.change) == name])
        )
        # If the tool can be told none of the winners, the launch's own recipe is searched.
        for attempt in ((gains, (*dict(choices), *SWITCHES), choices), ({}, (), ())):
            for found in self._searched(*attempt, keeps_gradients=keeps_gradients):
                if not self._helps(found):
                    return None
                if self._worded(found):
                    return self._worded(self._trimmed(self._polished(found)))
        return None

    def made_to_fit(self, altered: Sequence[_Priced]) -> Iterator[_Priced]:
        for each in altered:
            if _is_leaner(each.plan, self._plan) and self._worded(each):
                found = self._searched(each.change, (), ())
                yield from next(([own] for own in found if self._worded(own)), [])

    def _searched(
        self,
        first: Change,
        opened: Iterable[str],
        choices: Choices,
        *,
        keeps_gradients: bool = False,
    ) -> Iterator[_Priced]:
        try:
            start = simulate(self._plan, **first) if first else self._plan
        except InputError:
            start = self._plan
        effort = Effort(trials=0, work_cap=_MOST_LAYOUTS, brief=_splits_experts(start))
        try:
            headroom = max(start.job.recipe.headroom, self._least_free)
            job = _opened(start.job, opened).changed(headroom=headroom)
            axes = _axes(start)
            if keeps_gradients:
                stages = set(job.framework.rules.zero_stages) - narrowing_stages(self._plan)
                axes = axes.replace(zero_stage=sorted(stages))
            found = search(job, axes, effort, choices)
        except NothingFitsError as error:
            if not error.nearest.is_short_of_host_memory:
                self.nearest = min(self.nearest, error.nearest, key=fullness)
            return
        except InputError:
            return
        for other in found.plans:
            change = _difference(self._plan, other)
            yield from self.priced([dict.fromkeys(first.keys() & change.keys()) | change])

    def _polished(self, found: _Priced) -> _Priced:
        """Some switches pay only on the new layout, such as those of a pipeline or of tp."""
        for change in recipe_changes(found.plan):
            if setting_of(change) in _OVERLAPS:
                for each in self.priced([found.change | change]):
                    if _gain(each.plan, found.plan) >= LEAST_GAIN and self._is_good(each):
                        found = each
        return found

    def _trimmed(self, found: _Priced) -> _Priced:
        """Without the changes that gain next to nothing."""
        best = found.plan
        for name in [name for name in found.change if name not in ("tp", "pp", "cp", "ep")]:
            for each in self.priced([_without(found.change, name)]):
                if each.change and _is_as_good(each.plan, best) and self._is_good(each):
                    found = each
        return found

    def _fits(self, plan: LayoutPlan) -> bool:
        return plan.fits and _free_share(plan) >= self._least_free

    def _is_roomy(self, plan: LayoutPlan) -> bool:
        return self._fits(plan) and _free_share(plan) >= plan.job.recipe.headroom

    def _is_good(self, each: _Priced) -> bool:
        return self._is_roomy(each.plan) and self._helps(each) and bool(self._worded(each))

    def _helps(self, each: _Priced) -> bool:
        """A faster plan must keep the headroom free, or no less than the launch does."""
        if not (self._runs and self._fits(each.plan)):
            return self._fits(each.plan)
        has_room = self._is_roomy(each.plan) or not _is_leaner(self._plan, each.plan)
        return has_room and _gain(each.plan, self._plan) >= LEAST_GAIN

    def _worded(self, each: _Priced) -> Suggestion | None:
        is_untried = set(each.plan.experimental_uses) - set(self._plan.experimental_uses)
        if is_untried or each.plan.broken_rules(each.plan.framework):
            return None
        if not (edits := self._edits(each.plan)):
            return None
        plan, own = each.plan, self._plan
        gain, step_time_s = _gain(plan, own), plan.step_time_s
        if is_scaled := _measured_parts(plan) != _measured_parts(own):
            step_time_s *= plan.tokens_per_s_per_gpu / (own.tokens_per_s_per_gpu * (1 + gain))
        return Suggestion(
            each.change, edits, plan, gain, step_time_s, is_scaled, _narrows(plan, own)
        )


def _gain(plan: LayoutPlan, over: LayoutPlan) -> float:
    if _measured_parts(plan) != _measured_parts(over):
        plan, over = _uncalibrated(plan), _uncalibrated(over)
    return plan.tokens_per_s_per_gpu / over.tokens_per_s_per_gpu - 1


def _measured_parts(plan: LayoutPlan) -> list[tuple[bool, bool]]:
    """A calibration holds only for the precisions that it was taken in."""
    return [(job.fit is not None, job.op_times is not None) for job in plan.job.by_gpu]


def _uncalibrated(plan: LayoutPlan) -> LayoutPlan:
    """Measured links hold for any recipe, and stay."""
    job = plan.job
    links = job.calibration.replace(fits=(), op_times=None)
    settings = {**job.given, "calibration": links, "op_times": None}
    return simulate_despite_rules(job.model, settings | dict(plan.layout))


def _narrows(plan: LayoutPlan, launch: LayoutPlan) -> bool:
    return plan.layout.zero_stage in narrowing_stages(launch)


def _is_as_good(plan: LayoutPlan, other: LayoutPlan) -> bool:
    return _gain(other, plan) < LEAST_GAIN and (other.tight or not plan.tight)


def _is_leaner(plan: LayoutPlan, other: LayoutPlan) -> bool:
    return plan.free_memory_gib > other.free_memory_gib


def _dominates(plan: LayoutPlan, other: LayoutPlan) -> bool:
    return _gain(plan, other) > 0 or (_gain(plan, other) == 0 and _is_leaner(plan, other))


def _free_share(plan: LayoutPlan) -> float:
    return plan.free_memory_gib / plan.fullest_gpu()[0].hardware.memory_gib


def _without(change: Change, name: str) -> Change:
    return {other: value for other, value in change.items() if other != name}


def _splits_experts(plan: LayoutPlan) -> bool:
    return bool(plan.job.chain.cuts("experts") and plan.framework.rules.parallelism)


def _axes(plan: LayoutPlan) -> Axes:
    """Experts multiply the layouts, so the axes that seldom help them stay near the launch's."""
    axes = Axes(gpus=plan.gpus, seq_len=plan.seq_len, global_batch=plan.global_batch)
    if not _splits_experts(plan):
        return axes
    own = plan.layout
    return axes.replace(
        cp=[1, own.cp, *[2 * own.cp] * (not plan.fits)],
        micro_batch=[1, 2, own.micro_batch],
        expert_tp=[1, own.expert_tp],
    )


def _opened(job: Job, names: Iterable[str]) -> Job:
    return job.changed(**dict.fromkeys((*names, "global_batch", "seq_len")))


def _difference(plan: LayoutPlan, other: LayoutPlan) -> Change:
    """The keywords that turn the first into the second."""
    before, after = plan.recipe, other.recipe
    names = (name for name in after if name not in ("dp", "headroom"))
    change = {name: after[name] for name in names if before.get(name) != after[name]}
    layout = other.layout
    if change.keys() & {"recompute", "recompute_layers"}:
        change["recompute"] = layout.recompute
        change["recompute_layers"] = layout.recompute_layers
    if "shard_group" in change:
        change["shard_group"] = layout.shard_group or layout.dp * layout.cp
    if layout.pp == 1:
        change.pop("layers_per_stage", None)
    return {name: value for name, value in change.items() if value is not None}
