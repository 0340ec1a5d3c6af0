"""What the fine-tuning settings compute and hold, against sums worked by hand."""

import pytest

import shardwright as sw
from shardwright.costs.account import Account
from shardwright.costs.units import UnitLayout
from shardwright.job.setup import chain_of
from shardwright.models.transformer import MODELS
from shardwright.models.tuned import UNSPLIT

GIB = 2**30
SHAPE = {"hidden": 1024, "heads": 8, "kv_heads": 2, "head_dim": 128, "ffn": 4096, "vocab": 8000}
SMALL = sw.Transformer(layers=6, **SHAPE)
LINEAR = 2 * 1024 * 1024 + 2 * 1024 * 256 + 3 * 1024 * 4096  # of one block
JOB = {"gpu": "a100", "gpus": 1, "global_batch": 4, "seq_len": 2048, "framework": "transformers"}
BF16 = JOB | {"weight_precision": "bf16", "micro_batch": 4}


def held(job):
    """Parameters by whether they train and how they are stored."""
    found = {}
    for groups, copies in zip(Account(job).groups(), job.chain.copies, strict=True):
        for group in (group for group in groups if not group.tied):
            key = group.trainable, group.storage
            found[key] = found.get(key, 0) + copies * group.size.at(UNSPLIT)
    return {key: round(size) for key, size in found.items() if size}


def costs(model=SMALL, recompute=0, **settings):
    job = sw.Job.of(model, **{"gpu": "a100", "framework": "transformers"} | settings)
    return Account(job).units(UnitLayout(seq_len=2048, micro_batch=4, recompute=recompute))


def test_only_the_blocks_linear_weights_are_quantized():
    job = sw.Job.of(SMALL, gpu="a100", method="qlora", lora_targets="q v", lora_rank=8)
    assert held(job) == {
        (False, "nf4"): 6 * LINEAR,
        (False, "bf16"): 2 * 8000 * 1024 + 13 * 1024,
        (True, "fp32"): 6 * 8 * (2048 + 1280),
    }
    assert (False, "fp32") in held(job.changed(upcast_frozen=True))


def test_a_checkpoint_may_quantize_its_experts_alone():
    experts, stored = {"count": 4, "top_k": 2, "ffn": 512}, {"storage": "fp4", "experts_only": True}
    job = sw.Job.of(SMALL.replace(experts=experts, quantization=stored), gpu="h100", method="lora")
    assert held(job)[False, "fp4"] == 6 * 4 * 3 * 1024 * 512


@pytest.mark.parametrize("name", sorted(MODELS.names())[::6])
def test_qlora_freezes_every_parameter_of_any_family_once(name):
    job = sw.Job.of(model := sw.load_model(name), gpu="h100", method="qlora")
    sizes = held(job)
    assert sum(size for (trains, _), size in sizes.items() if not trains) == model.parameters
    assert min(sizes.values()) > 0
    assert sw.Job.of(model, gpu="h100").trainable_parameters == model.parameters


def test_a_frozen_block_has_no_weight_gradient_and_an_idle_one_no_backward():
    frozen = {"frozen_layers": 2, "weight_precision": "bf16"}
    _, _, passing, trained = costs(**frozen)
    assert passing.weight_gradient == 0 < trained.weight_gradient
    assert passing.input_gradient == trained.input_gradient
    # The inputs of four products, and each norm's 16-bit result. Attention keeps its own output.
    assert trained.activations - passing.activations == 8192 * 2 * (4 * 1024 + 4096)

    idle = costs(**frozen, frozen="embedding")[2]
    assert (idle.forward, idle.input_gradient, idle.activations) == (trained.forward, 0, 0)
    # transformers' checkpointing makes the embedding's output need a gradient.
    assert costs(**frozen, frozen="embedding", recompute=3)[2].input_gradient > 0


def test_a_frozen_tower_only_runs_forward():
    model = chain_of(sw.load_model("llava-1.5-7b"))
    job = sw.Job.of(model, gpu="h100", frozen="tower")
    tower = [at for at, unit in enumerate(job.chain.units) if unit.tower_tp]
    units = Account(job).units(UnitLayout(seq_len=1024, micro_batch=1))
    assert all(units[at].input_gradient == 0 < units[at].forward for at in tower)
    text = sum(sum(block.parameters) for block in model.blocks if not block.tower_tp)
    ends = sum(model.embedding.parameters) + sum(model.head.parameters)
    assert job.trainable_parameters == text + ends


