"""Files that the first release wrote. Every later one must open them, so never rewrite them."""

import json
import shutil
import tomllib
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import shardwright as sw

SAMPLES = Path(__file__).parent / "samples"
PLANS = {
    "layout-plan.json": sw.LayoutPlan,
    "layout-plan-custom-schedule.json": sw.LayoutPlan,
    "burst-plan.json": sw.BurstPlan,
    "sharding-plan.json": sw.ShardingPlan,
}


WORKED_OUT_AGAIN = {"written_by", "prediction", "result", "start_s", "finish_s", "holds", "sends"}


def saved(name):
    return json.loads((SAMPLES / name).read_text())


def assert_holds(new, old, where="the file"):
    """A later release may add keys, but may not lose or change any."""
    if isinstance(old, dict):
        for key in old.keys() - WORKED_OUT_AGAIN:
            assert_holds(new[key], old[key], f"{where}.{key}")
    elif isinstance(old, list):
        for index, (ours, theirs) in enumerate(zip(new, old, strict=True)):
            assert_holds(ours, theirs, f"{where}[{index}]")
    else:
        assert new == old, where


def test_every_kind_has_a_sample_with_a_version():
    headers = [saved(path.name) for path in SAMPLES.glob("*.json")]
    headers += [tomllib.loads((SAMPLES / "calibration.toml").read_text())]
    for path in SAMPLES.rglob("*.parquet"):
        headers += [{k.decode(): v.decode() for k, v in pq.read_schema(path).metadata.items()}]
    assert {int(header["format_version"]) for header in headers} == {1}
    assert {header["kind"] for header in headers} == {
        *("layout-plan", "burst-plan", "sharding-plan"),
        *("layer-graph", "layer-profile", "calibration", "sweep"),
    }


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_opens_whole_and_is_priced_again(name, tmp_path):
    plan = sw.load_plan(SAMPLES / name)
    assert isinstance(plan, PLANS[name])
    assert plan.timeline().makespan_s == pytest.approx(plan.step_time_s)
    assert plan.step_time_s > 0
    plan.save(tmp_path / name)
    assert_holds(json.loads((tmp_path / name).read_text()), saved(name))


def test_a_custom_schedule_keeps_its_order():
    layout = sw.load_plan(SAMPLES / "layout-plan-custom-schedule.json").layout
    assert layout.order == ("0F0,0F1,0B0,0B1", "1F0,1B0,1F1,1I1,1W1")


def test_a_graph_opens_whole(tmp_path):
    graph = sw.load_graph(SAMPLES / "layer-graph.json")
    assert graph.parameter_count == (27 + 1) * 16 + (144 + 1) * 16 + 17 * 16 + (16384 + 1) * 10
    graph.save(tmp_path / "graph.json")
    assert_holds(json.loads((tmp_path / "graph.json").read_text()), saved("layer-graph.json"))


def test_a_profile_sets_the_times():
    """Layer n takes n ms forward and 2n ms backward for each sample."""
    graph = sw.load_graph(SAMPLES / "layer-profile.json")
    plan = sw.plan_burst(graph, gpus=1, global_batch=4)
    assert plan.step_time_s == pytest.approx(4 * 3e-3 * sum(range(1, 8)))


def test_a_calibration_opens_whole_and_applies(tmp_path):
    path = SAMPLES / "calibration.toml"
    calibration = sw.load_calibration(path)
    calibration.save(tmp_path / "again.toml")
    assert_holds(*(tomllib.loads(file.read_text()) for file in (tmp_path / "again.toml", path)))

    def step_time(**parts):
        job = {"gpu": "h100", "gpus": 16, "global_batch": 16, "seq_len": 1024}
        return sw.simulate("llama-3.2-1b", **job, calibration=sw.Calibration(**parts)).step_time_s

    for name, slower in calibration:
        assert step_time(**{name: slower}) > step_time(), name


def test_a_sweep_folder_is_read_and_run_again(tmp_path):
    folder = shutil.copytree(SAMPLES / "sweep", tmp_path / "sweep")
    sw.run_sweep(SAMPLES / "study.toml", out=folder, workers=1, processes=False)
    for name, gpus in (("results.parquet", [2, 4]), ("plans.parquet", [2, 2, 4, 4])):
        old, new = (pq.read_table(place / name) for place in (SAMPLES / "sweep", folder))
        assert set(old.schema) <= set(new.schema)
        assert old["gpus"].to_pylist() == new["gpus"].to_pylist() == gpus
