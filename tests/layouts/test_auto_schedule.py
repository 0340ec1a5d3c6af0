import itertools
import pickle

import numpy as np
import pytest

from pipeline_jobs import NAMED, exists, job_of, order_of, plain_job, random_costs, slow_replay
from shardwright import InputError, load_plan, plan, simulate, simulate_many
from shardwright.planners.layouts.validity.order import Order

JOB = {"gpu": "h100", "gpus": 8, "global_batch": 16, "seq_len": 4096, "framework": "torchtitan"}


@pytest.mark.parametrize("seed", range(120))
def test_auto_is_valid_and_never_slower_than_a_named_schedule_that_fits(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers([1, 1, 1], [6, 4, 14]).tolist()
    limit = rng.choice([1200, 2000, 3000, 5000, 1e9])
    costs, layers = random_costs(rng, 1, limit), int(rng.integers(shape[0] * shape[1], 20))
    names = ["auto", *(name for name in NAMED if exists(name, *shape))]
    found = job_of(*costs, layers, [(name, *shape, seed % 2) for name in names]).evaluate()
    if found.fits.any():
        assert found.fits[0]
        assert found.step_time[0] == found.step_time[found.fits].min()
    else:
        assert found.peak[0] == found.peak.min()

    # The order can be had again from the split alone, is complete, and gives the same figures.
    job = job_of(*costs, layers, [("auto", *shape, seed % 2)], found.split(0))
    order = Order.from_rows([",".join(row) for row in order_of(job)])
    again = job.held_to(order.passes).evaluate()
    assert (again.step_time[0], again.peak[0]) == (found.step_time[0], found.peak[0])
    assert order.keeps_losses_in_order


def test_auto_turns_memory_into_speed():
    """On 4 ranks, the last cannot start before 3, and has 3 × 16 to do."""
    results = []
    for limit in range(1, 9):
        job = plain_job("auto", 4, 1, 16, (1, 1, 1), memory_limit=limit)
        makespan, peaks = slow_replay(order_of(job))
        assert max(peaks) <= limit
        results.append(makespan)
    assert results == sorted(results, reverse=True)
    assert results[-1] == 3 + 3 * 16


def test_auto_beats_every_named_schedule_on_uneven_stages_with_slow_links():
    job = {"split": [3, 2, 4, 2, 3, 2, 2, 4], "far_send": 2, "memory_limit": 40}
    found = [
        plain_job(name, 4, 2, 16, **job).evaluate() for name in NAMED if exists(name, 4, 2, 16)
    ]
    best = min(named.step_time[0] for named in found if named.fits[0])
    auto = plain_job("auto", 4, 2, 16, **job).evaluate()
    assert auto.fits[0]
    assert auto.step_time[0] < 0.95 * best


@pytest.mark.parametrize(("pp", "seq_len"), [(2, 2048), (4, 4096), (4, 8192), (8, 8192)])
def test_with_virtual_stages_left_open_auto_beats_every_depth(pp, seq_len):
    job = JOB | {"pp": pp, "seq_len": seq_len, "headroom": 0}
    auto, rivals = simulate("llama-3.1-8b", schedule="auto", **job), []
    for name, virtual in itertools.product(NAMED, range(1, 34 // pp + 1)):
        try:
            rivals.append(simulate("llama-3.1-8b", schedule=name, virtual_stages=virtual, **job))
        except InputError:
            continue
    assert auto.fits
    assert auto.step_time_s <= min(rival.step_time_s for rival in rivals if rival.fits)
    many = simulate_many("llama-3.1-8b", schedule=["auto", "1f1b"], **job)
    assert many["step_time_s"][0] == auto.step_time_s


def test_an_auto_plan_keeps_its_order_when_saved_and_adapts_when_changed(tmp_path):
    auto = simulate("llama-3.1-8b", schedule="auto", pp=4, **JOB)
    auto.save(tmp_path / "plan.json")
    for copy in load_plan(tmp_path / "plan.json"), pickle.loads(pickle.dumps(auto)):
        assert (copy.order(), copy.step_time_s) == (auto.order(), auto.step_time_s)
    leaner = simulate(auto, headroom=0.4)
    assert leaner.layout.schedule == "auto"
    assert leaner.peak_memory_gib < auto.peak_memory_gib
    assert leaner.step_time_s > auto.step_time_s
    assert any("40% of memory free" in note for note in leaner.notes)


def test_a_capped_search_says_so_and_its_gap_covers_a_proved_winner():
    job = JOB | {"gpus": 64, "global_batch": 256, "seq_len": 8192}
    capped = plan("llama-3.1-70b", **job, schedule="auto", top=3)
    limits = {"tp": 4, "pp": 8, "cp": 1, "micro_batch": 1, "virtual_stages": 2}
    whole = plan("llama-3.1-70b", **job, **limits, schedule="auto", top=1, work_cap=10**9)
    assert (capped.optimal, whole.optimal) == (False, True)
    assert any("work cap" in note for note in capped.notes)
    assert capped.best.lower_bound_s <= whole.best.step_time_s <= capped.best.step_time_s
    assert capped.best.step_time_s <= plan("llama-3.1-70b", **job).best.step_time_s
    assert [simulate(each).step_time_s for each in capped.plans] == [
        each.step_time_s for each in capped.plans
    ]