def test_unpacking_is_paid_in_forward_recompute_and_backward():
    plain, packed = (
        costs(method="lora", lora_targets="q", weight_precision=kind, recompute=3, compiled=True)[2]
        for kind in ("bf16", "nf4")
    )
    gpu = sw.load_hardware("a100")
    least_s = LINEAR * 2.5 / (gpu.hbm_gb_per_s * 1e9)
    assert least_s < (once := packed.forward - plain.forward) < 4 * least_s
    assert packed.input_gradient - plain.input_gradient == pytest.approx(2 * once)
    assert packed.working - plain.working == 2 * 1024 * 8192  # gate and up, as one product


def test_lora_counts_two_products_of_three_for_each_weight():
    plan = sw.simulate(SMALL, **BF16, method="lora")
    weights, scores = 6 * LINEAR + 8000 * 1024, 6 * 2 * 1024 * 1024
    flops = plan.tflops_per_gpu * 1e12 / plan.tokens_per_s_per_gpu
    assert flops == pytest.approx(4 * weights + 6 * scores, rel=1e-3)


def test_padded_batches_hold_the_longest_and_take_the_time_of_the_mean():
    padded = sw.simulate(SMALL, **BF16, mean_seq_len=512)
    short = sw.simulate(SMALL, **BF16 | {"seq_len": 512})
    assert padded.peak_bytes == sw.simulate(SMALL, **BF16).peak_bytes
    for name in ("step_time_s", "tokens_per_s_per_gpu", "mfu"):
        assert getattr(padded, name) == pytest.approx(getattr(short, name))
    assert "mean_seq_len" in " ".join(sw.simulate(SMALL, **BF16, packed=False).notes)


def test_packed_documents_cost_what_as_many_sequences_do():
    packed = sw.simulate(SMALL, **BF16, document_len=256)
    apart = sw.simulate(SMALL, **BF16 | {"seq_len": 256, "global_batch": 32, "micro_batch": 32})
    assert packed.step_time_s == pytest.approx(apart.step_time_s)
    assert packed.mfu == pytest.approx(apart.mfu)


@pytest.mark.parametrize("method", ["full", "lora"])
def test_dpo_trains_on_pairs_and_runs_a_reference_that_lora_does_without(method):
    pairs = sw.simulate(SMALL, **BF16, method=method, objective="dpo")
    twice = BF16 | {"global_batch": 8, "micro_batch": 8}
    singles = sw.simulate(SMALL, **twice, method=method)
    reference = sw.simulate(SMALL, **twice, forward_only=True)
    both, own, added = (
        Account(plan.job).units(UnitLayout(seq_len=2048, micro_batch=batch))
        for plan, batch in ((pairs, 4), (singles, 8), (reference, 8))
    )
    for together, alone, second in zip(both, own, added, strict=True):
        assert together.forward == pytest.approx(alone.forward + second.forward)
        assert together.input_gradient == alone.input_gradient
    # The reference's loss is the peak, with its head's input, normed input and output.
    streams = 3 * 8 * 2048 * 1024 * 2
    copy = 2 * SMALL.parameters * (method == "full")
    assert pairs.peak_bytes - singles.peak_bytes == pytest.approx(copy + streams, abs=1e4)


def test_a_teacher_is_held_once_and_saved_with_the_plan(tmp_path):
    teacher = SMALL.replace(layers=15, ffn=8192)
    plan = sw.simulate(SMALL, **BF16, objective="distill", teacher=teacher)
    assert held(plan.job)[False, "bf16"] == teacher.parameters
    plan.save(tmp_path / "plan.json")
    assert sw.load_plan(tmp_path / "plan.json").step_time_s == plan.step_time_s
    alone = sw.simulate(SMALL, **BF16, objective="distill")
    assert alone.step_time_s < plan.step_time_s
    assert any("No teacher" in note for note in alone.notes)


