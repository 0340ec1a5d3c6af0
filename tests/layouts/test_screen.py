"""What the screen holds back, and what a recipe keeps of its prices, change no answer."""

from dataclasses import fields

import numpy as np
import pytest

from shardwright import Job, load_model, plan, run_sweep
from shardwright.kernels.pipeline import PipelineJob
from shardwright.planners.layouts.listing.space import Axes, list_layouts
from shardwright.planners.layouts.pricing.tables import build_tables
from shardwright.planners.layouts.searching import screen
from shardwright.planners.layouts.searching.ranking import Ranker
from shardwright.planners.layouts.searching.recipes import RecipeJob, recipes_of
from shardwright.sweeps import batches

DENSE = load_model("llama-3.1-8b").replace(layers=6)
EXPERTS = load_model("qwen3-30b-a3b").replace(layers=4)
SHARED_EXPERT = load_model("deepseek-v3").replace(layers=5)
SIZE = {"gpus": 16, "global_batch": 16, "seq_len": 2048}


def unshared_tables(job, space):
    ranges = space.first_setting, space.end_setting
    return build_tables(job, space.settings, space.pipelines, ranges)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (DENSE, {"gpu": "b200", "tp_overlap": True, "precision": "fp8"}),
        (DENSE, {"framework": "torchtitan", "mean_seq_len": 700, "objective": "dpo"}),
        (DENSE, {"gpu": "h100:8+a100:8"}),
        (DENSE, {"forward_only": True}),
        (EXPERTS, {"dispatcher": "deepep", "ep_overlap": True, "routing": "learned"}),
        (EXPERTS, {"cuda_graphs": "attn moe_router moe_preprocess", "experimental": True}),
        (SHARED_EXPERT, {"shared_expert_overlap": True, "recompute_modules": "mla_up_proj"}),
    ],
)
def test_no_layout_is_faster_than_its_floor(model, settings):
    job = Job.of(model, **{"gpu": "h100"} | settings)
    axes = Axes(**SIZE, tp=[1, 4], cp=[1, 2], ep=[1, 8], pp=[1, 2, 4], micro_batch=[1, 4])
    catalog = list_layouts(job, axes)
    assert catalog.layouts == len(catalog.whole)
    tables = unshared_tables(job, catalog.whole)
    kernels_s = (tables.compute[..., :3].sum(axis=2) @ job.chain.copies)[tables.rows[..., 0]]
    shares = screen.least_seconds(job, catalog.whole.settings) / kernels_s.min(axis=1)
    assert 0.75 < shares.max() <= 1 + 1e-12
    timed = tables.evaluate()
    paces = timed.step_time / SIZE["global_batch"]
    own = screen.Screen(job, catalog, RecipeJob(job).priced)
    for pace_s in np.quantile(paces, [0, 0.1, 0.5]):
        kept = rows_of(own.space(pace_s).settings)
        assert rows_of(catalog.whole.settings.take(timed.setting[paces <= pace_s])) <= kept


def rows_of(settings):
    return set(zip(*(getattr(settings, f.name).tolist() for f in fields(settings)), strict=True))


@pytest.mark.parametrize(
    ("model", "more"),
    [
        (DENSE, {"memory_gib": 12}),
        (DENSE, {"global_batch": [16, 24], "framework": "torchtitan", "network_gbps": 25}),
        (EXPERTS, {"cp": 1, "tp": [1, 2], "top": 4}),
        (DENSE, {"gpus": "8-32", "global_batch": 48, "goal": "cheapest", "top": 3}),
    ],
)
def test_a_screened_search_gives_what_one_of_every_setting_gives(model, more, monkeypatch):
    def answer():
        found = plan(model, gpu="h100", threads=1, **SIZE | more)
        picks = found.plans, found.recommended, found.conventional, found.trials
        return picks, found.notes, found.layouts_considered

    monkeypatch.setattr(screen, "_MANY_SETTINGS", np.inf)
    unscreened = answer()
    for name, value in (("_MANY_SETTINGS", 0), ("_FIRST_SETTINGS", 1), ("_FIRST_SHARE", 0.01)):
        monkeypatch.setattr(screen, name, value)
    assert answer() == unscreened


def test_kept_rows_are_those_that_pricing_afresh_gives():
    recipes = recipes_of(
        Job.of(EXPERTS, gpu="b200", precision="fp8"), (("loss", ("plain", "fused")),)
    ).jobs
    recipes += [recipes[0].with_switches({"recompute_modules": "moe_act"})]
    recipes += [recipes[0].with_switches({"offload_layers": 2})]
    assert len({id(recipe.priced.state) for recipe in recipes}) < len(recipes)
    for gpus, batch in ((16, 16), (32, 64), (16, 32)):
        axes = Axes(gpus=gpus, global_batch=batch, seq_len=2048, cp=1, tp=[1, 2], pp=[1, 2])
        for recipe in recipes:
            ranker = Ranker(recipe, axes, recipe.catalog(axes).whole)
            fresh = unshared_tables(recipe.job, ranker.space)
            for name in (field.name for field in fields(PipelineJob)):
                assert np.array_equal(getattr(ranker.tables, name), getattr(fresh, name)), name


def test_a_studys_neighbours_get_the_rows_that_they_get_alone(monkeypatch):
    grid = {"gpu": ["a100", "b200"], "gpus": [8, 16], "network_gbps": [25, 400]}
    study = {"inputs": {"model": DENSE, "global_batch": 32, "seq_len": 2048}, "grid": grid}
    alone = run_sweep(study, workers=1).table
    monkeypatch.setattr(batches, "_FEWEST_BATCHES", 1)
    assert run_sweep(study, workers=1).table == alone
