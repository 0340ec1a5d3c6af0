"""Bounds and shortcuts in the search never change an answer."""

import random
from dataclasses import replace

import numpy as np
import pytest

from shardwright import Job, NothingFitsError, load_model, plan, simulate
from shardwright.kernels.arrays import distinct_rows
from shardwright.planners.layouts.listing.space import (
    Axes,
    list_expert_variants,
    list_layouts,
    list_variants,
    varies_experts,
)
from shardwright.planners.layouts.many import price_columns
from shardwright.planners.layouts.searching.ranking import Ranker
from shardwright.planners.layouts.searching.recipes import recipes_of


def random_job(seed):
    """Small enough to time in full, with memory, the network and the host each binding in turn."""
    pick = random.Random(seed).choice
    model = load_model("llama-3.1-8b").replace(
        layers=pick([5, 12, 18, 23]), hidden=pick([512, 4096]), vocab=pick([1024, 128256])
    )
    size = {"gpus": pick([4, 6, 8, 16]), "global_batch": pick([12, 32, 48]), "seq_len": 4096}
    limits = {"tp": pick([1, 2]), "cp": 1, "micro_batch": [1, 2]}
    if seed % 2:
        limits["pp"] = [2, 3, 4, 8]
    options = {
        "gpu": pick(["a100", "b200"]),
        "memory_gib": pick([8, 16, 24, 40, 80]),
        "network_gbps": pick([10, 400]),
        "gpus_per_node": pick([1, 2, 8]),
        "framework": pick(["megatron", "general", "torchtitan"]),
    }
    return model, size | limits, options


def every_layout(model, axes, options, *, varied):
    """Each layout, priced one by one, which uses no cutoff at all."""
    rest = {name: value for name, value in options.items() if name != "gpu"}
    job, axes = Job.of(load_model(model), gpu=options["gpu"], headroom=0, **rest), Axes(**axes)
    space = list_layouts(job, axes).whole
    if varied and varies_experts(job, axes):
        space = list_expert_variants(job, axes, space)
    space = list_variants(job, axes, space) if varied else space
    ranges = zip(space.first_setting, space.end_setting, strict=True)
    setting = np.concatenate([np.arange(*ends) for ends in ranges])
    pipeline = np.repeat(np.arange(len(space.pipelines)), space.end_setting - space.first_setting)
    layouts = replace(
        space.settings.take(setting),
        schedule=space.pipelines.schedule[pipeline],
        virtual_stages=space.pipelines.virtual_stages[pipeline],
    )
    return price_columns(job, layouts)


@pytest.mark.parametrize("seed", range(60))
def test_the_search_finds_what_pricing_every_layout_finds(seed):
    model, axes, options = random_job(seed)
    rows = every_layout(model, axes, options, varied=True)
    if not rows["fits"].any():
        with pytest.raises(NothingFitsError) as refused:
            plan(model, headroom=0, **axes, **options)
        nearest = refused.value.nearest
        assert nearest.peak_memory_gib <= rows["peak_memory_gib"].min()
        assert nearest.step_time_s == simulate(nearest).step_time_s
        assert nearest.peak_memory_gib == simulate(nearest).peak_memory_gib
        return
    found = plan(model, top=12, headroom=0, **axes, **options)
    assert found.best.step_time_s <= rows["step_time_s"][rows["fits"]].min()
    assert plan(model, top=1, headroom=0, **axes, **options).best == found.best
    usual = every_layout(model, axes, options, varied=False)
    fitting = np.sort(usual["step_time_s"][usual["fits"]])
    assert len(found.plans) >= len(fitting[:12])
    assert all(p.step_time_s <= s for p, s in zip(found.plans, fitting, strict=False))
    exhaustive = plan(model, top=12, exhaustive=True, headroom=0, **axes, **options)
    assert exhaustive.plans == found.plans


@pytest.mark.parametrize("seed", range(12))
def test_an_exhaustive_search_times_each_layout_that_fits_in_some_context_mode(seed):
    model, axes, options = random_job(seed)
    axes |= {"cp": [1, 2, 4], "gpus": 16, "global_batch": 32, "recompute": ["none", "full"]}
    options |= {"framework": "megatron", "memory_gib": max(options["memory_gib"], 16)}
    every, few = (
        plan(model, top=top, exhaustive=True, threads=threads, **axes, **options)
        for top, threads in ((1_000_000, 1), (5, 2))
    )
    assert any(p.layout.cp > 1 for p in every.plans)
    plain = [p for p in every.plans if not p.chosen_recipe]
    assert few.layouts_simulated == every.layouts_simulated >= len(plain) > 5
    assert few.plans == every.plans[:5] == plan(model, top=5, **axes, **options).plans


@pytest.mark.parametrize("seed", range(20))
def test_what_fewer_virtual_stages_rule_out_the_bounds_would_rule_out_anyway(seed):
    model, axes, options = random_job(seed)
    gpu, options["framework"] = options.pop("gpu"), "megatron"
    recipe = recipes_of(Job.of(model, gpu=gpu, **options)).jobs[0]
    axes = Axes(**axes | {"pp": [2, 4], "gpus": 8, "global_batch": 32})
    tables = Ranker(recipe, axes, recipe.catalog(axes).whole).tables
    alone = [replace(tables, pipelines=row[None]) for row in tables.pipelines]
    assert len(alone) > len(np.unique(tables.pipelines[:, [1, 3]], axis=0))
    for seconds in np.geomspace(0.05, 500, 60):
        cutoff = np.full(len(tables.rows), seconds)
        each = np.concatenate([own.promising(cutoff, 1) for own in alone])
        assert tables.promising(cutoff, 1).tolist() == np.unique(each).tolist()


@pytest.mark.parametrize(("pp", "virtual_stages"), [(1, 1), (2, 1), (5, 1), (2, 2), (4, 3), (5, 6)])
@pytest.mark.parametrize("rounds", [1, 3, 4, 9])
def test_memory_from_a_schedules_outline_is_that_of_the_whole_step(pp, virtual_stages, rounds):
    size = {"gpus": pp, "global_batch": pp * rounds, "seq_len": 2048}
    priced = simulate("llama-3.1-8b", gpu="h100", pp=pp, virtual_stages=virtual_stages, **size)
    fullest = max(sum(stage.values()) for stage in priced.memory_by_stage_gib())
    assert priced.peak_memory_gib == pytest.approx(fullest, rel=1e-12)
    assert priced.step_time_s == priced.timeline().makespan_s


@pytest.mark.parametrize("highest", [1, 5, 2**20, 2**40, 2**63 - 1])
def test_distinct_rows_agree_with_numpy(highest):
    table = np.random.default_rng(0).integers(-highest, highest, (3, 40)).repeat(3, axis=1)
    table = np.random.default_rng(1).permutation(table, axis=1)
    _, first, which = np.unique(table, axis=1, return_index=True, return_inverse=True)
    assert [list(part) for part in distinct_rows(*table)] == [list(first), list(which.ravel())]