def test_a_loop_over_many_experts_is_slower_and_the_notes_say_which_is_assumed():
    job = JOB | {"gpus": 16, "global_batch": 16, "zero_stage": 3, "recompute": "full"}
    grouped, looped = (sw.simulate("qwen3-30b-a3b", **job, grouped_gemm=on) for on in (True, False))
    assert looped.step_time_s > 3 * grouped.step_time_s
    assert any("grouped kernels" in note for note in grouped.notes)
    assert any("in a loop" in note for note in looped.notes)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "qlora"},
        {"method": "lora", "objective": "dpo", "kernels": "triton", "loss": "chunked"},
        {"frozen_layers": 3, "frozen": "embedding", "mean_seq_len": 700},
    ],
)
def test_the_planners_agree(settings):
    job = {"gpu": "a100", "gpus": 4, "seq_len": 2048, "framework": "transformers"} | settings
    simulated = sw.simulate(SMALL, **job, global_batch=8, micro_batch=2, zero_stage=3)
    walked = sw.memory_timeline(SMALL, **job, batch=2, mode="regather")
    assert walked.step_time_s == pytest.approx(simulated.step_time_s, rel=1e-6)
    assert walked.peak_bytes == pytest.approx(simulated.peak_bytes, rel=1e-6)
    burst = sw.plan_burst(SMALL, **job, global_batch=8).job
    trained = [p.values for layer in burst.graph.layers for p in layer.parameters if p.trainable]
    assert sum(trained) == simulated.job.trainable_parameters


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("gpt2", {"lora_targets": "q gate"}, "has gate, but gpt2 has no such layer"),
        ("falcon-mamba-7b", {"lora_targets": "o"}, "Choose among q k v"),
        (SMALL, {"frozen": "tower"}, "has no tower"),
        (SMALL, {"frozen_layers": 7}, "Give 6 at most"),
        (SMALL, {"frozen_layers": 6, "method": "lora"}, "one must hold adapters"),
        (SMALL, {"frozen": "head", "lora_targets": "q +head"}, "Keep one of them"),
        (SMALL, {"teacher": "gpt2"}, "objective distill"),
        (SMALL, {"teacher": 3, "objective": "distill"}, "teacher is 3"),
        (SMALL, {"objective": "dpo", "forward_only": True}, "forward_only"),
        (SMALL, {"mean_seq_len": 4000}, "the longest, is 2048"),
        ("resnet50", {"method": "lora", "seq_len": None}, "method is 'lora', but resnet50 is a"),
        ("resnet50", {"frozen_layers": 2, "seq_len": None}, "frozen_layers is 2"),
    ],
)
def test_what_cannot_exist_is_refused(model, settings, message):
    with pytest.raises(sw.InputError, match=message):
        sw.simulate(model, **JOB | settings)


def test_default_targets_are_those_that_the_model_has():
    job = sw.Job.of(sw.load_model("gpt2"), gpu="a100", method="lora")
    assert job.recipe.lora_targets == "q k v o up down"


def test_a_billion_parameters_train_on_a_4090():
    """MemTracker gives 13.1 GiB."""
    job = BF16 | {"gpu": "rtx4090", "global_batch": 2, "micro_batch": 2, "recompute": "full"}
    plan = sw.simulate("llama-3.2-1b", **job)
    assert plan.fits
    assert plan.peak_memory_gib == pytest.approx(13.1, rel=0.03)


@pytest.mark.parametrize(
    ("model", "gpu", "gpus", "method", "measured_gib"),
    [
        ("llama-3.1-70b", "a100", 8, "lora", 27.6),
        ("llama-3.1-8b", "rtx4090", 1, "lora", 16.2),
        ("llama-3.1-8b", "rtx4090", 1, "qlora", 7.4),
    ],
)
def test_adapters_fit_as_they_did_under_torchtune(model, gpu, gpus, method, measured_gib):
    """The figures are from meta-pytorch/torchtune's README (BSD-3)."""
    size = {"gpu": gpu, "gpus": gpus, "global_batch": 2 * gpus, "micro_batch": 2, "seq_len": 2048}
    recipe = {"method": method, "lora_rank": 8, "lora_targets": "q v o gate up down"}
    plan = sw.simulate(
        model, **size, **recipe, framework="torchtune", recompute="full", compiled=True
    )
    assert plan.fits
    assert plan.peak_memory_gib == pytest.approx(measured_gib, rel=0.15)


def test_quantized_weights_are_held_as_they_are_stored_in_inference():
    model = sw.load_model("llama-3.1-8b")
    stored = model.replace(quantization={"storage": "fp8"})
    job = {"gpu": "h100", "gpus": 1, "global_batch": 1, "seq_len": 128, "forward_only": True}
    ends = 2 * model.vocab * model.hidden
    peak = sw.simulate(stored, **job).peak_bytes
    workspaces = 2 * 32 * 2**20
    assert peak == pytest.approx(model.parameters + ends + workspaces, rel=0.03)


@pytest.mark.parametrize(
    ("model", "zero_stage", "loss"), [("qwen2.5-32b", 3, "chunked"), ("qwen2.5-14b", 2, "plain")]
)
def test_full_training_fits_on_one_machine_as_it_did_under_ms_swift(model, zero_stage, loss):
    size = {"gpu": "a800", "gpus": 8, "global_batch": 16, "seq_len": 8192, "recompute": "full"}
    recipe = {"framework": "transformers-deepspeed", "loss": loss, "expandable_segments": True}
    assert sw.simulate(model, **size, **recipe, zero_stage=zero_stage).fits
