"""Changing one input of a saved plan gives what a fresh command gives."""

import json
import pickle
import random

import pytest

import shardwright as sw
from shardwright.hardware import Fit
from shardwright.job.given import SOURCES
from shardwright.job.layout import AXES, JobSize
from shardwright.job.settings import ALIASES, SETTINGS, Options
from shardwright.planners.burst.job import BurstJob
from shardwright.planners.sharding.job import ShardingJob
from shardwright.planners.sharding.search import solve

MODEL = sw.Transformer(
    layers=8,
    hidden=1024,
    heads=8,
    kv_heads=8,
    head_dim=128,
    ffn=4096,
    vocab=32_000,
    experts={"count": 4, "top_k": 2, "ffn": 1024, "dense_layers": (0, 1)},
)
FIT = Fit(framework="general", gpus=["b200"], runs=9, factors={"gemm": 0.7, "activations": 1.2})
TIMES = {"ops": ["qkv"], "tp": [1, 2], "micro_batch": [1], "seq_len": 512}

# Two values of each input: a job may start with the first, and is changed to the second.
SHARED = {
    "gpu": ("b200", "gb200"),
    "gpus": (16, 32),
    "global_batch": (64, 128),
    "seq_len": (512, 1024),
    "framework": ("general", "nanotron"),
    "calibration": (
        sw.Calibration(gpu="b200", hardware={"network_efficiency": 0.4}, fits=[FIT]),
        sw.Calibration(gpu="b200", hardware={"nvlink_efficiency": 0.3}),
    ),
    "op_times": tuple(sw.OpTimes(**TIMES, seconds=[[[[s, s]]] * 2]) for s in (1e-3, 2e-3)),
    "gpus_per_node": (4, 2),
    "network_gbps": (25, 100),
    "latency_us": (40, 5),
    "memory_gib": (60, 30),
    "precision": ("fp8", "fp32"),
    "attention": ("flash", "unfused"),
    "loss": ("fused", "chunked"),
    "optimizer": ("adamw", "momentum"),
    "fused_optimizer": (True, False),
    "gradient_precision": ("fp32", "bf16"),
    "keep_gradients": (False, True),
    "compiled": (False, True),
    "tp_overlap": (False, True),
    "routing_imbalance": (1.2, 1.5),
    "encoder_tokens": (256, 1024),
    "mtp_layers": (0, 1),
    "forward_only": (False, True),
    "headroom": (0.1, 0.3),
    "tokens": (1e9, 1e10),
    "goodput": (0.9, 0.5),
    "gpu_hour_price": (2, 3),
}
LAYOUT = {
    "tp": (2, 4),
    "pp": (2, 1),
    "cp": (1, 2),
    "ep": (1, 2),
    "micro_batch": (1, 2),
    "schedule": ("1f1b", "gpipe"),
    "virtual_stages": (1, 1),
    "zero_stage": (1, 0),
    "recompute": ("none", "full"),
    "layers_per_stage": ((5, 3), (3, 5)),
    "expert_tp": (1, 2),
    "sequence_parallel": (True, False),
    "cp_mode": ("ring", "all_to_all"),
    "shard_group": (2, 4),
}
TUNING = {
    "host_memory_gib": 64,
    "kernels": "triton",
    "grouped_gemm": False,
    "method": "qlora",
    "lora_rank": 8,
    "lora_targets": "q,v",
    "lora_dropout": 0.1,
    "frozen": "embedding",
    "frozen_layers": 2,
    "weight_precision": "fp32",
    "autocast": True,
    "upcast_frozen": True,
    "no_sync": True,
    "optimizer_in_backward": True,
    "offload": "activations",
    "expandable_segments": True,
    "packed": False,
    "mean_seq_len": 100,
    "document_len": 128,
    "objective": "dpo",
}
LARGE_RUNS = {
    "gpu_mem_gb": 96,
    "node_network_gbps": 800,
    "fsdp_mixed_precision": "PURE",
    "fp8_recipe": "blockwise",
    "dispatcher": "deepep",
    "routing": "drop",
    "routing_nodes": 1,
    "recompute_modules": "moe_act,layernorm",
    "offload_layers": 2,
    "cuda_graphs": ["attn", "moe_router"],
    "cross_entropy": "native",
    "attention_backend": "unfused",
    "dropout": 0.1,
    **dict.fromkeys(
        ("fp8_param_gather", "dp_overlap", "param_gather_overlap", "pp_overlap"), False
    ),
    **dict.fromkeys(("fp8_attention", "ep_overlap", "shared_expert_overlap"), True),
    **dict.fromkeys(("fused_grouped_mlp", "deterministic", "unfused_accumulation"), True),
    "experimental": True,
    "channels_last": True,
}
SHARDING = {"cap_gib": (50, 40), "fsdp_only": (True, False), "work_cap": (0, 100), "wrap": ((), ())}
SHARDING |= {"micro_batch": (1, 2), "shard_group": (2, 1)}
BURST = {
    "amplification": (3, None),
    "exempt_us": (100, 1e4),
    "splits": ("sample", "sample,filter"),
    "every_count": (False, True),
    "overlap": (True, False),
    "keep_nvlink": (False, True),
    "work_cap": (10**5, 10**4),
}


