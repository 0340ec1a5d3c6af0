"""Tiny models, each of which peaks on one kind of tensor that is easy to leave out."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from scripts.track_sharding import tracked_peak
from shardwright import from_torch, plan_sharding
from shardwright.planners.sharding.chain import chain_of
from shardwright.planners.sharding.messages import Decisions
from shardwright.planners.sharding.search import solve


class Block(nn.Module):
    """A linear layer, and then `rest` of its output and the block's other arguments."""

    def __init__(self, inputs=32, outputs=32, rest=lambda x, *_: x * 2, frozen=False):
        super().__init__()
        self.linear, self.rest = nn.Linear(inputs, outputs, bias=False), rest
        self.requires_grad_(not frozen)

    def forward(self, x, *others):
        return self.rest(self.linear(x), *others)


def in_turn(net, x, *others):
    for block in net.blocks:
        x = block(x, *others)
    return x


class Net(nn.Module):
    def __init__(self, *blocks, run=in_turn):
        super().__init__()
        self.blocks, self.run = nn.ModuleList(blocks), run

    def forward(self, x):
        return Result(loss=self.run(self, x).mean())


class Result(NamedTuple):
    loss: torch.Tensor


def check(
    build, sample, *, modes=(), recomputed=(), prefetch=0, buffers=1, least=0.9, spare=0, **settings
):
    """Each block is a message, in `keep` unless `modes` says otherwise."""
    job = {"gpus": 2, "precision": "bf16", "optimizer": "sgd", "micro_batch": 4} | settings
    job = {"global_batch": 4 * job["gpus"], "shard_group": job["gpus"]} | job
    trainee = SimpleNamespace(build=build, inputs=lambda n: {"x": torch.randn(n, *sample)})
    graph = from_torch(build(), trainee.inputs(2), half=job["precision"] != "fp32")
    job = plan_sharding(graph, work_cap=0, **job).job
    root, *units = (unit.name for unit in chain_of(job).units)
    messages = [{"units": [root], "mode": "keep"}]
    for at, name in enumerate(units):
        own = {"mode": modes[at] if modes else "keep", "recompute": [name] * (at in recomputed)}
        messages.append({"units": [name], "backward_prefetch": prefetch, **own})
    plan = solve(job, Decisions(messages=messages, reduce_buffers=buffers, **dict(job.pins)))
    assert least * plan.peak_bytes < tracked_peak(trainee, plan) <= plan.peak_bytes - spare
    return plan


def two_wide_blocks():
    return Net(Block(512, 512), Block(512, 512))


def test_the_last_gradient_outlives_its_packing():
    check(lambda: Net(Block(512, 512)), (512,))


def test_a_weight_is_last_if_its_bias_was_registered_first():
    def build():
        linear = nn.Linear(512, 512)
        linear._parameters["weight"] = linear._parameters.pop("weight")
        return Net(linear)

    check(build, (512,))


def test_a_replica_casts_its_weights_before_it_copies_them():
    check(lambda: Net(Block(512, 512, frozen=True), Block(512, 2)), (512,), modes=["replicate"] * 2)


def test_adam_counts_steps_where_nothing_is_rounded_up():
    """The tracker sees 4 bytes of each count, to which a GPU's allocator gives 512."""

    def build():
        return Net(*(Block(128, 128) for _ in range(8)))

    check(build, (128,), optimizer="adam", modes=["regather"] * 8, precision="fp32", spare=8 * 508)


def test_gradients_that_are_reduced_in_16_bits_are_stored_in_32():
    check(two_wide_blocks, (512,), gradient_precision="bf16")


def test_an_all_reduce_of_kept_gradients_holds_its_output():
    check(two_wide_blocks, (512,), gpus=4, shard_group=2, keep_gradients=True)


def test_no_sync_puts_off_only_the_sharded_messages():
    def build():
        return Net(Block(512, 512), Block(512, 512), Block(512, 2048))

    modes = ["keep", "keep", "replicate"]
    check(build, (512,), modes=modes, no_sync=True, global_batch=24, least=0.99)


def test_a_frozen_message_pushes_no_reduction_out():
    def build():
        frozen = [Block(frozen=True) for _ in range(2)]
        return Net(Block(8192, 32), *frozen, Block(32, 8192))

    check(build, (8192,), buffers=2)


@pytest.mark.parametrize(("mode", "has_head"), [("keep", 0), ("regather", 0), ("regather", 1)])
def test_a_unit_that_no_gradient_reaches_is_freed_in_turn(mode, has_head):
    def run(net, x):
        total = net.blocks[0](x) + net.blocks[1](x)
        return net.blocks[2](total) if has_head else total

    def build():
        head = [Block(512, 512)] * has_head
        return Net(Block(512, 512), Block(512, 512, frozen=True), *head, run=run)

    check(build, (512,), modes=[mode] * 3, prefetch=1)


