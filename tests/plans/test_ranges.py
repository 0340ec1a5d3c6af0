"""The step time's range, and the three verdicts on memory."""

import csv
import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

import shardwright as sw
from shardwright.hardware import Fit
from shardwright.job.framework import FRAMEWORKS, load_framework
from shardwright.job.ranges import HeldOut, Kind, errors_among, held_out

JOB = {"gpu": "h100", "gpus": 16, "global_batch": 64, "seq_len": 4096, "tp": 2}
DENSE = Kind("megatron", "dense", "1B or more", "16 bits", "Hopper")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path(__file__).parents[2] / "scripts"), *sys.path])
    return importlib.import_module("ranges")


@pytest.mark.parametrize(
    ("model", "changes", "traits"),
    [
        ("llama-3.1-8b", {}, {}),
        ("llama-3.1-8b", {"gpu": "h200", "precision": "fp16"}, {}),
        ("llama-3.1-8b", {"precision": "fp8"}, {"precision": "8 or 4 bits"}),
        ("llama-3.1-8b", {"gpu": "gb200"}, {"generation": "Blackwell"}),
        ("llama-3.1-8b", {"framework": "torchtitan"}, {"framework": "torchtitan"}),
        ("mixtral-8x7b", {"ep": 8}, {"model": "experts"}),
    ],
)
def test_the_range_is_that_of_the_jobs_kind_and_says_so(model, changes, traits):
    plan, alike = sw.simulate(model, **JOB | changes), held_out()[DENSE._replace(**traits)]
    assert plan.step_time_range_s[1] == pytest.approx(plan.step_time_s * (1 + alike.time_error))
    assert f"rests on {alike.runs} held-out runs" in plan.range_basis
    assert plan.range_basis in str(plan)
    assert plan.to_dict()["range_basis"] == plan.range_basis
    assert plan.range_basis not in plan.notes


def test_a_job_like_no_run_has_a_note():
    plan = sw.simulate("mixtral-8x7b", **JOB, ep=8, framework="torchtitan")
    assert "No held-out run is like this one (torchtitan, experts," in plan.range_basis
    assert plan.range_basis in plan.notes
    assert str(plan).count("No held-out run") == 1


def test_that_note_names_the_jobs_own_framework():
    plan = sw.simulate("llama-3.1-8b", **JOB | {"tp": 1}, framework="fsdp")
    assert "like this one (fsdp, dense," in plan.range_basis


def test_an_unmeasured_kind_widens_the_errors_of_its_frameworks_nearest():
    kinds = {
        DENSE._replace(model="experts"): HeldOut(9, 1, 1, 0.4, 0, 0.08),
        DENSE._replace(generation="Ampere"): HeldOut(9, 3, 1, 0.2, 0, 0.08),
        DENSE._replace(size="under 1B"): HeldOut(9, 9, 9, 3.0, 0, 0.5),
        DENSE._replace(framework="general"): HeldOut(9, 9, 9, 0.7, 0, 0.5),
    }
    assert errors_among(DENSE, kinds)[:2] == pytest.approx((1.25 * (0.4 + 3 * 0.2) / 4, 0.1))
    assert errors_among(DENSE._replace(framework="mine"), kinds)[:2] == (0.7, 0.5)


def test_each_profile_is_measured_as_one_that_has_runs():
    measured = {kind.framework for kind in held_out()}
    assert {load_framework(name).measured_as for name in FRAMEWORKS.names()} == measured


def test_a_profiles_or_a_calibrations_own_error_replaces_the_tables(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('base = "megatron"\nfitted_on = ["h100"]\n[constants]\ntime_error = 0.01\n')
    own = sw.simulate("llama-3.1-8b", **JOB, framework=path)
    assert own.job.time_error == 0.01
    assert sw.simulate(own, gpu="h200").job.time_error == held_out()[DENSE].time_error
    fit = Fit(framework="megatron", gpus=["h100"], runs=12, factors={}, error=0.02)
    calibrated = sw.simulate("llama-3.1-8b", **JOB, calibration=sw.Calibration(fits=[fit]))
    assert calibrated.job.time_error == 0.02
    assert "the calibration's 12 runs" in calibrated.range_basis


@pytest.mark.parametrize(
    ("errors", "verdict", "fits", "words"),
    [
        (1.1, "fits", True, "Fits: "),
        (0.9, "tight", True, "it may not fit"),
        (-0.9, "tight", False, "unlikely to fit"),
        (-1.1, "does_not_fit", False, "Does not fit: "),
    ],
)
def test_the_middle_verdict_is_as_wide_as_the_memory_error(errors, verdict, fits, words, tmp_path):
    """The GPU is larger or smaller than the need by so many memory errors."""
    roomy = sw.simulate("llama-3.1-8b", **JOB)
    needed, error = roomy.gpu.memory_gib - roomy.free_memory_gib, held_out()[DENSE].memory_error
    job = JOB | {"memory_gib": needed * (1 + error) ** errors}
    plan = sw.simulate("llama-3.1-8b", **job)
    assert (plan.verdict, plan.fits, plan.tight) == (verdict, fits, fits and verdict == "tight")
    assert words in str(plan)
    assert plan.to_dict()["verdict"] == verdict
    assert sw.simulate_many("llama-3.1-8b", **job)["verdict"].tolist() == [verdict]
    said = {"fits": "does not fit", "tight": "A is tight", "does_not_fit": "A does not fit"}
    assert (said[verdict] in str(sw.compare_plans(plan, roomy))) == (verdict != "fits")


def test_ranges_made_without_a_model_hold_most_of_its_runs(script):
    """Each model has a bias of its own, and some kinds have only two models."""
    draw, kinds = np.random.default_rng(0), [DENSE._replace(generation=str(n)) for n in range(12)]
    kind_of_model = np.repeat(range(12), [2, 2, 2, 3, 3, 3, 4, 4, 4, 6, 6, 8])
    model = np.repeat(range(len(kind_of_model)), 10)
    errors = draw.normal(0, 0.08, len(kind_of_model))[model] + draw.normal(0, 0.03, len(model))
    all_of, layout = np.ones(len(model), bool), np.arange(len(model))
    held = script.Held(
        kinds,
        kind_of_model[model],
        model,
        layout,
        abs(errors),
        errors,
        1.0 * all_of,
        all_of,
        ~all_of,
    )
    time, _ = script.without_each(held, model, all_of)
    assert 0.85 <= np.mean(abs(errors) <= np.log1p(time)) <= 0.96


def test_a_part_of_the_fit_rewrites_only_its_own_frameworks(script, shared, tmp_path, monkeypatch):
    runs = script.load_set(shared / "data" / "runs", "torchtitan")
    monkeypatch.setattr(script, "HELD_OUT", tmp_path / "table.csv")
    script.report({"four": (runs[:4], script.Predictor(runs[:4]).predict())}, writes=True)
    rows = list(csv.DictReader(script.HELD_OUT.open()))
    assert sum(int(row["runs"]) for row in rows if row["framework"] == "torchtitan") == 4
    others = [kind for kind in held_out() if kind.framework != "torchtitan"]
    assert len([row for row in rows if row["framework"] != "torchtitan"]) == len(others)
