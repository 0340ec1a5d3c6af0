"""Tries the switches that relieve the host or the memory, where those hold a job back.

Each needs tables of its own. So its gain is first estimated on the tables at hand, and it is priced
only if that would beat the leader, and only on the settings that could.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from shardwright.errors import NoValidLayoutError
from shardwright.hardware.host import Host
from shardwright.job.job import Job
from shardwright.kernels.arrays import Counts, Floats, Indices
from shardwright.kernels.pipeline import COMPUTE_FIELDS, STATE_FIELDS, PipelineJob
from shardwright.planners.layouts.columns import NO_RECOMPUTE, Columns
from shardwright.planners.layouts.listing.catalog import IDENTITY
from shardwright.planners.layouts.listing.space import Axes
from shardwright.planners.layouts.searching.ranking import Effort, Ranker
from shardwright.planners.layouts.searching.recipes import RecipeJob
from shardwright.planners.layouts.searching.screen import graphed_waits_s
from shardwright.planners.layouts.searching.search_steps import (
    Part,
    Ranked,
    Rankings,
    is_small,
    rank,
)
from shardwright.planners.layouts.searching.shortlist import NEAR
from shardwright.planners.layouts.searching.switch_sets import first_allowed, open_switches
from shardwright.plans.plan import ROUNDING

_OF_EXPERT_GRAPHS = ("attn moe_router moe_preprocess",)
_OF_DENSE_GRAPHS = ("layers", "full_iteration")
"""A graph of the whole step turns Megatron's check for NaN off, so it is the second choice."""


class _Relief(NamedTuple):
    """Some switches, and a hopeful guess at what they do to a block."""

    graphs: bool = False
    modules: tuple[str, ...] = ()
    """To recompute, the dearest first."""
    kept: float = 1
    """The share of its activations that stays on the GPU."""
    redone: float = 0
    """The share of its forward that runs again."""
    offloads: bool = False


_GRAPHS = _Relief(graphs=True)
_CHEAP_MODULES = _Relief(modules=("mla_up_proj", "moe_act", "layernorm"), kept=0.6)
_DEAR_MODULES = _Relief(modules=("moe", "mlp", *_CHEAP_MODULES.modules), kept=0.2, redone=0.5)
_DENSE_MODULES = _Relief(modules=("mlp",), kept=0.3, redone=0.5)
_OFFLOADS = [_Relief(kept=kept, offloads=True) for kept in (0.75, 0.5, 0.25)]
_ALL_AT_ONCE = _Relief(graphs=True, kept=_DEAR_MODULES.kept)
_FEW_SETTINGS = 10_000
"""With more, and with experts, it pays to drop those that nothing could help first."""
_REACH = 1.03
_OF_THE_HOST = ("host_forward", "host_backward")


def with_relief(
    rankings: Rankings, axes: Axes, effort: Effort, rival_s: float = np.inf
) -> Rankings:
    """These rankings and those of the switches that were worth a search, fewest changes first.

    No switch is, if it cannot meet the pace `rival_s`.
    """
    found = list(rankings)
    roots = [each for each in rankings if each[1].candidates and open_switches(each[0].job)]
    for recipe, ranked in sorted(roots, key=lambda each: each[1].candidates[0].pace_s):
        paces = np.array([min(leading_pace_s(found), rival_s)])
        ranker = ranked.rankers[0].within(paces[0])
        places = np.zeros(len(ranker.space.settings), np.int32)
        field = _Field.of(ranker, places, paces, ranker.listed_settings, effort)
        has_variants = is_small(recipe.job, axes, ranked.considered)
        for relief in _reliefs(recipe.job, axes):
            paces, own = np.array([min(leading_pace_s(found), rival_s)]), field.usable(relief)
            own = own.with_free_state() if has_variants and relief == _GRAPHS else own
            if not own.gaining(relief, paces) or not (switches := _switches(recipe, relief)):
                continue
            if settings := own.within_reach(relief, paces).settings():
                part, near_s = Part(settings, ranked.considered), near_pace_s(found)
                found += _ranking(recipe, switches, part, near_s, axes, effort)
    if len(found) == len(rankings):
        return rankings
    found += _with_fewer_modules(*_leader(found), axes, effort)
    return sorted(found, key=lambda each: changes(each[0]))


def relieved_places(
    ranker: Ranker, places: Indices, paces: Floats, listed: int, effort: Effort
) -> set[int]:
    """Each setting has a place, and each place a pace. Returns those where a switch may beat it.

    `listed` counts the settings whose pace is above 0, with those that a screen holds back.
    """
    if not (reliefs := list(_reliefs(ranker.recipe.job, ranker.axes))):
        return set()
    field = _Field.of(ranker, places, paces, listed, effort)
    return {at for relief in reliefs for at in field.usable(relief).gaining(relief, paces)}