def test_a_checkpoint_keeps_a_mask_that_a_plain_block_does_not():
    def run(net, x):
        return in_turn(net, x, torch.zeros(len(x), 512, 512, dtype=x.dtype))

    def build():
        def masked(x, mask):
            return x + mask[..., :32]

        blocks = [Block(rest=masked) for _ in range(2)]
        return Net(*blocks, Block(32, 512, rest=lambda x, _: x.tanh()), run=run)

    check(build, (512, 32), recomputed=[1])


def test_a_mask_is_built_from_larger_tensors():
    def run(net, x):
        hidden = net.blocks[0](x)
        return net.blocks[1](hidden + (torch.ones(len(x), 256, 256) * 2).sum().to(x.dtype))

    check(lambda: Net(Block(), Block(), run=run), (32,))


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return sum([gradient * context.saved_tensors[0] ** 2 / 2 for _ in range(6)])


def bends_a_slice(x):
    x[..., :400].tanh_()
    return x


def fills_a_slice(x):
    padded = torch.zeros(len(x), 256, 1024, dtype=x.dtype)
    padded[..., :512] = x
    return padded


@pytest.mark.parametrize(
    "rest",
    [
        Cubed.apply,
        lambda x: x.gather(1, torch.zeros(len(x), 1, 512, dtype=torch.int64)),
        lambda x: torch.cat([x[:, 0], x[:, 1:].mean(1)], 1),
        lambda x: x.split([64, 448], -1)[0] * 2,
        bends_a_slice,
        fills_a_slice,
    ],
    ids=["a custom function", "a gather", "two slices", "a split", "in place", "a copy"],
)
def test_a_backward_formula_has_temporaries(rest):
    check(lambda: Net(Block(8, 512, rest=rest)), (256, 8))


def test_a_split_is_put_together_once():
    def two_parts(x):
        first, second, *_ = x.chunk(16, -1)
        return first + second

    check(lambda: Net(*(Block(32, 512, rest=two_parts) for _ in range(3))), (256, 32))


@dataclass(slots=True)
class Nested:
    inner: SimpleNamespace

    @property
    def loss(self):
        return self.inner.loss


def test_backward_is_found_behind_any_result():
    class Wrapping(Net):
        def forward(self, x):
            return Nested(SimpleNamespace(loss=super().forward(x).loss))

    check(lambda: Wrapping(Block(8, 512, rest=lambda x: x.logsumexp(-1))), (256, 8))


def test_a_checkpoint_runs_again_up_to_a_frozen_layer():
    def build():
        frozen = (nn.Linear(inputs, 128).requires_grad_(False) for inputs in (32, 128, 128))
        return Net(nn.Sequential(nn.Linear(32, 32), *frozen))

    check(build, (512, 32), recomputed=[0])


def test_batch_norms_save_their_weights_in_fp32():
    def build():
        return Net(nn.Sequential(*(nn.BatchNorm1d(4096) for _ in range(4))))

    check(build, (4096, 16))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_module_s_own_checkpoint_hides_nothing(reentrant):
    def deep(x):
        for _ in range(8):
            x = x.tanh()
        return x

    def build():
        rest = partial(checkpoint, deep, use_reentrant=reentrant)
        return Net(Block(32, 256, rest), Block(256, 256, rest))

    # It is priced as if both blocks kept everything, but holds one block's at a time.
    plan = check(build, (256, 32), least=0.5)
    assert "own checkpointing is not priced" in str(plan.notes)


def test_the_tracker_holds_no_gradient_for_a_shared_input():
    def run(net, x):
        memory = hidden = net.blocks[0](x)
        for block in net.blocks[1:]:
            hidden = block(hidden, memory)
        return hidden

    def build():
        wide = Block(32, 512, lambda x, memory: x.tanh().tanh()[..., :32] + memory)
        return Net(Block(), wide, *(Block(rest=torch.add) for _ in range(8)), run=run)

    check(build, (512, 32), recomputed=[1])


def test_each_unit_casts_its_fp32_arguments():
    def run(net, x):
        return in_turn(net, x, torch.ones(len(x), 256, 256))

    def build():
        def scaled(x, table):
            return x * table[..., :32].to(x.dtype)

        return Net(*(Block(rest=scaled) for _ in range(4)), run=run)

    check(build, (256, 32), recomputed=range(4))


def test_a_model_may_cast_its_input_back_to_the_type_of_its_shards():
    def run(net, x):
        x = x.to(net.blocks[0].linear.weight.dtype)
        return in_turn(net, x)

    check(lambda: Net(Block(256, 2), run=run), (1024, 256))


def test_a_config_s_cap_is_said_to_be_inexact():
    job = {"gpus": 8, "global_batch": 8, "work_cap": 0}
    named = plan_sharding("llama-3.2-1b", seq_len=512, cap_gib=20, **job)
    graph = plan_sharding("resnet50", cap_gib=20, **job)
    assert ["from_torch" in str(plan.notes) for plan in (named, graph)] == [True, False]
