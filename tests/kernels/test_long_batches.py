"""A named schedule skips its steady state. The same order, given pass by pass, skips nothing."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from pipeline_jobs import NAMED, UNIT_FIELDS, costs_of, exists, job_of, plain_job, random_costs
from shardwright.kernels.pipeline import EVEN_SPLIT, PIPELINE_FIELDS
from shardwright.planners.layouts.pricing.lowering import step_timeline

FIGURES = ("step_time", "peak", "first_rank_peak", "splits")


def random_shape(rng, name):
    while True:
        shape = name, int(rng.integers(1, 7)), int(rng.integers(1, 4)), int(rng.integers(12, 160))
        if exists(*shape):
            return shape


def nearly_balanced_costs(rng, settings, limit, blocks):
    """Blocks that differ by little take many laps to settle. Whole times make paths tie."""
    units, steps = random_costs(rng, settings, limit, blocks)
    times = slice(0, UNIT_FIELDS.index("inputs"))
    if rng.random() < 0.7:
        spread = rng.choice([0, 0.003, 0.03]) * rng.random((settings, blocks, 1))
        units[:, 2:, times] = units[:, 2:3, times] * (1 + spread)
        units[:, :2] = 0
    if rng.random() < 0.3:
        units[..., times] = np.rint(4 * units[..., times]) / 4
    units[..., times] /= 16  # sums are exact up to 8,192 s
    return units, steps


def pass_by_pass(job):
    fixed = job.pipelines.copy()
    fixed[:, PIPELINE_FIELDS.index("split")] = EVEN_SPLIT
    return job.held_to(replace(job, pipelines=fixed).first_order())


def figures(job):
    found = job.evaluate()
    return [getattr(found, name).tolist() for name in FIGURES]


@pytest.mark.parametrize("name", NAMED)
def test_a_long_step_equals_the_engines(name):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        _, ranks, virtual, _ = shape = random_shape(rng, name)
        layers = rng.integers(2, 5, ranks * virtual)
        costs = nearly_balanced_costs(rng, 1, 1e9, 3)
        job = job_of(*costs, layers, [(*shape, seed % 2)], [1] * len(layers))
        job = replace(job, forward_only=seed % 5 == 0)
        found, timeline = job.evaluate(), step_timeline(job.lower(), ranks)
        assert timeline.makespan_s == found.step_time[0]
        assert list(timeline.peak_bytes.values()) == job.memory_by_category().sum(axis=1).tolist()
        assert max(timeline.peak_bytes.values()) == found.peak[0]


@pytest.mark.parametrize("name", NAMED)
def test_settings_that_settle_at_different_laps_share_a_replay(name):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        _, ranks, virtual, _ = shape = random_shape(rng, name)
        layers = rng.integers(2, 5, ranks * virtual)
        costs = nearly_balanced_costs(rng, int(rng.integers(2, 20)), 1e9, 3)
        job = job_of(*costs, layers, [(*shape, seed % 2)], [1] * len(layers))
        job = replace(job, forward_only=seed % 5 == 0)
        assert figures(job) == figures(pass_by_pass(job))


@pytest.mark.parametrize("name", NAMED)
def test_critical_paths_through_skipped_laps_lead_to_the_best_split(name):
    """With few layers, refining must find what trying every split finds."""
    for seed in range(8):
        rng = np.random.default_rng(seed)
        shapes = [(name, p, v, 120) for p, v in ((2, 2), (3, 1))]
        _, ranks, virtual, _ = shape = next(shape for shape in shapes if exists(*shape))
        costs, layers = nearly_balanced_costs(rng, 1, 1e9, 3), rng.integers(2, 5, 7)
        job = job_of(*costs, layers, [(*shape, seed % 2)])
        splits = itertools.product(range(8), repeat=ranks * virtual)
        splits = [split for split in splits if sum(split) == 7 and min(split[1:-1]) > 0]
        best = min(job.only(0, 0, split).evaluate().step_time[0] for split in splits)
        assert job.evaluate().step_time[0] == pytest.approx(best, rel=2e-9)


@pytest.mark.parametrize("name", NAMED)
def test_every_shape_has_its_period(name):
    costs = costs_of(blocks=[{"forward": 1, "input_gradient": 1.5, "weight_gradient": 0.5}])
    for ranks, virtual in itertools.product([1, 2, 3, 5, 8], [1, 2, 3]):
        for count in range(3 * ranks, 7 * ranks):
            if exists(*(shape := (name, ranks, virtual, count))):
                job = job_of(*costs, ranks * virtual, [(*shape, 0)], [1] * (ranks * virtual))
                assert figures(job) == figures(pass_by_pass(job))


def test_a_slower_stage_takes_over_after_a_long_transient():
    """In GPipe's forward, the time is one trip plus the slowest stage for each other batch."""
    count, slow = 100_000, 1 + 2**-12
    blocks = [{"forward": time / 64} for time in (1, 0.5, slow, 1)]
    job = job_of(*costs_of(blocks=blocks), [2, 3, 4, 5], [("gpipe", 4, 1, count, 0)], [1] * 4)
    assert job.evaluate().step_time[0] == (2.5 + count * slow) / 64


def test_the_longest_batch_has_the_textbook_bubble():
    job = plain_job("interleaved", 8, 2, 2**16, times=(2**-8,) * 3)
    assert job.evaluate().step_time[0] == 3 * (2 * 2**16 + 7) / 2**8
