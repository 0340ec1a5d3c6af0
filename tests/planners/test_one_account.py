"""Where two planners can state the same way of training, they give the same time and memory."""

import random

import pytest

import shardwright as sw
from shardwright.hardware import Fit

MODES = {"DDP": (0, "replicate"), "ZeRO-2": (2, "keep"), "ZeRO-3": (3, "regather")}
FSDP = ["fsdp", "torchtitan", "llm-foundry"]
FACTORS = ("gemm", "attention", "memory", "nvlink", "network", "host", "activations")


def random_job(seed):
    rng = random.Random(seed)
    heads, head_dim = rng.choice([4, 8, 16, 32]), rng.choice([64, 128])
    framework = rng.choice([*FSDP, *FSDP, "general", "deepspeed", "megatron"])
    model = sw.Transformer(
        layers=rng.randint(2, 24),
        hidden=heads * head_dim,
        heads=heads,
        kv_heads=rng.choice([heads, heads // 4]),
        head_dim=head_dim,
        ffn=heads * head_dim * rng.choice([2, 3, 4]),
        vocab=rng.choice([1000, 32_000, 128_256]),
        tied_embeddings=rng.random() < 0.4,
        gated_mlp=rng.random() < 0.8,
        experts={"count": 8, "top_k": 2, "ffn": 1024} if rng.random() < 0.2 else None,
    )
    gpu = rng.choice(["h100", "l40s", "gb200"])
    job = {
        "gpu": gpu,
        "gpus": rng.choice([1, 2, 6, 8, 16, 64]),
        "seq_len": rng.choice([128, 1024, 4096]),
        "framework": framework,
        "network_gbps": rng.choice([None, 25]),
        "precision": rng.choice(["bf16", "bf16", "fp32", "fp8"]),
        "optimizer": rng.choice(["adam", "momentum", "adam_8bit"]),
        "loss": rng.choice([None, "fused", "chunked"]),
        "compiled": rng.choice([None, True, False]),
        "keep_gradients": rng.random() < 0.2,
    }
    factors = {name: rng.uniform(0.6, 1.5) for name in FACTORS}
    fit = Fit(framework=framework, gpus=[gpu], runs=9, factors=factors)
    calibration = sw.Calibration(gpu=gpu, hardware={"nvlink_efficiency": 0.5}, fits=[fit])
    return model, rng.choice([1, 2, 8]), job, calibration


def figures(model, batch, job):
    """For each uniform mode, the time and peak of `shard`, `simulate` and `memory`."""
    size = {"global_batch": batch * job["gpus"]}
    job = {"micro_batch": batch, "host_memory_gib": 1e5, **job}
    for point in sw.plan_sharding(model, **size, **job, cap_gib=1e5, work_cap=0).baselines:
        name, _, again = point.name.partition(" + ")
        stage, mode = MODES[name]
        if stage < 3 and "weights" in job.get("offload", ""):
            continue  # simulate has no ZeRO-2 with weights on the host
        layout = {
            "zero_stage": stage,
            "recompute": "full" if again else "none",
        }
        simulated = sw.simulate(model, **size, **job | layout)
        walked = sw.memory_timeline(model, batch=batch, **job, mode=mode, recompute=bool(again))
        yield [(found.step_time_s, found.peak_bytes) for found in (point, simulated, walked)]


@pytest.mark.parametrize("seed", range(24))
def test_simulate_shard_and_memory_agree_with_and_without_a_calibration(seed):
    model, batch, job, calibration = random_job(seed)
    plain, calibrated = (
        list(figures(model, batch, job | {"calibration": c})) for c in (None, calibration)
    )
    assert len(plain) == 6
    for sharded, simulated, walked in plain + calibrated:
        assert simulated == pytest.approx(sharded, rel=0.02)
        assert walked == pytest.approx(sharded, rel=0.02)
    assert calibrated[0][0] != pytest.approx(plain[0][0], rel=1e-3)


TUNING = (
    {"weight_precision": "bf16"},
    {"weight_precision": "fp32", "optimizer": "adam_8bit"},
    {"method": "lora", "lora_targets": "q v"},
    {"method": "lora", "lora_targets": "q k v o +head", "weight_precision": "int8"},
    {"method": "qlora", "lora_rank": 64, "upcast_frozen": True},
    {"frozen_layers": 1, "frozen": "embedding", "expandable_segments": True},
    {"optimizer_in_backward": True, "framework": "torchtune"},
)


@pytest.mark.parametrize("seed", range(21))
def test_they_agree_on_fine_tuning(seed):
    model, batch, job, _ = random_job(seed)
    framework = ("transformers", "torchtune", "transformers-deepspeed")[seed % 3]
    job |= {"framework": framework, "precision": "bf16", "keep_gradients": False}
    job |= TUNING[seed % len(TUNING)]
    if "+head" in job.get("lora_targets", ""):
        model = model.replace(tied_embeddings=False)
    for sharded, simulated, walked in figures(model, batch, job):
        assert simulated == pytest.approx(sharded, rel=0.02)
        assert walked == pytest.approx(sharded, rel=0.02)


WAYS = (
    {"framework": "fsdp"},
    {"framework": "torchtitan", "no_sync": True},
    {"framework": "megatron"},
    {"framework": "deepspeed"},
    {"framework": "transformers", "method": "lora"},
    {"framework": "torchtune", "method": "qlora"},
    {"framework": "transformers", "method": "qlora", "offload": "paged_optimizer"},
    {"framework": "fsdp", "offload": "weights+optimizer"},
    {"framework": "torchtune", "method": "lora", "offload": "weights"},
    {"framework": "deepspeed", "offload": "optimizer"},
    {"framework": "deepspeed", "offload": "weights+optimizer"},
)


def accumulating_job(seed):
    model, micro_batch, job, _ = random_job(seed)
    rng = random.Random(-seed)
    job |= {"precision": "bf16", "micro_batch": micro_batch, **WAYS[seed % len(WAYS)]}
    if job["framework"] != "deepspeed" and job["gpus"] > 2:
        job["shard_group"] = rng.choice([n for n in (2, 3, 8, 16) if job["gpus"] % n == 0])
    return model, micro_batch * rng.choice([1, 2, 3, 16]), job


@pytest.mark.parametrize("seed", [*range(len(WAYS)), 27, 35])
def test_they_agree_on_accumulation_hybrid_sharding_and_offload(seed):
    model, batch, job = accumulating_job(seed)
    compared = list(figures(model, batch, job))
    assert len(compared) >= 2
    for sharded, simulated, walked in compared:
        assert simulated == pytest.approx(sharded, rel=0.02)
        assert walked == pytest.approx(sharded, rel=0.02)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"offload": "activations"}, "offload is 'activations', but shard and memory keep"),
        ({"offload": "activations+weights"}, "on the GPU. Use offload weights, or use plan"),
        ({"offload_layers": 2}, "offload_layers is 2, but shard and memory keep .* Leave it out"),
        ({"offload": "optimizer"}, "'optimizer', but FSDP and DDP cannot leave the weights"),
        ({"lora_targets": "up +head"}, r"lora_targets has \+head"),
        ({"optimizer_in_backward": True, "framework": "megatron"}, "optimizer_in_backward"),
    ],
)
def test_shard_and_memory_refuse_what_they_cannot_state(settings, message):
    with pytest.raises(sw.InputError, match=message):
        sw.plan_sharding("gpt2", seq_len=128, gpus=2, global_batch=2, **settings)
    with pytest.raises(sw.InputError, match=message):
        sw.memory_timeline("gpt2", seq_len=128, gpus=2, **settings)


