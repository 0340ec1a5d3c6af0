"""A sweep's rows are what the planners give, one call at a time."""

import csv
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest

from shardwright import (
    InputError,
    load_model,
    plan,
    plan_burst,
    plan_sharding,
    run_sweep,
    simulate,
)
from shardwright.sweeps import batches

JOB = {"model": "llama-3.1-8b", "gpu": "h100", "gpus": 8, "global_batch": 16, "seq_len": 2048}


def study(planner="plan", job=JOB, **grid):
    inputs = {name: value for name, value in job.items() if name not in grid}
    return {"planner": planner, "inputs": inputs, "grid": grid}


def test_searches_over_dimensions_and_the_cluster():
    sweep = run_sweep(study(layers=[8, 16], gpus=[8, 16], network_gbps=[50, 400]))
    rows = sweep.table.to_pylist()
    assert [row["point"] for row in rows] == list(range(8))
    assert [row["network_gbps"] for row in rows] == [50, 400] * 4
    for row in rows:
        job = {name: row[name] for name in (*JOB, "network_gbps")}
        best = plan(**job | {"model": load_model(row["model"]).replace(layers=row["layers"])}).best
        assert (row["step_time_s"], row["tp"]) == (best.step_time_s, best.layout.tp)


def test_top_plans_and_limits_on_an_axis(tmp_path):
    sweep = run_sweep(study(tp=[2, [1, 4], 3]) | {"top": 3}, out=tmp_path)
    assert sweep.table["allowed_tp"].to_pylist() == ["2", "1 4", "3"]
    assert sweep.plans["rank"].to_pylist() == [1, 2, 3, 1, 2, 3, 1]
    expected = [entry.step_time_s for entry in plan(**JOB, tp=[1, 4], top=3).plans]
    assert sweep.plans["step_time_s"].to_pylist()[3:6] == expected
    assert pq.read_table(tmp_path / "plans.parquet") == sweep.plans
    assert pq.read_table(tmp_path / "results.parquet") == sweep.table


def test_a_work_cap_stops_a_point_early_and_says_so():
    job = JOB | {"model": "llama-3.1-70b", "gpus": 128, "global_batch": 128, "seq_len": 8192}
    capped, free = run_sweep(study(job=job, work_cap=[1, 10**9])).table.to_pylist()
    assert capped["layouts_simulated"] < free["layouts_simulated"]
    assert (capped["optimal"], free["optimal"]) == (False, True)
    assert capped["step_time_s"] * (1 - capped["gap"]) <= free["step_time_s"]


@pytest.mark.parametrize("planner", ["plan", "simulate"])
def test_an_impossible_point_is_a_row_with_a_reason(planner):
    points = [{}, {"memory_gib": 2}, {"tp": 3}, {"gpus": 0}, {"kv_heads": 5}, {"recompute": "al"}]
    rows = run_sweep(study(planner) | {"points": points}).table.to_pylist()
    assert [row["status"] for row in rows] == ["ok", "does_not_fit", *["invalid"] * 4]
    assert rows[0]["error"] is None and rows[1]["error"]
    for row, word in zip(rows[2:], ("tp", "gpus is 0", "kv_heads", "recompute"), strict=True):
        assert word in row["error"] and row["step_time_s"] is None