def test_every_setting_is_covered_and_has_a_keyword():
    elsewhere = {"recompute_layers", "dp", "cost_model", "gpu_order", "teacher", "grad_accum"}
    here = {*SHARED, *LAYOUT, *TUNING, *LARGE_RUNS}
    assert {*SETTINGS, *SOURCES, *JobSize.model_fields} - here == elsewhere
    named = {*AXES, "grad_accum", "layers_per_stage", "gpu_order", "gpu"}
    assert {*Options.__annotations__} == {*SETTINGS, *SOURCES} - named
    for job, own in ((ShardingJob, SHARDING), (BurstJob, BURST)):
        fields = {name for group in job.own_settings for name in group.model_fields}
        assert fields - {*JobSize.model_fields} == {*own}


def start(seed, own):
    """The size, the planner's own settings, and a random half of the others."""
    rng = random.Random(seed)
    said = [name for name in SHARED if name in ("gpu", *JobSize.model_fields) or rng.random() < 0.5]
    return {name: (SHARED | own)[name][0] for name in (*said, *own)}


def outcome(make, *arguments, **keywords):
    try:
        found = make(*arguments, **keywords).to_dict()
    except sw.InputError as error:
        return str(error)
    return {key: value for key, value in found.items() if key != "search_s"}


def assert_changes_match(plan, said, own, fresh, path):
    plan.save(path)
    assert sw.load_plan(path) == plan == pickle.loads(pickle.dumps(plan))
    priced = 0
    for name, (_, value) in (SHARED | own).items():
        changed = outcome(sw.load_plan, path, **{name: value})
        expected = outcome(fresh, **said | {name: value})
        if isinstance(expected, str):
            assert expected in changed, name
        else:
            assert changed == expected, name
            priced += 1
    assert priced > len(SHARED) - 5


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_fine_tune(method, tmp_path):
    said = {"gpu": "h100", "gpus": 2, "global_batch": 2, "seq_len": 512, "method": method}
    said |= {"framework": "torchtune", "recompute": "full", "zero_stage": 3}
    assert_each_change_is_kept(said, TUNING, tmp_path)


def test_a_large_run(tmp_path):
    said = {"gpu": "h100", "gpus": 16, "global_batch": 32, "seq_len": 512, "precision": "fp8"}
    assert_each_change_is_kept(said | {"ep": 4}, LARGE_RUNS, tmp_path)


def assert_each_change_is_kept(said, changes, tmp_path):
    sw.simulate(MODEL, **said).save(path := tmp_path / "plan.json")
    for name, value in changes.items():
        fresh = sw.simulate(MODEL, **said | {name: value})
        assert sw.load_plan(path, **{name: value}).to_dict() == fresh.to_dict(), name
        fresh.save(tmp_path / "changed.json")
        assert sw.load_plan(tmp_path / "changed.json") == fresh, name


@pytest.mark.parametrize("seed", range(4))
def test_a_layout_plan(seed, tmp_path):
    def fresh(**said):
        stale = ("layers_per_stage", "schedule", "virtual_stages") if said["pp"] == 1 else ()
        return sw.simulate(MODEL, **said | dict.fromkeys(stale))

    said = start(seed, LAYOUT)
    assert_changes_match(fresh(**said), said, LAYOUT, fresh, tmp_path / "plan.json")


@pytest.mark.parametrize("seed", range(3))
def test_a_sharding_plan(seed, tmp_path):
    said = start(seed, SHARDING)
    plan = sw.plan_sharding(MODEL, **said)

    def fresh(**said):
        job = ShardingJob.of(MODEL, **said)
        return solve(job, plan.decided.replace(**dict(job.pins)))

    assert_changes_match(plan, said, SHARDING, fresh, tmp_path / "plan.json")


@pytest.mark.parametrize("seed", range(3))
def test_a_burst_plan(seed, tmp_path):
    said = start(seed, BURST)
    layers = [list(layer.ranks) for layer in sw.plan_burst(MODEL, **said).layers]

    def fresh(**said):
        return sw.plan_burst(MODEL, **said, layers=layers)

    assert_changes_match(fresh(**said), said, BURST, fresh, tmp_path / "plan.json")


def test_the_network_outlives_a_change_of_gpu(run, tmp_path):
    job = "llama-3.1-8b --gpus 16 --global-batch 64 --seq-len 8192 --tp 2"
    job += " --network-gbps 25 --gpus-per-node 4"
    run(f"simulate {job} --gpu h100 --out", path := tmp_path / "p.json")
    changed = run("simulate", path, "--gpu h200 --json").json
    assert changed == run(f"simulate {job} --gpu h200 --json").json


