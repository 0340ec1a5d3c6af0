"""The trace, the drawings and the memory log."""

import csv
import io
import json
import shutil
import subprocess
from collections import defaultdict
from itertools import pairwise
from xml.etree import ElementTree

import pytest

from shardwright import (
    export_plan,
    load_graph,
    load_model,
    plan_burst,
    plan_sharding,
    simulate,
)
from shardwright.files.display import GIB
from shardwright.models.graph import LayerGraph

JOB = {"gpu": "h100", "gpus": 16, "global_batch": 16, "seq_len": 2048}
ODD_NAME = '=<b>"a" \\N &amp; {x|y}\\'

MAKERS = {
    "interleaved": lambda: simulate("llama-3.1-8b", **JOB, pp=4, virtual_stages=2),
    "zbv": lambda: simulate("llama-3.1-8b", **JOB, pp=2, schedule="zbv", zero_stage=3),
    "sharding": lambda: plan_sharding("resnet50", gpus=8, global_batch=64, work_cap=1000),
    "burst": lambda: plan_burst("resnet50", gpus=1024, global_batch=2048, amplification=2),
}


@pytest.fixture(scope="module", params=MAKERS)
def plan(request):
    return MAKERS[request.param]()


def test_slices_on_a_track_never_overlap(plan):
    events = json.loads(export_plan(plan, "perfetto"))["traceEvents"]
    assert {event["ph"] for event in events} <= {"M", "X", "C"}
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    for spans in tracks.values():
        assert all(a[0] <= a[1] <= b[0] for a, b in pairwise(sorted(spans)))
    assert tracks.keys() <= {(e["pid"], e["tid"]) for e in events if e["name"] == "thread_name"}
    assert sum(map(len, tracks.values())) == (plan.timeline().tasks.duration_s > 0).sum()
    end_us = max(end for spans in tracks.values() for _, end in spans)
    assert end_us == pytest.approx(plan.step_time_s * 1e6, abs=0.1)


def test_the_log_and_the_counters_reach_each_devices_peak(plan):
    peaks = [peak for peak in plan.timeline().peak_bytes.values() if peak]
    counted = defaultdict(float)
    for event in json.loads(export_plan(plan, "perfetto"))["traceEvents"]:
        if event["name"] == "memory: total":
            counted[event["pid"]] = max(counted[event["pid"]], event["args"]["GiB"] * GIB)
    assert list(counted.values()) == pytest.approx(peaks, rel=1e-5)
    if peaks:
        logged = defaultdict(int)
        for device, _, _, total, *parts in [*csv.reader(io.StringIO(export_plan(plan, "memory")))][
            1:
        ]:
            assert int(total) == pytest.approx(sum(map(int, parts)), abs=len(parts))
            logged[device] = max(logged[device], int(total))
        assert list(logged.values()) == pytest.approx(peaks)


def drawn(dot):
    """The lines of text that Graphviz draws."""
    if not shutil.which("dot"):
        pytest.skip("needs Graphviz")
    svg = subprocess.run(["dot", "-Tsvg"], input=dot.encode(), capture_output=True, check=True)
    assert not svg.stderr
    return [node.text for node in ElementTree.fromstring(svg.stdout).iterfind(".//{*}text")]


def test_a_v_shaped_pipeline_is_drawn_on_its_gpus():
    lines = drawn(export_plan(MAKERS["zbv"](), "dot"))
    assert [line[4:] for line in lines if line[:3] == "GPU"] == ["0-7", "8-15", "8-15", "0-7"]


def test_the_task_graph_has_every_task_and_edge():
    plan = simulate("gpt2", **JOB | {"seq_len": 1024}, pp=2)
    tasks, dot = plan.timeline().tasks, export_plan(plan, "task-dot")
    assert set(tasks.names) <= set(drawn(dot))
    assert dot.count(" -> ") == len(set(zip(tasks.edge_src, tasks.edge_dst, strict=True)))


def test_names_stay_text_in_drawings():
    body = load_graph("vgg16").to_dict()
    body["layers"][1]["name"] = body["name"] = ODD_NAME
    plan = plan_burst(LayerGraph.from_dict(body), gpus=2, global_batch=4)
    assert f"{plan.layers[1].id} {ODD_NAME}" in drawn(export_plan(plan, "dot"))
    assert f"{plan.layers[1].id} {ODD_NAME}: start" in drawn(export_plan(plan, "task-dot"))
    sharded = plan_sharding(load_model("gpt2").replace(name=ODD_NAME), **JOB, work_cap=0)
    assert f"{ODD_NAME} on 16 GPUs" in drawn(export_plan(sharded, "dot"))
