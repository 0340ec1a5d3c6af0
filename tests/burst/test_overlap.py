"""The default accounting: separate passes, overlapped sync, the host, the optimizer and memory."""

import itertools
import math
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shardwright as sw
from burst_checker import check_plan, random_graph
from shardwright import GraphBuilder, NothingFitsError, plan_burst
from shardwright.job.framework import load_framework
from shardwright.kernels.overlap import Dealers, propose
from shardwright.planners.burst.accounting import Accounting
from shardwright.planners.burst.overlap.costs import StepCosts
from shardwright.planners.burst.overlap.search import LIMITS
from shardwright.planners.burst.splits import candidate_splits

GPT2 = {"seq_len": 512}


def branching_graph(seed, blocks=2):
    """Blocks of parallel chains, timed by the hardware model, so that the host counts."""
    rng, net = np.random.default_rng(seed), GraphBuilder(f"branches {seed}")
    x = net.conv2d(net.input((3, 32, 32)), 64, 3, padding=1)
    for _ in range(blocks):
        ends = []
        for length in rng.integers(0, 4, rng.integers(2, 4)):
            ends.append(x)
            for filters in 2 ** rng.integers(4, 10, length):
                ends[-1] = net.activation(net.conv2d(ends[-1], int(filters), 3, padding=1))
        x = net.concat(ends)
    net.linear(net.flatten(net.max_pool(x, 8)), 1000)
    return net.build()


def cluster(seed):
    return ({}, {"gpus_per_node": 2}, {"network_gbps": 100, "latency_us": 10})[seed % 3]