def test_another_framework_brings_its_own_defaults(tmp_path):
    job = {"gpu": "h100", "gpus": 16, "global_batch": 64, "seq_len": 8192}
    for said in ({"zero_stage": 3}, {}):
        sw.simulate("gemma-2-9b", **job, **said).save(path := tmp_path / "p.json")
        changed = sw.simulate(path, framework="fsdp")
        assert changed == sw.simulate("gemma-2-9b", **job, **said, framework="fsdp")
        assert not changed.fits


def test_an_exported_order_gives_the_same_plan(tmp_path):
    job = {"gpu": "h100", "gpus": 8, "global_batch": 16, "seq_len": 4096, "pp": 4}
    plan = sw.simulate("llama-3.2-3b", **job, schedule="auto")
    sw.export_plan(plan, "schedule").save(order := tmp_path / "order.csv")
    plan.save(path := tmp_path / "p.json")
    again = sw.simulate(path, schedule=order)
    assert again.layout.layers_per_stage == plan.layout.layers_per_stage
    assert (again.step_time_s, again.peak_bytes) == (plan.step_time_s, plan.peak_bytes)


def test_a_deeper_loop_keeps_its_schedule():
    job = {"gpu": "h100", "gpus": 4, "global_batch": 16, "seq_len": 512, "pp": 2}
    plan = sw.simulate(MODEL, **job, schedule="looped_bfs")
    assert sw.simulate(plan, virtual_stages=3) == sw.simulate(
        MODEL, **job, schedule="looped_bfs", virtual_stages=3
    )


def test_a_file_holds_only_what_was_said_and_changed(tmp_path):
    gpu = sw.load_hardware("h100").replace(gemm_efficiency=0.5)
    plan = sw.simulate("gpt2", gpu=gpu, gpus=2, global_batch=4, seq_len=64, async_tp=True)
    plan.save(path := tmp_path / "p.json")
    saved = json.loads(path.read_text())
    assert saved["settings"] == {"gpus": 2, "global_batch": 4, "seq_len": 64, "tp_overlap": True}
    assert saved["gpu"] == {"base": "h100", "gemm_efficiency": 0.5}
    assert "framework" not in saved


@pytest.mark.parametrize("key", ["gpu", "framework"])
def test_a_saved_plan_names_no_other_file(key, tmp_path):
    (tmp_path / "other.toml").write_text('base = "h100"')
    sw.simulate("gpt2", gpu="h100", gpus=1, global_batch=1, seq_len=64).save(tmp_path / "p.json")
    saved = json.loads((tmp_path / "p.json").read_text()) | {key: str(tmp_path / "other.toml")}
    (tmp_path / "p.json").write_text(json.dumps(saved))
    with pytest.raises(sw.InputError, match="unknown"):
        sw.load_plan(tmp_path / "p.json")


@pytest.mark.parametrize("command", ["simulate", "plan", "shard", "burst"])
def test_set_reaches_any_setting_by_any_of_its_names(run, command):
    job = f"{command} gpt2 --gpu h100 --gpus 2 --global-batch 4 --seq-len 64 --json"
    assert ALIASES["compile"] == "compiled"
    by_set = run(f"{job} --set compile=false --set Keep-Gradients=yes --set loss=Chunked").json
    by_flag = run(f"{job} --eager --keep-gradients --loss chunked").json
    recipes = [found.get("plans", [found])[0]["recipe"] for found in (by_set, by_flag)]
    assert recipes[0] == recipes[1]
    assert (recipes[0]["compiled"], recipes[0]["keep_gradients"]) == (False, True)
    for wrong, message in {
        "--set los=fused": "Did you mean 'loss'?",
        "--set loss": "write NAME=VALUE",
        "--set loss=fused --loss plain": "given twice",
        "--set goodput=2": "goodput is 2",
        "--set out=x.json": "unknown setting",
    }.items():
        refused = run(f"{job} {wrong}")
        assert (refused.code, message in refused.err) == (2, True), refused.err


def test_a_framework_that_a_calibration_sets_brings_its_defaults_too():
    job = {"gpu": "h100", "gpus": 8, "global_batch": 8, "seq_len": 512}
    calibration = sw.Calibration(fits=[FIT.replace(framework="fsdp", gpus=["h100"])])
    changed = sw.simulate(sw.simulate("gpt2", **job), calibration=calibration)
    assert changed == sw.simulate("gpt2", **job, calibration=calibration)
    assert changed.layout.zero_stage == 3


def test_none_changes_nothing(tmp_path):
    job = {"gpu": "b200", "gpus": 2, "global_batch": 4, "seq_len": 64}
    for planner in (sw.simulate, sw.plan_sharding, sw.plan_burst):
        (plan := planner("gpt2", **job)).save(path := tmp_path / "p.json")
        assert sw.load_plan(path, **dict.fromkeys(job)) == plan
