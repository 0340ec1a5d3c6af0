"""What a study can vary, how its points are given, and how its rows are named."""

import csv
import json
import sys
import types

import numba
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tomli_w

from shardwright import (
    Calibration,
    CostModel,
    InputError,
    load_hardware,
    load_model,
    plan,
    plan_burst,
    plan_sharding,
    run_sweep,
    simulate,
)
from shardwright.hardware.code_digest import code_digest
from shardwright.job.settings import SETTINGS
from shardwright.planners.layouts.given_rows import NAMES
from shardwright.planners.layouts.searching.outlook import Outlook
from shardwright.sweeps.planners import planner_named
from shardwright.sweeps.searches import LayoutSearches

JOB = {"model": "gpt2", "gpu": "h100", "gpus": 16, "global_batch": 32, "seq_len": 512}
H100, MIXTRAL = load_hardware("h100"), load_model("mixtral-8x7b")


def rows_of(planner="simulate", job=JOB, points=({},), **grid):
    inputs = {name: value for name, value in job.items() if name not in grid}
    study = {"planner": planner, "inputs": inputs, "grid": grid, "points": points}
    return run_sweep(study, workers=1).table.to_pylist()


def without(name):
    return {key: value for key, value in JOB.items() if key != name}


def test_every_column_and_setting_is_an_input():
    assert {*NAMES, *SETTINGS} - planner_named("simulate").inputs.keys() == {"gpu_order"}
    unsearched = {"gpu_order", "layers_per_stage"}
    assert {*NAMES, *SETTINGS} - planner_named("plan").inputs.keys() == unsearched


@pytest.mark.parametrize(
    ("planner", "alone"),
    [
        ("simulate", simulate),
        ("plan", lambda *model, **job: plan(*model, **job).best),
        ("shard", plan_sharding),
        ("burst", plan_burst),
    ],
)
def test_experts_and_a_gpus_figures_are_axes_of_every_planner(planner, alone):
    job = {"gpus": 2, "global_batch": 2, "seq_len": 512}
    job |= {"work_cap": 200} if planner in ("shard", "burst") else {}
    subject = {"graph" if planner == "burst" else "model": "mixtral-8x7b"}
    given = job | subject | {"gpu": "h100", "layers": 1, "moe_ffn": 512}
    rows = rows_of(planner, given, experts=[4, 16], hbm_gb_per_s=[1000, 5000])
    assert len({row["step_time_s"] for row in rows}) == 4
    for row in rows[1:3]:
        experts = MIXTRAL.experts.replace(count=row["experts"], ffn=512)
        gpu = H100.replace(hbm_gb_per_s=row["hbm_gb_per_s"])
        expected = alone(MIXTRAL.replace(layers=1, experts=experts), gpu=gpu, **job)
        assert row["step_time_s"] == expected.step_time_s


def test_searches_that_share_lists_keep_their_own_figures():
    searches, point = LayoutSearches(), JOB | {"model": load_model("gpt2"), "gpu": H100}
    for figures in ({}, {"nvlink_gb_per_s": 16, "hbm_gb_per_s": 500}, {"bf16_tflops": 50}):
        [row] = searches(point | figures, 1)
        assert row["step_time_s"] == plan(**JOB | {"gpu": H100.replace(**figures)}).best.step_time_s


def test_searches_that_are_priced_ahead_find_what_each_finds_alone(monkeypatch):
    job = {"model": load_model("llama-3.1-8b"), "gpu": H100, "seq_len": 4096, "memory_gib": 60}
    points = [
        job | {"gpus": gpus, "global_batch": batch} for gpus in (4, 8, 12, 16) for batch in (24, 48)
    ]
    priced, price = [], Outlook.price
    monkeypatch.setattr(Outlook, "price", lambda *both: priced.append(price(*both)))
    searches = LayoutSearches(points)
    for point in points:
        [row], best = searches(point, 1), plan(**point, top=1).best
        assert (row["step_time_s"], row["tp"]) == (best.step_time_s, best.layout.tp)
    assert len(priced) == 1


def test_an_edit_that_cannot_be_made_spoils_only_its_row():
    rows = rows_of(points=[{}, {"experts": 4}, {"gemm_efficiency": 2}, {"compile": True}])
    assert [row["status"] for row in rows] == ["ok", "invalid", "invalid", "ok"]
    assert "has no experts" in rows[1]["error"] and "gemm_efficiency" in rows[2]["error"]
    with pytest.raises(InputError, match="hbm_gb_per_s changes a GPU, but gpu is missing"):
        rows_of("burst", {"graph": "vgg16", "gpus": 2, "global_batch": 2}, hbm_gb_per_s=[900])


def test_a_figure_holds_over_the_calibrations():
    measured = Calibration(gpu="h100", hardware={"nvlink_gb_per_s": 300.0})
    [row] = rows_of(job=JOB | {"calibration": measured, "tp": 4}, nvlink_gb_per_s=[100])
    slow = H100.replace(nvlink_gb_per_s=100)
    assert row["step_time_s"] == simulate(**JOB | {"gpu": slow}, tp=4).step_time_s