@pytest.mark.parametrize(
    ("model", "gpus", "batch", "more"),
    [
        ("vgg16", 1, 8, {}),
        ("vgg16", 16, 64, {"gpu": "a100", "optimizer": "sgd"}),
        ("resnet50", 64, 256, {}),
        ("inception_v3", 8, 1024, {"channels_last": True}),
        ("unet", 24, 48, {"precision": "fp32"}),
        ("vit_b", 1024, 8192, {"cuda_graphs": "full_iteration"}),
        ("gpt2", 16, 32, GPT2),
        ("gpt2", 4, 4, GPT2 | {"framework": "megatron"}),
        ("llama-3.2-1b", 8, 8, GPT2 | {"method": "lora"}),
    ],
)
def test_the_baseline_is_the_ddp_of_shard(model, gpus, batch, more):
    job = {"gpus": gpus, "global_batch": batch, "gpu": "h100"} | more
    ddp = sw.plan_sharding(model, **job, micro_batch=batch // gpus, work_cap=0).baselines[0]
    plan = plan_burst(model, **job, baseline="data-parallel")
    assert ddp.name == "DDP"
    assert plan.step_time_s == plan.data_parallel_s == pytest.approx(ddp.step_time_s, rel=0.005)
    assert plan.peak_bytes == pytest.approx(ddp.peak_bytes, rel=0.03)


def test_a_step_by_hand():
    """Each layer takes 1 ms forward and 2 back, and its 40 MB of gradients 40 ms on two GPUs."""
    net = GraphBuilder("two")
    x = net.input((1,))
    for _ in range(2):
        times = dict.fromkeys((1, 2), (1e-3, 2e-3))
        x = net.layer([x], (500_000,), parameters={"weight": (10**7,)}, times_s=times)
    free = {"overlap_cost": 0, "step_overhead_ms": 0, "host_collective_us": 0}
    fsdp = load_framework("fsdp")
    job = {
        "framework": fsdp.replace(constants=fsdp.constants.replace(**free)),
        "gpu": sw.load_hardware("a100").replace(hbm_gb_per_s=10**9, kernel_latency_us=0),
        "gpus": 4,
        "global_batch": 2,
        "network_gbps": 8,
        "latency_us": 0,
    }

    def step_ms(*layers):
        return 1e3 * plan_burst(net.build(), **job, layers=layers).step_time_s

    assert step_ms(1, 1) == pytest.approx(6, abs=0.01)
    # The second layer's all-reduce starts after 4 ms, and the first one's queues behind it.
    assert step_ms(2, 2) == pytest.approx(4 + 40 + 40, abs=0.01)
    # A sample's 1 MB takes 1 ms each way, and holds up the first all-reduce. Then the two overlap.
    assert step_ms(2, [2, 3]) == pytest.approx(3 + 2 + 1 + 2 + 40, abs=0.01)
    # The gradient need not wait for the all-reduce that is under way.
    assert step_ms(1, 2) == pytest.approx(3 + 2 + 1 + 40, abs=0.01)


@pytest.mark.parametrize("seed", range(12))
def test_any_graph_gets_a_legal_plan(seed):
    graph = random_graph(seed, 3 + seed) if seed % 2 else branching_graph(seed)
    limit = (1, 1.3, 2, None)[seed // 3]
    job = {"gpus": (3, 4, 7, 8, 12)[seed % 5], "global_batch": 16, "amplification": limit}
    job |= cluster(seed) | {"splits": "sample,spatial,filter" if seed % 6 == 0 else "sample"}
    plan = plan_burst(graph, **job)
    check_plan(plan, limit=limit)
    check_plan(plan_burst(graph, **job, baseline="random", seed=seed), limit=None)
    assert limit or plan.step_time_s <= plan.data_parallel_s
    assert pickle.loads(pickle.dumps(plan)).to_dict() == plan.to_dict()


@pytest.mark.parametrize("seed", range(4))
def test_the_cores_replay_is_the_engines(seed):
    graph = random_graph(seed, 9) if seed % 2 else branching_graph(seed)
    job = plan_burst(graph, gpus=8, global_batch=16, **cluster(seed)).job
    costs, accounting = StepCosts(job), Accounting(job)
    splits = candidate_splits(job.limits.replace(gpus=4))
    limits = np.array([math.inf, 1.5])
    found = propose(costs.tables(splits), 8, limits, math.inf, math.inf, 10**9, Dealers())
    assert seed % 2 or found.placed[:, 1].any(), "some leave rank 0"
    for step_s, placed in list(zip(found.step_s, found.placed, strict=True))[::3]:
        priced = accounting.price(costs.placement(splits, placed))
        assert priced.step_time_s == pytest.approx(step_s + costs.overhead_s, rel=1e-12)


@pytest.mark.parametrize("seed", range(4))
def test_more_gpus_or_a_looser_limit_never_give_a_slower_plan(seed):
    rng = np.random.default_rng(seed)
    graph = random_graph(seed, 8) if seed % 2 else branching_graph(seed, 1)
    job = {"global_batch": int(rng.integers(12, 200)), "exempt_us": 100, **cluster(seed // 2)}
    counts = [1, *np.sort(rng.choice(np.arange(2, 20), 3, replace=False)).tolist()]
    limits = [*np.sort(rng.uniform(1, 3, 2)).tolist(), None]
    steps = [
        [plan_burst(graph, **job, gpus=gpus, amplification=limit).step_time_s for limit in limits]
        for gpus in counts
    ]
    for series in (*steps, *zip(*steps, strict=True)):
        assert all(b <= a * (1 + 1e-9) for a, b in itertools.pairwise(series))


@pytest.mark.parametrize("seed", range(4))
def test_a_looser_limit_keeps_every_proposal(seed):
    graph = random_graph(seed, 12) if seed % 2 else branching_graph(seed, 1)
    job = plan_burst(graph, gpus=8, global_batch=7, work_cap=0, exempt_us=0, **cluster(seed)).job
    tables = StepCosts(job).tables(candidate_splits(job.limits.replace(gpus=4)))

    def family(limit):
        limits = LIMITS[limit >= LIMITS][::-1].copy()
        found = propose(tables, 4, limits, math.inf, math.inf, 10**12, Dealers())
        return {placed.tobytes() for placed in found.placed}

    assert family(1.3) <= family(2) <= family(3) <= family(math.inf)


def test_a_guess_is_dealt_out_though_another_s_lanes_gave_it_before():
    net = GraphBuilder("three branches")

    def layer(inputs, outputs, weights, one_us, many_us):
        times = {1: (one_us / 1e6, 2 * one_us / 1e6), 64: (many_us / 1e6, 2 * many_us / 1e6)}
        return net.layer(inputs, (outputs,), parameters={"weight": (weights,)}, times_s=times)

    fork = layer([net.input((1,))], 20_959, 10_329_115, 108, 1_763)
    ends = [
        layer([fork], 468_937, 1_169_726, 370, 18_624),
        layer([fork], 3_456, 10_773, 452, 8_591),
        layer([fork], 375_775, 9_764_702, 109, 3_386),
    ]
    layer(ends, 22_092, 3_022, 361, 20_048)
    job = {"gpus": 4, "global_batch": 7, "gpus_per_node": 4}
    tight, loose = (plan_burst(net.build(), **job, amplification=limit) for limit in (2, None))
    assert loose.step_time_s <= tight.step_time_s


def test_stages_keep_a_tied_head_with_its_table():
    job = {"gpu": "a100-40gb", "global_batch": 4, "seq_len": 4096}
    few, many = (plan_burst("llama-3.2-1b", gpus=gpus, **job) for gpus in (8, 32))
    assert many.step_time_s <= few.step_time_s
    for plan in (few, many):
        assert plan.fits
        assert plan.layers[0].ranks == plan.layers[-1].ranks
        assert set(plan.layers[1].ranks).isdisjoint(plan.layers[9].ranks)


def test_the_advice_names_a_limit_that_keeps_a_plan_from_fitting():
    job = {"gpu": "rtx4090", "gpus": 16, "global_batch": 8, "seq_len": 2048}
    with pytest.raises(NothingFitsError, match="a looser amplification limit"):
        plan_burst("llama-3.2-1b", amplification=1.2, **job)
    assert plan_burst("llama-3.2-1b", amplification=None, **job).fits


def test_resnet_is_never_slower_on_more_gpus():
    plans = [plan_burst("resnet50", gpus=gpus, global_batch=96) for gpus in (6, 8, 16)]
    assert plans[0].step_time_s >= plans[1].step_time_s >= plans[2].step_time_s


def test_launches_that_a_busy_gpu_hides_are_no_waste():
    job = {"graph": "resnet50", "gpus": 64, "global_batch": 4096, "gpu": "h100"}
    plan = plan_burst(**job)
    assert plan_burst(**job, baseline="data-parallel").within_limit
    assert plan.step_time_s <= plan.data_parallel_s


def test_gpus_that_only_wait_for_the_host_are_waste():
    """Eight GPUs take as long as one, so they hold eight times as much."""
    job = {"graph": branching_graph(0), "global_batch": 8, "exempt_us": 0}
    one, eight = (plan_burst(**job, gpus=gpus, baseline="data-parallel") for gpus in (1, 8))
    assert eight.step_time_s > 0.95 * one.step_time_s
    assert eight.amplification == pytest.approx(8, rel=0.05)
    passes_s = one.layers[0].backward_finish_s  # they also cast weights and pack gradients
    assert 0.9 * passes_s < sum(layer.compute_s for layer in one.layers) <= passes_s


def test_branches_take_lanes_of_unequal_width():
    """Only the first branch gains from a second GPU, and all three then take as long."""
    net = GraphBuilder("unequal")
    quick, fixed = (dict.fromkeys((1, 4), (seconds, seconds)) for seconds in (1e-6, 10e-3))
    scaling = {1: (8e-3, 8e-3), 2: (10e-3, 10e-3), 4: (20e-3, 20e-3)}
    fork = net.layer([net.input((1,))], (1,), times_s=quick)
    branches = [net.layer([fork], (1,), times_s=times) for times in (scaling, fixed, fixed)]
    net.layer(branches, (1,), times_s=quick)
    plan = plan_burst(net.build(), gpus=4, global_batch=4, amplification=None)
    check_plan(plan, limit=None)
    assert [len(layer.ranks) for layer in plan.layers[1:4]] == [2, 1, 1]
    assert plan.gap < 0.02


def test_a_narrower_plan_spreads_its_branches_over_the_node():
    """The limit allows the first layers six GPUs, and the blocks then run on four and four."""
    plan = plan_burst("inception_v3", gpus=8, global_batch=256)
    assert max(len(layer.ranks) for layer in plan.layers) == 6
    assert {rank for layer in plan.layers for rank in layer.ranks} == set(range(8))
    assert plan.gap <= 0.15


def test_a_gate_does_not_hide_a_branch():
    """Each gate reads one layer twice. Only the first layer gains from six GPUs, and the two
    branches then need four each."""
    net = GraphBuilder("gated")
    quick = dict.fromkeys((1, 24), (1e-6, 1e-6))
    first = {3: (30e-3, 30e-3), 4: (10e-3, 10e-3), 24: (60e-3, 60e-3)}
    branch = {3: (40e-3, 40e-3), 6: (10e-3, 10e-3), 8: (14e-3, 14e-3), 24: (40e-3, 40e-3)}
    x = net.layer([net.input((1,))], (1,), times_s=first)
    for _ in range(3):
        x = net.layer([x, x], (1,), times_s=quick)
    net.layer([net.layer([x], (1,), times_s=branch) for _ in range(2)], (1,), times_s=quick)
    plan = plan_burst(net.build(), gpus=8, global_batch=24, amplification=None)
    assert [len(plan.layers[at].ranks) for at in (0, 4, 5)] == [6, 4, 4]
    assert {*plan.layers[4].ranks, *plan.layers[5].ranks} == set(range(8))


def test_a_change_of_width_hides_behind_other_branches():
    """Each branch shrinks its tensor, so it can send that to the node while the next one runs."""
    plan = plan_burst("inception_v3", gpus=12, global_batch=768, gpu="h100")
    check_plan(plan, limit=2)
    assert [len(plan.layers[at].ranks) > 8 for at in (0, -1)] == [True, False]
    assert plan.gap <= 0.15


@pytest.mark.parametrize(
    ("gpus", "batch", "width", "firsts"),
    [
        pytest.param(64, 64, 8, (0, 8, 16), id="a cut sends the residual once"),
        pytest.param(24, 96, 12, (0, 12), id="two stages share a node"),
        pytest.param(48, 200, 23, (0, 24), id="the widest that the limit allows"),
    ],
)
def test_stages_share_the_optimizer_as_well_as_by_hand(gpus, batch, width, firsts):
    graph, job = sw.load_graph("vit_b"), {"gpus": gpus, "global_batch": batch}
    blocks = np.cumsum([layer.name.endswith(".norm1") for layer in graph.layers]).clip(1) - 1
    starts = [firsts[block * len(firsts) // 12] for block in blocks]
    by_hand = plan_burst(graph, **job, layers=[list(range(at, at + width)) for at in starts])
    found = plan_burst(graph, **job)
    assert by_hand.within_limit
    assert found.step_time_s <= by_hand.step_time_s * 1.005
    assert found.gap <= 0.15


def test_inception_is_near_its_bound_and_runs_branches_side_by_side():
    plan = plan_burst("inception_v3", gpus=8, global_batch=32, gpu="h100")
    check_plan(plan, limit=2)
    assert 0 < plan.gap < 0.1
    assert not plan.optimal
    assert plan.speedup > 1.3


def test_branches_spread_over_more_gpus_than_there_are_samples():
    alone, spread = (plan_burst(branching_graph(0), gpus=gpus, global_batch=1) for gpus in (1, 4))
    assert spread.step_time_s < 0.9 * alone.step_time_s


def test_the_search_keeps_within_the_gpu():
    job = {"gpus": 8, "global_batch": 8, "seq_len": 512}
    plan = plan_burst("llama-3.1-8b", **job, amplification=None)
    check_plan(plan, limit=None)
    assert (plan.fits, plan.data_parallel_fits) == (True, False)
    with pytest.raises(NothingFitsError, match="DDP needs") as refusal:
        plan_burst("llama-3.1-8b", **job, memory_gib=40)
    assert refusal.value.nearest.fits is False


def test_less_memory_changes_the_plan():
    job = {"graph": "vgg16", "gpus": 8, "global_batch": 256, "amplification": None}
    roomy = plan_burst(**job)
    tight = plan_burst(**job, memory_gib=roomy.gpu.memory_gib - roomy.free_memory_gib - 0.1)
    check_plan(tight, limit=None)
    assert tight.peak_bytes < roomy.peak_bytes
    assert tight.step_time_s >= roomy.step_time_s


def test_layers_that_share_a_weight_stay_together_or_pay():
    job = {"graph": "gpt2", "gpus": 8, "global_batch": 32, **GPT2}
    plan = plan_burst(**job)
    assert plan.layers[0].ranks == plan.layers[-1].ranks
    apart = plan_burst(**job, layers=[1] + [8] * 13)
    assert "all-reduce of shared weight 0" in " ".join(apart.timeline().tasks.names)
    assert apart.step_time_s > plan.step_time_s


def test_an_old_plan_opens_with_no_overlap_and_says_how_to_change_that():
    path = Path(__file__).parents[1] / "samples" / "burst-plan.json"
    old, new = sw.load_plan(path), sw.load_plan(path, overlap=True)
    assert (old.overlap, old.framework.name) == (False, "none")
    assert "--overlap" in " ".join(old.notes)
    assert (new.overlap, new.framework.name) == (True, "fsdp")
    assert [own.ranks for own in new.layers] == [own.ranks for own in old.layers]


def test_cuda_graphs_are_said_to_be_idle_with_no_overlap():
    job = {"graph": "vgg16", "gpus": 2, "global_batch": 4, "overlap": False}
    plain, graphed = plan_burst(**job), plan_burst(**job, cuda_graphs="layers")
    assert graphed.step_time_s == plain.step_time_s
    assert "These have no effect here: cuda_graphs." in graphed.notes
    assert plan_burst(**job, channels_last=True).step_time_s < plain.step_time_s


def test_the_command_never_imports_numba():
    command = "-X importtime -m shardwright burst vgg16 --gpus 2 --global-batch 4"
    done = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True)
    assert done.returncode == 0
    assert "numpy" in done.stderr
    assert "numba" not in done.stderr