def test_burst_refuses_offload():
    with pytest.raises(sw.InputError, match="offload is 'optimizer'"):
        sw.plan_burst("resnet50", gpus=2, global_batch=2, offload="optimizer")


@pytest.mark.parametrize("graph", ["resnet50", "vit_b"])
def test_they_agree_on_a_layer_graph(graph):
    job = {"gpu": "a100", "gpus": 16, "framework": "fsdp", "precision": "bf16"}
    for sharded, simulated, walked in figures(graph, 32, job):
        assert simulated == pytest.approx(sharded, rel=0.02)
        assert walked == pytest.approx(sharded, rel=0.02)


def test_the_commands_give_one_answer_by_default(run):
    job = "llama-3.1-8b --gpu h100 --gpus 8 --seq-len 4096 --json"
    simulated = run(f"simulate {job} --global-batch 8 --framework fsdp --zero-stage 3").json
    sharded = run(f"shard {job} --global-batch 8 --work-cap 0").json
    walked = run(f"memory {job} --mode regather").json
    (uniform,) = [point for point in sharded["baselines"] if point["name"] == "ZeRO-3"]
    for found in (uniform, walked):
        assert found["step_time_s"] == pytest.approx(simulated["step_time_s"], rel=1e-3)
        assert found["peak_bytes"] / 2**30 == pytest.approx(simulated["peak_memory_gib"], rel=1e-3)
    for found in (simulated, sharded):
        assert (found["gpu"], found["framework"]) == ("h100", "fsdp")
        assert found["recipe"]["loss"] == found["defaults"]["loss"] == "plain"
        assert found["tflops_per_gpu"] == pytest.approx(found["mfu"] * 989.4)


def test_memory_takes_a_transformer_by_its_name_alone(run):
    """Adam's step holds 8B parameters in fp32: weights, gradients, two moments and a temporary."""
    found = run("memory llama-3.1-8b --json").json
    assert found["peak_bytes"] == pytest.approx(8_030_261_248 * 4 * 5, rel=1e-4)
    assert not found["fits"]
    assert any("4,096" in note for note in found["notes"])


def test_burst_times_a_transformers_blocks_as_simulate_does():
    job = {"gpu": "h100", "gpus": 1, "global_batch": 2, "seq_len": 1024, "framework": "megatron"}
    compute_s = sw.simulate("gpt2", **job, micro_batch=2).time_breakdown_s()["compute"]
    plan = sw.plan_burst("gpt2", **job, overlap=False)
    assert plan.step_time_s == pytest.approx(compute_s)
    assert plan.graph.parameter_count == plan.parameters == sw.load_model("gpt2").parameters


def test_one_rule_says_what_fits():
    job = {"gpu": "h100", "gpus": 8, "global_batch": 8, "seq_len": 4096, "framework": "fsdp"}
    simulated = sw.simulate("llama-3.1-8b", **job, zero_stage=2)
    needed_gib = simulated.gpu.memory_gib - simulated.free_memory_gib
    for memory_gib, fits in ((needed_gib + 0.1, True), (needed_gib - 0.1, False)):
        job["memory_gib"] = memory_gib
        baselines = sw.plan_sharding("llama-3.1-8b", **job, work_cap=0).baselines
        walked = {key: value for key, value in job.items() if key != "global_batch"}
        assert sw.simulate("llama-3.1-8b", **job, zero_stage=2).fits == fits
        assert {point.name: point.fits for point in baselines}["ZeRO-2"] == fits
        assert sw.memory_timeline("llama-3.1-8b", **walked, mode="keep").fits == fits