def leading_pace_s(rankings: Rankings) -> float:
    return min((each.pace_s for _, own in rankings for each in own.candidates[:1]), default=np.inf)


def near_pace_s(rankings: Rankings) -> float:
    """No slower layout can win or be recommended, so none needs its variants tried."""
    return leading_pace_s(rankings) * (1 + NEAR)


def changes(recipe: RecipeJob) -> int:
    return len(recipe.chosen) + len(_modules(recipe))


def _reliefs(job: Job, axes: Axes) -> Iterator[_Relief]:
    """The least intrusive first. A user who says what is recomputed gets just that."""
    names = open_switches(job)
    graphs = "cuda_graphs" in names
    yield from [_GRAPHS] * graphs
    said = {"recompute_modules", "offload_layers"} & job.given.keys()
    if axes.recompute or axes.recompute_layers or said:
        return
    if "recompute_modules" in names and job.chain.cuts("experts"):
        for relief in (_CHEAP_MODULES, _DEAR_MODULES):
            yield from [relief, relief._replace(graphs=True)][: 1 + graphs]
    elif "recompute_modules" in names:
        yield _DENSE_MODULES
    if "offload_layers" in names and not job.recipe.offloads and not job.is_mixed:
        yield from _OFFLOADS


@dataclass(frozen=True)
class _Field:
    """Some settings of a job, with their tables."""

    job: Job
    listed: Columns
    kept: Counts
    """Its own, among those."""
    places: Indices
    tables: PipelineJob
    threads: int
    link_bytes_per_s: Any

    @classmethod
    def of(
        cls, ranker: Ranker, places: Indices, paces: Floats, listed: int, effort: Effort
    ) -> "_Field":
        job, s = ranker.recipe.job, ranker.space.settings
        link = Host.of(job.hardware, s.gpus.min()).link_bytes_per_s
        field = cls(job, s, np.arange(len(s)), places, ranker.tables, effort.thread_count, link)
        if not paces.all():
            field = field._take(np.flatnonzero(paces[places]))._compact()
        if listed > _FEW_SETTINGS and job.chain.cuts("experts"):
            return field.within_reach(_ALL_AT_ONCE, paces)._compact()
        return field

    def settings(self) -> Columns:
        return self.listed.take(self.kept)

    def usable(self, relief: _Relief) -> "_Field":
        """The settings that it is for. No leader decides that, so no pin can uncover a winner."""
        s, rows = self.listed, self.tables.rows[:, 0, 0]
        forward, activations = _of_blocks(self.tables, "forward", "activations")
        usable = np.ones(len(self.kept), np.bool_)
        if relief.graphs and not self.job.chain.cuts("experts"):
            backward = sum(_of_blocks(self.tables, "input_gradient", "weight_gradient"))
            host_forward, host_backward = _of_blocks(self.tables, *_OF_THE_HOST)
            waits = (host_forward > forward) | (host_backward > backward)
            usable &= np.asarray(waits.any(axis=1))[rows]
        if relief.kept < 1:
            usable &= s.recompute[self.kept] == NO_RECOMPUTE
        if relief.offloads:
            copy_s = (1 - relief.kept) * activations / self.link_bytes_per_s
            is_hidden = np.asarray((copy_s <= forward).all(axis=1))
            usable &= (s.pp[self.kept] == 1) & is_hidden[rows]
        return self._take(np.flatnonzero(usable))

    def with_free_state(self) -> "_Field":
        """No slower and no fuller than any variant of its settings."""
        state = self.tables.state * [name == "optimizer_state" for name in STATE_FIELDS]
        return replace(self, tables=replace(self.tables, state=state))

    def gaining(self, relief: _Relief, paces: Floats) -> list[int]:
        """The places at which the guess beats the pace."""
        if not len(self.tables.pipelines):
            return []
        found = self._guess(relief).search(
            weight=1 / self._steps_s(paces),
            cutoff=1 - ROUNDING,
            identity=self.places,
            family=self.places,
            top=1,
            families=len(paces),
            least_memory=False,
            exhaustive=False,
            work_cap=1 if len(paces) == 1 else 2**62,
            threads=self.threads,
        )
        return list(self.places[found.best.setting].tolist())

    def within_reach(self, relief: _Relief, paces: Floats) -> "_Field":
        return self._take(self._guess(relief).promising(self._steps_s(paces), self.threads, _REACH))

    def _steps_s(self, paces: Floats) -> Floats:
        return np.asarray(paces[self.places] * self.listed.global_batch[self.kept])

    def _take(self, own: Any) -> "_Field":
        tables = self.tables.with_settings(own)
        return replace(self, kept=self.kept[own], places=self.places[own], tables=tables)

    def _compact(self) -> "_Field":
        return replace(self, tables=self.tables.without_unused_rows())

    def _guess(self, relief: _Relief) -> PipelineJob:
        tables = self.tables.without_unused_rows()
        names = ("forward", "input_gradient", "activations", "offload")
        forward, backward, activations, offload = _of_blocks(tables, *names)
        if relief.graphs:
            tables.compute[..., [COMPUTE_FIELDS.index(name) for name in _OF_THE_HOST]] = 0
            forward -= np.minimum(graphed_waits_s(self.job), forward / 2)
        if relief.kept < 1:
            freed = np.floor((1 - relief.kept) * activations)
            activations -= freed
            backward += relief.redone * forward
            if relief.offloads:
                offload += freed / self.link_bytes_per_s
        return tables


