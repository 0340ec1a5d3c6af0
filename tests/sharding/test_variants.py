"""Accumulation, hybrid sharding and offload, as the search chooses among them."""

import json
import pickle
from itertools import product

import pytest

import shardwright as sw
from shardwright.files.display import GIB
from shardwright.kernels.sharding import Choice, Choices, price
from shardwright.planners.sharding.chain import chain_of
from shardwright.planners.sharding.tables import build_tables
from shardwright.planners.sharding.variants import Variant

QUICK = {"work_cap": 100_000}
LLAMA = {"model": "llama-3.1-8b", "gpus": 8, "global_batch": 512, "seq_len": 4096, **QUICK}
SLOW_NETWORK = {"model": "llama-3.2-1b", "gpus": 32, "global_batch": 256, "seq_len": 4096}
SLOW_NETWORK |= {"network_gbps": 10, "cap_gib": 18, **QUICK}


def two_blocks(*, batch_norm=False):
    net = sw.GraphBuilder("two")
    x = net.input((256, 512))
    for block, width in enumerate((8192, 2048)):
        with net.module(f"blocks.{block}"):
            y = net.activation(net.linear(x, width), "gelu")
            x = net.linear(net.batch_norm(y) if batch_norm else y, 512)
    return net.build()


def every_plan():
    """Of a root with no parameters and two blocks."""
    timings = [(0, 0, 0), *((1, lead, 0) for lead in range(3)), *product([2], range(3), range(2))]
    for root, first, again in product(range(2), timings, product(range(2), repeat=2)):
        for joins, second in [(1, first), *((0, own) for own in timings)]:
            units = (
                Choice(root),
                Choice(first[0], again[0], 0, *first[1:]),
                Choice(second[0], again[1], joins, *second[1:]),
            )
            yield from (Choices(units, *own) for own in product((1, 2, 3), (0, 1)))


def test_the_search_over_micro_batches_and_groups_equals_brute_force():
    size = {"gpus": 8, "gpus_per_node": 2, "global_batch": 32, "network_gbps": 100}
    graph, plans = two_blocks(), list(every_plan())
    job = sw.plan_sharding(graph, **size, work_cap=0).job
    everything = [
        (priced.peak_bytes, priced.step_time_s)
        for variant in product((1, 2, 4), (2, 4, 8))
        for priced in price(build_tables(chain_of(job, Variant(*variant))), plans)
    ]
    least, chosen = min(everything)[0], set()
    for cap in (least * factor for factor in (1, 1.1, 1.3, 1.6, 2, 4)):
        best_s = min(seconds for peak, seconds in everything if peak <= cap)
        plan, hasty = (
            sw.plan_sharding(graph, **size, cap_gib=cap / GIB, work_cap=work) for work in (10**7, 0)
        )
        assert plan.optimal
        assert plan.step_time_s == pytest.approx(best_s, rel=1e-9)
        assert hasty.lower_bound_s <= best_s * (1 + 1e-9)
        chosen.add((plan.micro_batch, plan.shard_group))
    assert len(chosen) > 2
    with pytest.raises(sw.NothingFitsError, match="No plan fits") as refusal:
        sw.plan_sharding(graph, **size, cap_gib=(least - 1) / GIB)
    assert refusal.value.nearest.peak_bytes == least


def test_a_large_batch_accumulates():
    plan = sw.plan_sharding(**LLAMA)
    assert plan.fits
    assert plan.micro_batch * plan.accumulation_steps == 64 > plan.micro_batch
    assert plan.step_time_s < min(point.step_time_s for point in plan.baselines if point.fits)
    assert f"over {plan.accumulation_steps} micro-batches of {plan.micro_batch}" in str(plan)
    assert f"/ {plan.accumulation_steps})" in plan.launch().code
    assert plan.timeline().makespan_s == pytest.approx(plan.step_time_s)
    assert sum(plan.time_breakdown_s().values()) == pytest.approx(plan.step_time_s)
    assert plan.to_dict()["accumulation_steps"] == plan.accumulation_steps


