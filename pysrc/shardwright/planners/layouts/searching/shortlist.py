"""The layouts that a search puts forward beside its winner: a simple one, and the usual one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardwright.job.job import Job
from shardwright.job.layout import Layout
from shardwright.kernels.arrays import Counts, Flags
from shardwright.planners.layouts.columns import FULL_RECOMPUTE, NAMED_VALUES, Columns
from shardwright.planners.layouts.searching.ranking import Candidate, Effort
from shardwright.planners.layouts.searching.recipes import RecipeJob
from shardwright.planners.layouts.searching.search_steps import Ranked, Rankings

NEAR = 0.02
"""A simpler layout may be so much slower than the winner."""
PRICE_OF_ROOM = 0.1
"""If all of those are tight on memory, one that is not may be so much slower."""

_ROOMY_TIE = 0.005
_MOST_NEAR = 4096
_AXES = ("tp", "pp", "cp")

# The orders in which people add axes until a model fits.
_WITH_REPLICAS = ("", "tp", "tp pp", "pp", "tp cp", "cp", "tp pp cp", "pp cp")
_WITH_SHARDS = ("", "tp", "cp", "tp cp", "tp pp", "pp", "tp pp cp", "pp cp")
_TOO_SLOW = 1.35
"""They also move on from a layout that takes so many times the winner's step."""
_UNUSUAL = 100

_Test: TypeAlias = Callable[[Job, Columns], Flags]


class Pick(NamedTuple):
    candidate: Candidate
    recipe: RecipeJob

    @property
    def pace_s(self) -> float:
        return self.candidate.pace_s

    @property
    def columns(self) -> Columns:
        return Columns.of_layout(self.candidate.layout)

    @property
    def kind(self) -> int:
        return int(kinds(self.recipe.job, self.columns)[0])


class Shortlist(NamedTuple):
    recommended: Pick
    conventional: Pick | None
    trials: list[Pick]


def shortlist(
    ranked: Sequence[Pick],
    rankings: Rankings,
    usual: Rankings,
    effort: Effort,
    *,
    is_tight: bool,
    slowest_s: float,
) -> Shortlist:
    """`is_tight` is of the first of `ranked`. `slowest_s` is the pace that meets a deadline.

    The conventional layout is taken from `usual`.
    """
    best, asked = ranked[0], _Asked(rankings, effort)
    recommended = asked.recommended(best, is_tight=is_tight, slowest_s=slowest_s)
    among = _Asked(usual, effort)
    conventional = among.conventional(best.pace_s * _TOO_SLOW) or among.conventional(np.inf)
    if conventional:
        alike = (pick for pick in (best, recommended) if pick.kind == conventional.kind)
        conventional = next(alike, conventional)

    trials = [best]
    for pick in filter(None, (conventional, recommended)):
        is_new = pick is conventional or _unlike(trials)(pick.recipe.job, pick.columns)[0]
        trials += [pick] if is_new and all(pick is not t for t in trials) else []
    while len(trials) < effort.trials:
        test = _unlike(trials)
        others = (pick for pick in ranked if test(pick.recipe.job, pick.columns)[0])
        if (other := next(others, None) or asked.fastest(test)) is None:
            break
        trials.append(other)
    return Shortlist(recommended, conventional, sorted(trials, key=lambda pick: pick.pace_s))


def lacks_usual_rivals(winner: Pick) -> bool:
    """Switches are priced only where they might win, and a pipeline of experts depends on them."""
    job = winner.recipe.job
    has_switches = bool(job.chain.cuts("experts") and job.framework.rules.switches)
    return has_switches and not _shards(job) and bool(_shards_unusually(job, winner.columns)[0])


def kinds(job: Job, c: Columns) -> Counts:
    """Layouts of one kind lean on the same links and savings, so their errors go together."""
    traits = [c.tp > 1, c.pp > 1, c.cp > 1, c.ep > 1, _leaves_node(job, c)]
    traits += [c.zero_stage > 1, c.recompute == FULL_RECOMPUTE]
    return np.asarray(sum(trait << place for place, trait in enumerate(traits)))