@pytest.mark.parametrize("planner", ["simulate", "plan"])
def test_the_batch_for_each_gpu(planner):
    job = without("global_batch") | {"tp": 2}
    rows = rows_of(planner, job, gpus=[2, 4], batch_per_gpu=[0.25, 2])
    assert [row["global_batch"] for row in rows] == [0.5, 4, 1, 8]
    assert rows[0]["status"] == "invalid" and "global_batch" in rows[0]["error"]
    assert rows[3]["label"] == "gpus=4, batch_per_gpu=2"
    [same] = rows_of(planner, job | {"gpus": 4, "global_batch": 8})
    assert rows[3]["step_time_s"] == same["step_time_s"]
    with pytest.raises(InputError, match="keep one"):
        rows_of(planner, batch_per_gpu=[1])


def test_dp_and_grad_accum_are_read_as_simulate_reads_them():
    points = [{"grad_accum": 1}, {"grad_accum": 2}, {"grad_accum": 3}, {"dp": 8}]
    points += [{"grad_accum": 2, "micro_batch": 2}]
    rows = rows_of(points=points, tp=[1, 2])
    assert [row["status"] == "ok" for row in rows] == [1, 1, 1, 1, 0, 0, 0, 1, 0, 1]
    for index, row in enumerate(rows):
        try:
            expected = simulate(**JOB, **points[index // 2], tp=row["tp"]).step_time_s
        except InputError as error:
            expected = str(error)
        assert expected == (row["error"] or row["step_time_s"])


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pa.table])
def test_points_as_a_table(kind):
    columns = {"gpus": [8, None, 4], "schedule": [None, "gpipe", "1f1b"], "pp": [1, 2, 2]}
    columns |= {"label": ["a", None, "007"], "compiled": [True, False, None]}
    listed = [
        {name: cells[at] for name, cells in columns.items() if cells[at] is not None}
        for at in range(3)
    ]
    rows = rows_of(points=kind(columns), tp=pd.Series([1, 2]))
    assert rows == rows_of(points=listed, tp=[1, 2])
    assert [row["gpus"] for row in rows[::2]] == [8, 16, 4]
    assert (rows[0]["label"], rows[4]["label"]) == ("a", "007")
    assert {"gpus=16", "schedule=gpipe"} <= set(rows[2]["label"].split(", "))
    assert rows[2]["label"] == rows[3]["label"]


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (pd.DataFrame({"tp": []}), "one length, above 0"),
        ({"tp": [1], "pp": [1, 2]}, "one length"),
        (pd.DataFrame({"seq_length": [1]}), "Did you mean 'seq_len'"),
        (pd.DataFrame({"tp": [1.5]}), "tp is 1.5; it must be a whole number"),
        (pd.DataFrame([[1, 2]], columns=["tp", "tp"]), "two columns named 'tp'"),
    ],
)
def test_a_bad_table_of_points(points, message):
    with pytest.raises(InputError, match=message):
        rows_of(points=points)


def test_a_searchs_table_holds_its_plans_and_serves_as_points():
    found = plan(**JOB, top=4)
    rows = found.table.to_pylist()
    assert [(r["rank"], r["label"], r["step_time_s"]) for r in rows] == [
        (rank, each.caption, each.step_time_s) for rank, each in enumerate(found.plans, 1)
    ]
    swept = run_sweep({"inputs": JOB, "top": 4}, workers=1).plans
    shared = [name for name in found.table.column_names if name in swept.column_names]
    shared.remove("label")
    assert len(shared) > 30 and found.table.select(shared) == swept.select(shared)
    again = rows_of(points=found.table.select(["label", "tp", "pp", "micro_batch"]))
    assert [row["label"] for row in again] == [row["label"] for row in rows]


def test_edited_models_and_gpus_are_told_apart():
    wide = MIXTRAL.replace(layers=2, experts=MIXTRAL.experts.replace(count=16))
    mine = [MIXTRAL.replace(name="mine", layers=layers) for layers in (1, 2)]
    rows = rows_of(model=[MIXTRAL, wide, *mine], gpu=["h100", H100.replace(bf16_tflops=500)])
    assert [row["model"] for row in rows[::2]] == [
        "mixtral-8x7b",
        "mixtral-8x7b (layers=2, experts=16)",
        "mine (layers=1)",
        "mine (layers=2)",
    ]
    assert rows[1]["label"] == "model=mixtral-8x7b, gpu=h100 (bf16_tflops=500)"
    hybrid = load_model("granite-4.0-h-small")
    (row,) = rows_of(model=[hybrid.replace(blocks=hybrid.blocks[:2])])
    assert row["model"] == "granite-4.0-h-small (edited)"
    links = [Calibration(hardware={"network_gbps": rate}) for rate in (50.0, 90.0)]
    assert rows_of(calibration=links)[1]["calibration"] == "Calibration (network_gbps=90)"