def test_a_slow_network_is_crossed_once_a_step(tmp_path):
    plan = sw.plan_sharding(**SLOW_NETWORK)
    assert plan.shard_group == 8
    assert plan.step_time_s < sw.plan_sharding(**SLOW_NETWORK, shard_group=32).lower_bound_s
    crossings = [c["name"] for c in plan.to_dict()["collectives"] if c["kind"] == "all-reduce"]
    assert {name.rpartition(" ")[2] for name in crossings} == {str(plan.accumulation_steps)}

    plan.save(path := tmp_path / "plan.json")
    assert sw.load_plan(path) == plan
    pinned = sw.load_plan(path, micro_batch=4, shard_group=16)
    assert (pinned.messages, pinned.micro_batch, pinned.shard_group) == (plan.messages, 4, 16)
    larger = sw.load_plan(path, gpus=64, global_batch=1024)
    assert (larger.micro_batch, larger.shard_group) == (plan.micro_batch, 8)

    saved = json.loads(path.read_text())
    path.write_text(json.dumps(saved | {"micro_batch": 3}))
    with pytest.raises(sw.InputError, match=r"micro_batch \(3\) must divide .* try 2"):
        sw.load_plan(path)
    del saved["micro_batch"], saved["shard_group"]
    path.write_text(json.dumps(saved))
    assert (sw.load_plan(path).accumulation_steps, sw.load_plan(path).shard_group) == (1, 32)


def test_batch_norm_accumulates_only_if_it_must_and_says_so():
    graph, size = two_blocks(batch_norm=True), {"gpus": 2, "global_batch": 32, **QUICK}
    least = sw.plan_sharding(graph, **size, micro_batch=16).frontier[0].peak_bytes
    whole, forced = (sw.plan_sharding(graph, **size, cap_gib=least / GIB * s) for s in (1, 0.8))
    assert (whole.accumulation_steps, "batch norm" in str(whole)) == (1, False)
    assert f"over {forced.micro_batch} samples, not each GPU's 16" in forced.notes[0]
    assert "batch norm" in sw.memory_timeline(graph, batch=16, micro_batch=4).notes[0]


def test_the_error_carries_the_nearest_plan_and_a_count_of_gpus_that_works():
    job = LLAMA | {"cap_gib": 12}
    with pytest.raises(sw.NothingFitsError, match=r"(\d+) GPUs") as refusal:
        sw.plan_sharding(**job)
    error = pickle.loads(pickle.dumps(refusal.value))
    assert (error.nearest.fits, error.nearest.micro_batch) == (False, 1)
    assert max(error.nearest.timeline().peak_bytes.values()) == error.nearest.peak_bytes > 12 * GIB
    gpus = int(str(error).partition(" GPUs")[0].rpartition(" ")[2])
    assert sw.plan_sharding(**job | {"gpus": gpus, "global_batch": gpus}).fits


def test_host_memory_is_a_second_limit():
    """Each copy has fp32 weights, gradients and two moments there: 16 bytes a parameter."""
    job = SLOW_NETWORK | {"offload": "weights+optimizer", "global_batch": 32}
    copy_gib = 16 * sw.load_model("llama-3.2-1b").parameters / GIB
    plan = sw.plan_sharding(**job, shard_group=16, host_memory_gib=copy_gib * 0.51)
    assert (plan.host_memory_gib, plan.fits) == (pytest.approx(copy_gib / 2), True)
    with pytest.raises(sw.NothingFitsError, match="No plan fits in host memory"):
        sw.plan_sharding(**job, shard_group=8, host_memory_gib=copy_gib * 0.51)
    assert sw.plan_sharding(**job, host_memory_gib=copy_gib * 0.26).shard_group == 32
    assert {message.mode for message in plan.messages} <= {"keep", "regather"}
    with pytest.raises(sw.NothingFitsError, match="--host-memory-gib 5;") as refusal:
        sw.plan_sharding(**job, host_memory_gib=1)
    assert not refusal.value.nearest.fits
    assert not sw.memory_timeline("llama-3.2-1b", offload="weights", host_memory_gib=1).fits


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"micro_batch": 5}, r"must divide each GPU's share of the batch \(64\); try 4"),
        ({"micro_batch": 0}, "micro_batch is 0"),
        ({"shard_group": 3}, r"must divide gpus \(8\); try 2"),
        ({"shard_group": 4, "framework": "deepspeed"}, "has no shard_group"),
        ({"micro_batch": 1, "optimizer_in_backward": True}, "a step has one micro-batch"),
    ],
)
def test_bad_pins_are_explained(settings, message):
    with pytest.raises(sw.InputError, match=message):
        sw.plan_sharding(**LLAMA | settings)


def test_under_a_cap_above_the_gpu_no_plan_is_said_to_fit():
    job = {"gpus": 8, "global_batch": 64, "seq_len": 8192, "work_cap": 0}
    above, below = (str(sw.plan_sharding("llama-3.1-8b", cap_gib=cap, **job)) for cap in (500, 60))
    assert ("in cap" in above, "in cap" in below) == (True, False)