def complications(recipe: RecipeJob, c: Columns) -> Counts:
    """How many things a layout adds to data parallelism as its framework does it by default."""
    job = recipe.job
    added = [c.tp > 1, c.pp > 1, c.cp > 1, c.expert_tp > 1, c.recompute > 0, c.shard_group > 0]
    added += [_leaves_node(job, c), _shards_unusually(job, c)]
    savers = len(job.recipe.offloads) + bool(
        job.recipe.offload_layers or job.recipe.recomputed_modules
    )
    return np.asarray(sum(added, savers))


def _simplicity(recipe: RecipeJob, c: Columns) -> list[Any]:
    """Less is simpler. No key depends on the batch or the time, so near ties keep their order."""
    rules = recipe.job.framework.rules
    return [
        complications(recipe, c),
        np.full(len(c), len(recipe.chosen)),
        *(c.cp, c.pp, c.tp, c.ep, c.expert_tp, c.recompute),
        c.zero_stage != rules.zero_stages[0],
        *(c.zero_stage, c.virtual_stages),
        c.schedule != NAMED_VALUES["schedule"].index("1f1b"),
        *(c.schedule, c.micro_batch),
    ]


def _rungs(job: Job, c: Columns) -> Counts:
    """How late an experienced user of the framework would come to each layout."""
    shards, has_experts = _shards(job), bool(job.chain.cuts("experts"))
    order = _WITH_SHARDS if shards else _WITH_REPLICAS
    used = [sum(1 << _AXES.index(axis) for axis in axes.split()) for axes in order]
    place = np.argsort(used)[(c.tp > 1) + 2 * (c.pp > 1) + 4 * (c.cp > 1)]
    if has_experts and not shards:  # pp and tp are what keeps the expert groups small
        place = 1 * (c.cp > 1)
    full = c.recompute == FULL_RECOMPUTE
    # With FSDP, recompute comes before any other axis. With a pipeline at hand, it comes last.
    rung = 2 * place + full if shards else place + len(order) * full
    parallelism = job.framework.rules.parallelism
    in_node = np.minimum(c.gpus, min([job.hardware.gpus_per_node, *job.chain.cuts("experts")]))
    late = (has_experts & (c.ep < in_node)) + 2 * job.recipe.uses_host
    unusual = _leaves_node(job, c) | (_shards_unusually(job, c) & bool(parallelism))
    return np.where(unusual, _UNUSUAL, rung + 2 * len(order) * late)


def _shards(job: Job) -> bool:
    return job.framework.rules.zero_stages[0] > 1


def _shards_unusually(job: Job, c: Columns) -> Flags:
    return np.asarray(((c.zero_stage > 1) != _shards(job)) & (c.data_group > 1))


def _leaves_node(job: Job, c: Columns) -> Flags:
    return np.asarray(c.tp > job.hardware.gpus_per_node)


def _unlike(picks: Sequence[Pick]) -> _Test:
    """Of another kind than each of these, and with other degrees."""
    taken = [(pick.kind, pick.candidate.layout) for pick in picks]

    def test(job: Job, c: Columns) -> Flags:
        own = kinds(job, c)
        alike = [(own == kind) | _has_degrees(job, c, layout) for kind, layout in taken]
        return np.asarray(~np.logical_or.reduce(alike))

    return test


def _has_degrees(job: Job, c: Columns, layout: Layout) -> Any:
    if not job.framework.rules.parallelism:  # its layouts differ only in sharding and recompute
        return False
    return (c.tp == layout.tp) & (c.pp == layout.pp) & (c.cp == layout.cp) & (c.ep == layout.ep)


