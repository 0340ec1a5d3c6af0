"""Clusters with several kinds of GPU."""

import itertools
import json
import pickle

import numpy as np
import pytest

from shardwright import (
    InputError,
    NothingFitsError,
    load_hardware,
    load_model,
    load_plan,
    plan,
    plan_sharding,
    simulate,
    simulate_many,
)
from shardwright.frameworks.exports import EXPORTS
from shardwright.job.job import Job
from shardwright.planners.layouts.listing.given import as_columns, as_numbers
from shardwright.planners.layouts.pricing.evaluation import evaluate
from shardwright.planners.layouts.validity.gpu_orders import GpuOrders
from shardwright.planners.layouts.validity.rule import Tier

JOB = {"global_batch": 32, "seq_len": 4096}
MODEL = "llama-3.1-8b"


def every_split(layers, chunks):
    """Only the first and the last stage may be empty."""
    for cuts in itertools.combinations(range(layers + 1), chunks - 1):
        yield tuple(np.diff(cuts, prepend=0, append=layers).tolist())


def brute_force(job, counts, size):
    """The least step time over every degree, schedule, order of the ranks and split."""
    gpus, best = sum(counts.values()), np.inf
    for stage in (n for n in range(1, gpus) if all(count % n == 0 for count in counts.values())):
        ranks = [name for name, count in counts.items() for _ in range(count // stage)]
        rows = [
            (tp, micro_batch, recompute, zero_stage, loops, split)
            for tp, micro_batch, recompute, zero_stage, loops in itertools.product(
                (1, 2), (1, 2), ("none", "full"), (0, 1), (1, 2)
            )
            if stage % tp == 0
            for split in every_split(job.chain.layers, len(ranks) * loops)
        ]
        *axes, splits = zip(*rows, strict=True)
        names = ("tp", "micro_batch", "recompute", "zero_stage", "virtual_stages")
        given = dict(zip(names, axes, strict=True)) | size | {"gpus": gpus, "pp": len(ranks)}
        columns = as_columns(job, {name: as_numbers(name, v) for name, v in given.items()})
        for order in set(itertools.permutations(ranks)):
            found = evaluate(job, columns, Tier.FEATURE, splits, gpu_orders=GpuOrders(job, order))
            if found.outcomes is not None:
                best = found.outcomes.step_time[found.outcomes.fits].min(initial=best)
    return best


@pytest.mark.parametrize("seed", range(24))
def test_the_search_equals_brute_force_on_small_jobs(seed):
    rng = np.random.default_rng(seed)
    sizes = [(1, 1), (2, 2), (1, 2), (2, 4), (1, 3), (1, 1, 1), (2, 1, 1)][seed % 7]
    kinds = rng.choice(["h100", "a100", "l40s", "rtx4090", "a100-40gb"], len(sizes), replace=False)
    counts = dict(zip(kinds.tolist(), sizes, strict=True))
    model = load_model(MODEL).replace(
        layers=int(rng.integers(6, 10)), vocab=int(rng.choice([8192, 128256]))
    )
    size = {"global_batch": int(rng.choice([4, 8, 24])), "seq_len": int(rng.choice([2048, 16384]))}
    cluster = {"gpu": counts, "gpus_per_node": 1, "framework": "megatron"}
    limits = {"tp": [1, 2], "cp": 1, "micro_batch": [1, 2], "recompute": ["none", "full"]}
    limits |= {"zero_stage": [0, 1], "virtual_stages": [1, 2], "sequence_parallel": True}

    best_s = brute_force(Job.of(model, **cluster), counts, size)
    try:
        found_s = plan(model, **cluster, **size, **limits).best.step_time_s
    except NothingFitsError:
        found_s = np.inf
    assert found_s == pytest.approx(best_s, rel=1e-9)


def test_pruning_changes_no_ranking():
    job = {"gpu": "h100:8+a100:16", **JOB, "cp": 1, "micro_batch": 1, "virtual_stages": [1, 2]}
    pruned, whole = plan(MODEL, **job), plan(MODEL, **job, exhaustive=True)
    assert [p.layout for p in pruned.plans] == [p.layout for p in whole.plans]
    assert len({str(p.layout) for p in pruned.plans}) == 10  # one order for each layout


def test_two_names_for_one_gpu_are_priced_as_one_kind():
    twin = load_hardware("h100").replace(name="twin")
    layout = {**JOB, "pp": 4, "tp": 2, "layers_per_stage": [8, 9, 8, 7]}
    mixed = simulate(MODEL, gpu={"h100": 8, twin: 8}, **layout)
    plain = simulate(MODEL, gpu="h100", gpus=16, **layout)
    for figure in ("step_time_s", "mfu", "peak_memory_gib", "free_memory_gib"):
        assert getattr(mixed, figure) == pytest.approx(getattr(plain, figure))
    assert mixed.time_breakdown_s() == pytest.approx(plain.time_breakdown_s())


def test_each_stage_runs_at_its_own_gpus_speed():
    def passes(**cluster):
        tasks = simulate(MODEL, **cluster, **JOB, pp=2, layers_per_stage=[16, 16]).timeline().tasks
        return dict(zip(tasks.names, tasks.duration_s, strict=True))

    mixed = passes(gpu="h100:8+a100:8", gpu_order=["a100", "h100"])
    assert mixed["0F1"] == passes(gpu="a100", gpus=16)["0F1"]
    assert mixed["1F1"] == passes(gpu="h100", gpus=16)["1F1"]


def test_a_send_between_kinds_crosses_the_network_even_in_a_small_cluster():
    job = {**JOB, "pp": 2, "tp": 2, "layers_per_stage": [16, 16]}
    times = [simulate(MODEL, gpu="h100:2+a100:2", network_gbps=rate, **job) for rate in (1, 400)]
    assert times[0].step_time_s > 1.5 * times[1].step_time_s


def test_each_rank_must_fit_its_own_gpu():
    job = {"gpu": "h100:4+l4:4", **JOB, "pp": 2, "tp": 4, "gpu_order": "h100,l4"}
    even, chosen = simulate(MODEL, **job, layers_per_stage=[12, 20]), simulate(MODEL, **job)
    assert even.peak_memory_gib < 40 and not even.fits
    assert "more than the l4's" in str(even)
    assert chosen.peak_memory_gib > load_hardware("l4").memory_gib and chosen.fits


def test_the_breakdown_adds_up_and_mfu_is_over_the_summed_peak():
    found = simulate(MODEL, gpu="h100:8+a100:16", **JOB, pp=3)
    assert sum(found.time_breakdown_s().values()) == pytest.approx(found.step_time_s)
    peak = 8 * load_hardware("h100").bf16_tflops + 16 * load_hardware("a100").bf16_tflops
    assert found.mfu == pytest.approx(24 * found.tflops_per_gpu / peak)


def test_it_says_whether_the_slow_gpus_help():
    worse = plan(MODEL, gpu="h100:8+t4:8", **JOB)
    assert worse.notes[0].startswith("Leaving out the t4 GPUs is better: 8 × h100 alone")
    assert worse.best_subset == plan(MODEL, gpu="h100", gpus=8, **JOB).best
    assert worse.to_dict()["best_subset"]["gpus"] == 8
    assert "t4 has no bf16, so precision is fp16, which needs loss scaling." in worse.notes

    better = plan(MODEL, gpu="h100:8+a100:8", global_batch=256, seq_len=4096)
    assert better.notes[0].startswith("The a100 GPUs add ")
    assert better.best.step_time_s < better.best_subset.step_time_s


def test_when_nothing_fits_the_advice_keeps_the_mix():
    with pytest.raises(NothingFitsError, match=r"\d+ × l40s \+ \d+ × l4: dp"):
        plan("llama-3.1-70b", gpu="l40s:4+l4:4", **JOB, cp=1, virtual_stages=1)


@pytest.mark.parametrize(
    "gpu",
    ["a100:16+h100:8", " H100 : 8 + A100:16", "a100:8+h100:8+a100:8", {"a100": 16, "h100": 8}],
)
def test_spellings_of_one_cluster(gpu):
    usual = simulate(MODEL, gpu="h100:8+a100:16", gpus=24, **JOB, pp=3)
    assert simulate(MODEL, gpu=gpu, **JOB, pp=3) == usual


def test_one_kind_with_a_count_is_no_mix():
    assert simulate(MODEL, gpu="h100:8", **JOB) == simulate(MODEL, gpu="h100", gpus=8, **JOB)


def test_a_saved_plan_opens_whole_and_takes_changes(tmp_path):
    best = plan(MODEL, gpu="h100:8+a100:16", **JOB, network_gbps=100).best
    best.save(path := tmp_path / "plan.json")
    assert load_plan(path) == best == pickle.loads(pickle.dumps(best))
    assert json.loads(path.read_text())["mixed_cluster"][1] == {"gpu": "a100", "count": 16}

    first = simulate(MODEL, gpu="h100:8+a100:8", **JOB, pp=2)
    for cluster in ({"gpu": "h200:8+l40s:8"}, {"gpu": "h100", "gpus": 16}):
        assert simulate(first, **cluster) == simulate(MODEL, **cluster, **JOB, pp=2)
    assert simulate(first, pp=4) == simulate(MODEL, gpu="h100:8+a100:8", **JOB, pp=4)


def test_the_export_gives_each_kind_its_node_ranks():
    job = {"gpu": "h100:8+a100:16", **JOB, "pp": 6}
    export = EXPORTS["megatron"](simulate(MODEL, **job, gpu_order="a100,a100,h100,h100,a100,a100"))
    assert "--nnodes 3 --nproc-per-node 8" in export
    assert any("NODE_RANK 0,2 on 8 × a100; 1 on 8 × h100" in note for note in export.notes)
    with pytest.raises(InputError, match="parts a machine's GPUs"):
        EXPORTS["megatron"](simulate(MODEL, **job, gpu_order="a100,h100,h100,a100,a100,a100"))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"gpu": "h100+a100"}, "needs its count, but one is 'h100'"),
        ({"gpu": "h100:8+a100:0"}, "the count of a100 is 0"),
        ({"gpu": "h100:8+a1000:8"}, "unknown GPU 'a1000'"),
        ({"gpu": "h100:1+a100:1+l4:1+t4:1+v100:1"}, "1 to 4 kinds"),
        ({"gpus": 8}, "gpus is 8, but the counts in gpu add up to 24"),
        ({"pp": 2}, "pp must be a multiple of 3, but pp is 2"),
        ({"gpu_order": "h100,h100,a100"}, "1 × h100 and 2 × a100, but it is h100,h100,a100"),
        ({"gpu": "h100:24", "gpu_order": "h100"}, "gpu_order is for a mixed cluster"),
        ({"precision": "fp8"}, "a100 has no fp8"),
    ],
)
def test_refusals(inputs, message):
    with pytest.raises(InputError, match=message):
        simulate(MODEL, **{"gpu": "h100:8+a100:16", **JOB, "pp": 3} | inputs)


@pytest.mark.parametrize("planner", [plan_sharding, simulate_many])
def test_the_other_planners_refuse_a_mix(planner):
    with pytest.raises(InputError, match="mixed cluster is for a single call of plan or simulate"):
        planner(MODEL, gpu="h100:8+a100:8", gpus=16, **JOB)


@pytest.mark.parametrize(
    ("inputs", "rule"),
    [
        ({"gpu": "h100:64+a100:3"}, "a multiple of 67"),
        ({"gpu": "h100:64+a100:8", "framework": "fsdp"}, "needs a pipeline"),
    ],
)
def test_a_mix_with_no_valid_layout_names_the_best_of_its_kinds(inputs, rule):
    with pytest.raises(InputError, match=f"{rule}.* On 64 × h100 alone, a step takes"):
        plan(MODEL, **inputs, global_batch=128, seq_len=4096)


def test_the_timeline_names_each_ranks_gpu():
    found = simulate(MODEL, gpu="h100:8+a100:8", **JOB, pp=2, gpu_order="a100,h100")
    assert found.timeline().tasks.devices == ("rank 0 (a100)", "rank 1 (h100)")
