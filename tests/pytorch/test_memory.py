"""Predicted peaks against PyTorch's own trackers, on real steps."""

import warnings
from contextlib import nullcontext

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed._tools.mem_tracker import MemTracker

from pytorch import trainees, zoo
from pytorch.trainees import graph_of
from scripts import track_sharding
from scripts.architectures import ARCHITECTURES
from scripts.track_sharding import fake_ranks
from shardwright import apply_sharding, from_torch, memory_timeline

OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "momentum": lambda parameters, **kernel: torch.optim.SGD(parameters, momentum=0.9, **kernel),
    "sgd": torch.optim.SGD,
}


def tracked_peak(tracker, step):
    """Of the second step, when the optimizer's state is there."""
    step()
    with tracker() as tracking, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        step()
    return sum(device["Total"] for device in tracking.get_tracker_snapshot("peak").values())


def memory_tracker(model, optimizer, inputs):
    tracker = MemTracker()
    tracker.track_external(model, optimizer, *inputs.values())
    return tracker


def stepper(model, optimizer, inputs, keep_gradients=False, context=nullcontext):
    def step():
        with context():
            loss = trainees.loss(model, inputs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=not keep_gradients)

    return step


@pytest.mark.parametrize(
    ("name", "batch", "settings"),
    [
        ("cnn", 16, {}),
        ("cnn", 16, {"keep_gradients": True, "optimizer": "momentum"}),
        ("cnn", 1, {}),
        ("cnn", 1, {"fused_optimizer": True}),
        ("cnn", 8, {"precision": "mixed", "optimizer": "sgd"}),
        ("unet", 4, {}),
        ("gpt2", 8, {}),
        ("gpt2", 1, {"optimizer": "sgd"}),
        ("llama", 8, {"keep_gradients": True}),
        ("llama", 1, {}),
        ("encoder", 8, {}),
        ("vit", 8, {"precision": "mixed"}),
        ("gpt2", 8, {"precision": "mixed"}),
    ],
)
def test_the_peak_is_that_of_mem_tracker(name, batch, settings, monkeypatch):
    model, inputs = trainees.seeded(name, batch)
    kernel = "fused" if settings.get("fused_optimizer") else "foreach"
    optimizer = OPTIMIZERS[settings.get("optimizer", "adam")](model.parameters(), **{kernel: True})
    predicted = memory_timeline(graph_of(name), batch=batch, **settings).peak_bytes
    mixed = settings.get("precision") == "mixed"
    # Autocast runs powers in fp32 on a GPU, but not on a CPU.
    monkeypatch.setattr(torch, "pow", lambda base, exponent: base.float() ** exponent)
    step = stepper(
        model,
        optimizer,
        inputs,
        settings.get("keep_gradients", False),
        lambda: torch.autocast("cpu", enabled=mixed),
    )
    measured = tracked_peak(lambda: memory_tracker(model, optimizer, inputs), step)
    assert predicted == pytest.approx(measured, rel=0.03)


def sharded_peak(name, plan, tracker):
    settings = plan.job.settings
    model, inputs = trainees.seeded(name, settings.global_batch // settings.gpus)
    with fake_ranks(settings.gpus):
        apply_sharding(model, plan)
        optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        step = stepper(model, optimizer, inputs, settings.keep_gradients)
        return tracked_peak(lambda: tracker(model, optimizer, inputs), step)


def fsdp_tracker(model, optimizer, inputs):
    tracker = FSDPMemTracker(model, optimizer)
    tracker.track_inputs(tuple(inputs.values()))
    return tracker


@pytest.mark.parametrize("gpus", [2, 8, 64])
@pytest.mark.parametrize(
    ("name", "batch", "precision"),
    [("cnn", 4, "mixed"), ("gpt2", 2, "fp32"), ("llama", 4, "mixed")],
)
def test_a_mixed_plans_peak_is_that_of_fsdp_mem_tracker(name, batch, precision, gpus):
    settings = {"gpus": gpus, "global_batch": batch * gpus, "precision": precision}
    plan = trainees.mixed_plan(
        graph_of(name, precision == "mixed"), shared=False, seed=gpus, **settings
    )
    measured = sharded_peak(name, plan, fsdp_tracker)
    assert plan.peak_bytes == pytest.approx(measured, rel=0.03)


@pytest.mark.parametrize(
    ("name", "batch", "keep_gradients"), [("cnn", 2, False), ("llama", 1, True), ("gpt2", 1, False)]
)
def test_shared_messages_peak_as_mem_tracker_says(name, batch, keep_gradients):
    settings = {"gpus": 8, "global_batch": batch * 8, "keep_gradients": keep_gradients}
    plan = trainees.mixed_plan(graph_of(name), shared=True, precision="fp32", **settings)
    measured = sharded_peak(name, plan, memory_tracker)
    assert plan.peak_bytes == pytest.approx(measured, rel=0.03)


@pytest.mark.parametrize(
    ("name", "gpus", "precision", "cap"),
    [
        ("convnext", 8, "fp32", 0.3),  # Two gather buffers, while the second is unpacked.
        ("bart", 8, "fp32", 0.3),  # Its positions take an input that gets no gradient.
        ("gemma2", 2, "bf16", 0.5),  # Its code holds the logits through the loss.
        ("clip", 2, "bf16", 0.3),  # It has a scalar parameter.
    ],
)
def test_a_searched_plan_stays_under_its_cap(name, gpus, precision, cap):
    """scripts/track_sharding.py runs the whole grid."""
    graph = track_sharding.captured(ARCHITECTURES[name], precision)
    (plan,) = track_sharding.searched_plans(graph, gpus, precision, (cap,))
    measured = track_sharding.tracked_peak(ARCHITECTURES[name], plan)
    assert 0.97 * plan.peak_bytes < measured <= plan.peak_bytes <= plan.cap_bytes


def test_a_factory_is_captured_in_the_precision_that_it_will_run_in(run, zoo_path):
    source, module = f"{zoo_path}:llama", zoo.llama()
    settings = {"gpus": 2, "batch": 64, "precision": "mixed"}
    half, full = (memory_timeline(from_torch(*module, half=h), **settings) for h in (True, False))
    assert full.peak_bytes < half.peak_bytes == memory_timeline(source, **settings).peak_bytes
    assert ["half=True" in str(timeline.notes) for timeline in (half, full)] == [False, True]

    memory = run("memory", source, "--gpus 2 --batch 64 --precision mixed --mode keep --json").json
    plan = run("shard", source, "--gpus 2 --global-batch 128 --work-cap 0 --json").json
    assert plan["baselines"][1]["peak_bytes"] == memory["peak_bytes"] > full.peak_bytes