class _Asked:
    """Further searches of the tables that gave these rankings."""

    def __init__(self, rankings: Rankings, effort: Effort) -> None:
        self._effort = effort.replace(top=1, exhaustive=False)
        self._rankings = [(recipe, ranked) for recipe, ranked in rankings if ranked.candidates]

    def recommended(self, best: Pick, *, is_tight: bool, slowest_s: float) -> Pick:
        near_s = min(best.pace_s * (1 + NEAR), slowest_s)
        # An order that was built to leave room is not the one that its layout gives.
        if self._has_named_schedules():
            found = self._with_room(best, near_s, slowest_s, is_tight=is_tight)
            if found and found.candidate.layout.schedule != "auto":
                return found
        return self._simplest(near_s, best, roomy=False) or best

    def _has_named_schedules(self) -> bool:
        auto = NAMED_VALUES["schedule"].index("auto")
        spaces = (ranked.rankers[0].space for _, ranked in self._rankings)
        return any((space.pipelines.schedule != auto).any() for space in spaces)

    def _with_room(
        self, best: Pick, near_s: float, slowest_s: float, *, is_tight: bool
    ) -> Pick | None:
        if found := self._simplest(near_s, None if is_tight else best, roomy=True):
            return found
        far_s = min(best.pace_s * (1 + PRICE_OF_ROOM), slowest_s)
        if roomy := self.fastest(None, far_s, roomy=True):
            tie_s = min(roomy.pace_s * (1 + _ROOMY_TIE), slowest_s)
            return self._simplest(tie_s, roomy, roomy=True) or roomy
        return None

    def fastest(
        self, test: _Test | None, pace_s: float = np.inf, *, roomy: bool = False
    ) -> Pick | None:
        found = None
        for recipe, ranked in self._within(pace_s):
            for ranker in ranked.rankers[: 1 if test else None]:
                for wider, covered_s in ranker.widening(pace_s):
                    s = wider.space.settings
                    among = test(recipe.job, s) if test else np.ones(len(s), np.bool_)
                    if own := wider.among(among, self._effort, covered_s, roomy=roomy):
                        pick = Pick(own.candidate(0), recipe)
                        if found is None or pick.pace_s < pace_s:
                            found, pace_s = pick, pick.pace_s
                        break
        return found

    def conventional(self, pace_s: float) -> Pick | None:
        """The fastest layout of the first rung that has one within this pace."""
        rankers = (ranked.rankers[0].within(pace_s) for _, ranked in self._within(pace_s))
        sources = [(r.recipe, r, _rungs(r.recipe.job, r.space.settings)) for r in rankers]
        used = {int(rung) for *_, rungs in sources for rung in np.flatnonzero(np.bincount(rungs))}
        for rung in sorted(used - {_UNUSUAL}):
            found = None
            for recipe, ranker, rungs in sources:
                own = ranker.among(rungs == rung, self._effort, pace_s)
                if own and ((pick := Pick(own.candidate(0), recipe)).pace_s < pace_s or not found):
                    found, pace_s = pick, pick.pace_s
            if found:
                return found
        return None

    def _simplest(self, pace_s: float, known: Pick | None, *, roomy: bool) -> Pick | None:
        """The simplest settings are timed first, as one of them usually ends the search."""
        rankers = (r.within(pace_s) for _, ranked in self._within(pace_s) for r in ranked.rankers)
        sources = [(r.recipe, r, complications(r.recipe, r.space.settings)) for r in rankers]
        found = []
        if known:
            key = [column[0] for column in _simplicity(known.recipe, known.columns)]
            found.append(([*key, known.pace_s], known))
        effort = self._effort.replace(top=_MOST_NEAR)
        for level in range(max(levels.max() for *_, levels in sources) + 1):
            for recipe, ranker, levels in sources:
                if own := ranker.among(levels == level, effort, pace_s, roomy=roomy):
                    c = own.columns
                    keys = [*_simplicity(recipe, c), own.outcomes.step_time / c.global_batch]
                    at = int(np.lexsort(keys[::-1])[0])
                    found.append(([key[at] for key in keys], Pick(own.candidate(at), recipe)))
            if any(key[0] <= level for key, _ in found):
                break
        return min(found, key=lambda each: each[0])[1] if found else None

    def _within(self, pace_s: float) -> Iterator[tuple[RecipeJob, Ranked]]:
        for recipe, ranked in self._rankings:
            if ranked.candidates[0].pace_s <= pace_s:
                yield recipe, ranked