def _of_blocks(tables: PipelineJob, *names: str) -> list[Floats]:
    """Each field as a view, [row, kind of block]."""
    return [tables.compute[:, 2:, COMPUTE_FIELDS.index(name)] for name in names]


def graph_scopes(job: Job) -> tuple[str, ...]:
    """The values of `cuda_graphs` to try, the safest first."""
    return _OF_EXPERT_GRAPHS if job.chain.cuts("experts") else _OF_DENSE_GRAPHS


def _switches(recipe: RecipeJob, relief: _Relief) -> dict[str, Any]:
    """Empty if the job cannot have some part of it."""
    if relief not in recipe.reliefs:
        recipe.reliefs[relief] = _allowed(recipe.job, relief)
    return recipe.reliefs[relief]


def _allowed(job: Job, relief: _Relief) -> dict[str, Any]:
    if relief.offloads:
        layers = int(job.chain.layers * (1 - relief.kept))
        return first_allowed(job, {}, "offload_layers", [layers]) if layers else {}
    taken: dict[str, Any] = {}
    if relief.graphs and not (taken := first_allowed(job, {}, "cuda_graphs", graph_scopes(job))):
        return {}
    modules = [m for m in relief.modules if first_allowed(job, taken, "recompute_modules", [m])]
    if relief.modules and (not modules or (relief.redone and modules[0] != relief.modules[0])):
        return {}
    return taken | ({"recompute_modules": " ".join(modules)} if modules else {})


def _with_fewer_modules(recipe: RecipeJob, ranked: Ranked, axes: Axes, effort: Effort) -> Rankings:
    """The leader's layout with each module left out in turn, for as long as it is no slower."""
    found: list[tuple[RecipeJob, Ranked]] = []
    leader, modules = ranked.candidates[0], _modules(recipe)
    own = Columns.of_layout(leader.layout, global_batch=leader.global_batch)
    s = ranked.rankers[0].space.settings
    same = s.take(np.logical_and.reduce([getattr(s, n) == getattr(own, n) for n in IDENTITY]))
    part = Part(same, ranked.considered)
    for module in filter(modules.__contains__, _DEAR_MODULES.modules):
        if not (fewer := modules - {module}):
            break
        switches = {"recompute_modules": " ".join(fewer)}
        tie_s = leader.pace_s * (1 + ROUNDING)
        for each in _ranking(recipe, switches, part, tie_s, axes, effort):
            if each[1].candidates and each[1].candidates[0].pace_s <= leader.pace_s:
                leader, modules = each[1].candidates[0], fewer
                found.append(each)
    return found


def _ranking(
    recipe: RecipeJob,
    switches: Mapping[str, Any],
    part: Part,
    rival_s: float,
    axes: Axes,
    effort: Effort,
) -> Rankings:
    with suppress(NoValidLayoutError):
        changed = recipe.with_switches(switches)
        return [(changed, rank(changed, axes, effort, part, rival_s))]
    return []


def _modules(recipe: RecipeJob) -> frozenset[str]:
    is_chosen = "recompute_modules" in recipe.chosen
    return recipe.job.recipe.recomputed_modules if is_chosen else frozenset()


def _leader(rankings: Rankings) -> tuple[RecipeJob, Ranked]:
    fitting = (each for each in rankings if each[1].candidates)
    return min(fitting, key=lambda each: each[1].candidates[0].pace_s)