def test_fixed_layouts_across_workloads_and_batches(monkeypatch):
    monkeypatch.setattr(batches, "_LAYOUTS_AT_ONCE", 5)
    monkeypatch.setattr(batches, "_WORKLOADS_AT_ONCE", 2)
    points = [{}, {"pp": 2, "virtual_stages": 4}, {"pp": 2, "schedule": "interleaved"}]
    points += [{"pp": 2, "layers_per_stage": [20, 12]}, {"pp": 4, "schedule": "gpipe"}]
    grid = study("simulate", JOB | {"tokens": 1e12}, tp=np.array([1, 2]), gpu=["a100", "h100"])
    rows = run_sweep(grid | {"points": points}).table.to_pylist()
    assert len(rows) == 20
    for index, row in enumerate(rows):
        alone = simulate(
            **JOB | {"gpu": row["gpu"]}, tp=row["tp"], tokens=1e12, **points[index // 4]
        )
        assert (row["step_time_s"], row["days"]) == (alone.step_time_s, alone.days)
        assert bool(row["notes"]) == bool(alone.notes)


@pytest.mark.parametrize("few_layouts", [0, 32], ids=["a job at a time", "on tapes"])
def test_fixed_layouts_over_a_jobs_numbers(monkeypatch, few_layouts):
    monkeypatch.setattr(batches, "_FEW_LAYOUTS", few_layouts)
    monkeypatch.setattr(batches, "_TAPED_WORKLOADS_AT_ONCE", 16)
    job = JOB | {"packed": False}
    grid = {"ffn": [0, *range(1024, 1088, 8)], "mean_seq_len": [999, 2000, 2049], "tp": [0, 1, 4]}
    rows = run_sweep(study("simulate", job, **grid), workers=1).table.to_pylist()
    assert {row["status"] for row in rows} == {"ok", "invalid"}
    for row in rows:
        try:
            model = load_model(job["model"]).replace(ffn=row["ffn"])
            own = {"model": model, "tp": row["tp"], "mean_seq_len": row["mean_seq_len"]}
            alone = simulate(**job | own)
        except InputError:
            assert (row["status"], row["verdict"], row["step_time_s"]) == ("invalid", None, None)
            continue
        assert (row["step_time_s"], row["verdict"]) == (alone.step_time_s, alone.verdict)
        assert row["parameters"] == alone.parameters
        assert row["notes"] == (" ".join(alone.job.notes) or None)


def test_burst_over_limits():
    job = {"graph": "vgg16", "gpus": 8, "global_batch": 32}
    rows = run_sweep(study("burst", job, amplification=[1.2, np.inf])).table.to_pylist()
    assert rows[0]["step_time_s"] > rows[1]["step_time_s"]
    for row in rows:
        alone = plan_burst(**job, amplification=row["amplification"])
        assert (row["step_time_s"], row["speedup"]) == (alone.step_time_s, alone.speedup)


@pytest.mark.parametrize("model", [{"model": "resnet50"}, {"model": "gpt2", "seq_len": 256}])
def test_sharding_over_caps(model):
    job = model | {"gpus": 8, "global_batch": 64, "work_cap": 10_000}
    tiny, roomy = run_sweep(study("shard", job, cap_gib=[0.001, 4])).table.to_pylist()
    assert tiny["status"] == "does_not_fit"
    assert roomy["step_time_s"] == plan_sharding(**job, cap_gib=4).step_time_s


def test_the_rows_do_not_depend_on_the_workers(capfd):
    grid = study(gpus=[1, 4, 8], global_batch=[8, 16]) | {"top": 2}
    alone = run_sweep(grid, workers=1).plans
    assert run_sweep(grid, workers=3).plans == alone
    assert run_sweep(grid, workers=2, processes=True).plans == alone
    with ThreadPoolExecutor(2) as executor:
        assert run_sweep(grid, executor=executor).plans == alone
        assert executor.submit(int, "7").result() == 7
    assert capfd.readouterr() == ("", "")


def test_a_repeated_point_keeps_its_row_and_progress_ends_at_the_total():
    seen = []
    sweep = run_sweep(study(gpus=[8, 4, 8.0]), progress=lambda *counts: seen.append(counts))
    assert sweep.table["gpus"].to_pylist() == [8, 4, 8]
    assert (seen[0], seen[-1]) == ((0, 3), (3, 3))


def test_names_stay_text_in_a_csv(tmp_path):
    model = load_model("gpt2").replace(name='=SUM(1,"2")')
    sweep = run_sweep(study("simulate", model=[model], seq_len=[512]))
    sweep.to_csv(tmp_path / "rows.csv")
    [row] = csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())
    assert row["model"] == '\'=SUM(1,"2")'
    assert float(row["step_time_s"]) == sweep.table["step_time_s"][0].as_py()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gird": {}}, "Did you mean 'grid'"),
        ({"planner": "plans"}, "planner is 'plans'"),
        ({"grid": {"netwrok_gbps": [1]}}, "Did you mean 'network_gbps'"),
        ({"grid": {"tp": 2}}, r"goes under \[inputs\]"),
        ({"grid": {"tp": []}}, "one or more values"),
        ({"grid": {"tp": ["two"]}}, "tp is 'two'; it must be a whole number"),
        ({"grid": {"tp": [1.5]}}, "whole number"),
        ({"grid": {"tp": [True]}}, "whole number"),
        ({"grid": {"headroom": [np.nan]}}, "must be a number"),
        ({"grid": {"gpus": [8]}}, "keep one"),
        ({"grid": {"tp": {"first": 1, "last": 8}}}, "step or factor"),
        ({"grid": {"tp": {"first": 1, "lsat": 8}}}, "Did you mean 'last'"),
        ({"grid": {"tp": range(1, 10**30)}}, "the limit is 4,000,000"),
        ({"grid": {"tp": {"first": 1, "last": 1e300, "step": 1e-300}}}, "the limit is"),
        ({"grid": {"tp": range(3000), "pp": range(3000)}}, "9,000,000 points"),
        ({"points": [{"gpus": [8, 16]}]}, r"list them under \[grid\]"),
        ({"points": [{"gpu": "h10"}]}, "unknown GPU 'h10'. Choose from: .*h100"),
        ({"points": [3]}, r"points\[0\] is 3"),
        ({"points": {"tp": 1}}, r"\[\[points\]\]"),
        ({"inputs": {"model": "gpt2"}}, "gpu is missing"),
        ({"planner": "simulate", "top": 2}, "Leave top out"),
    ],
)
def test_a_bad_study_is_refused_before_anything_is_written(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        run_sweep(study() | changes, out=tmp_path / "rows")
    assert not list(tmp_path.iterdir())