def test_a_label_stays_text_and_costs_no_rerun(tmp_path):
    study = {"planner": "simulate", "inputs": JOB}
    run_sweep(study, out=tmp_path)
    sweep = run_sweep(study | {"points": [{"label": "=1+1"}, {"label": 'a,"b"'}]}, out=tmp_path)
    assert sweep.reused == 2
    sweep.to_csv(path := tmp_path / "rows.csv")
    rows = csv.DictReader(path.read_text().splitlines())
    assert [row["label"] for row in rows] == ["'=1+1", 'a,"b"']


COSTS = """
from shardwright import CostModel
FACTOR = {}
slow = CostModel(name="slow", memory_bound=lambda moved_bytes, builtin_s: FACTOR * builtin_s)
"""


def test_a_cost_model_in_a_study_file_crosses_processes_and_counts_by_its_code(tmp_path):
    lines = [f"inputs.{name} = {json.dumps(value)}" for name, value in without("gpus").items()]
    lines += ['inputs.cost_model = "costs.py:slow"', "grid.gpus = [4, 8]", 'planner = "simulate"']
    (study := tmp_path / "study.toml").write_text("\n".join(lines))
    sweeps = []
    for factor, workers in ((3, 2), (3, 1), (1, 1)):
        (tmp_path / "costs.py").write_text("\n" * workers + COSTS.format(factor))
        where = {"out": tmp_path / "rows", "workers": workers, "processes": True}
        sweeps.append(run_sweep(study, allow_code=True, **where))
    assert [sweep.reused for sweep in sweeps] == [0, 2, 0]
    slow, _, plain = (sweep.table["step_time_s"][1].as_py() for sweep in sweeps)
    assert slow > plain == pytest.approx(simulate(**JOB | {"gpus": 8}).step_time_s)
    with pytest.raises(InputError, match="--allow-code"):
        run_sweep(study)


def test_a_cost_model_travels_with_the_values_that_it_was_made_with(monkeypatch):
    import pickle

    from shardwright.hardware import cost_model

    factor = 2.0
    model = CostModel(memory_bound=lambda _, builtin_s: factor * builtin_s)
    factor = 5.0
    study = {"planner": "simulate", "inputs": JOB}
    here = run_sweep(study, cost_model=model).table
    assert here["step_time_s"][0].as_py() == simulate(**JOB, cost_model=model).step_time_s
    monkeypatch.setattr(cost_model, "_known", {})
    restored = pickle.loads(pickle.dumps(model))
    assert restored is not model and restored.digest == model.digest
    assert run_sweep(study, cost_model=restored).table == here


def test_a_digest_follows_all_that_a_function_reads(monkeypatch):
    def digest(rate=1.0, table=(1, 2), inner=3.0, power=2):
        module = types.ModuleType("fabric")
        module.RATE, module.UNUSED = rate, object()
        monkeypatch.setitem(sys.modules, "fabric", module)
        array, helper = np.array(table), numba.njit(lambda s: s * inner)
        return code_digest(lambda s, k=power: helper(np.sqrt(s)) ** k * module.RATE * array[0])

    changed = [digest(rate=2.0), digest(table=(1, 3)), digest(inner=4.0), digest(power=3)]
    assert digest() == digest() and len({digest(), *changed} - {None}) == 5
    opaque = object()
    assert code_digest(lambda: opaque) is None


def test_a_cluster_of_two_kinds_is_a_point_like_any_other(tmp_path, monkeypatch):
    (tmp_path / "mine.toml").write_text('base = "a100"\nhbm_gb_per_s = 900')
    clusters = ["h100:16", "h100:8+a100:16", "h100:8+mine.toml:8"]
    job = {"model": "gpt2", "batch_per_gpu": 2, "seq_len": 512, "tp": 1, "cp": 1}
    study = {"inputs": job, "grid": {"gpu": clusters}}
    (tmp_path / "study.toml").write_text(tomli_w.dumps(study))
    rows = run_sweep(tmp_path / "study.toml", workers=1).table.to_pylist()
    assert [(row["gpus"], row["global_batch"]) for row in rows] == [(16, 32), (24, 48), (16, 32)]
    monkeypatch.chdir(tmp_path)
    for row, gpu in zip(rows, clusters, strict=True):
        best = plan("gpt2", gpu=gpu, global_batch=row["global_batch"], seq_len=512, tp=1, cp=1).best
        assert (row["label"], row["step_time_s"]) == (f"gpu={gpu}", best.step_time_s)
        assert row["gpu_order"] == (best.layout.gpu_order_label or None)

    mixed = JOB | {"gpu": "h100:8+a100:8"}
    fits, invalid = rows_of(job=mixed, pp=[2, 5])
    assert fits["step_time_s"] == simulate(**mixed, pp=2).step_time_s
    assert (invalid["status"], invalid["step_time_s"]) == ("invalid", None)
    assert "is for one kind of GPU" in rows_of("plan", mixed, hbm_gb_per_s=[900])[0]["error"]
    with pytest.raises(InputError, match="has 16 GPUs, but gpus is 8"):
        rows_of(job=mixed | {"gpus": 8})
