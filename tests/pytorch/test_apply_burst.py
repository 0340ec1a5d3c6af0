"""Burst plans on real ranks, against the same training in one process."""

import copy
import random
from functools import cache

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

from gloo_ranks import run_on_ranks
from pytorch import burst_nets
from pytorch.burst_nets import BATCH, seeded
from scripts.track_sharding import fake_ranks
from shardwright import (
    GraphBuilder,
    InputError,
    apply_burst,
    apply_sharding,
    from_torch,
    plan_burst,
    plan_sharding,
)

NETS = ("chain", "residual", "inception")


@cache
def graph_of(name):
    return from_torch(*seeded(name))


def plan_for(graph, gpus, **settings):
    return plan_burst(graph, gpus=gpus, global_batch=BATCH, every_count=True, **settings)


def searched(name, gpus):
    """With times that make some layers worth spreading, and others not."""
    rng, graph = random.Random(gpus), graph_of(name)
    slopes = [rng.choice([0, 0.01]) for _ in graph.layers]
    times_s = [[0.001 + slope * batch for batch in range(1, BATCH + 1)] for slope in slopes]
    return plan_for(graph, gpus, times_s=times_s, amplification=1.5)


def drawn(name, gpus):
    return plan_for(graph_of(name), gpus, baseline="random", seed=gpus)


def everywhere(graph, gpus):
    return plan_for(graph, gpus, layers=[gpus] * len(graph))


def written_chain():
    """As a built-in graph is: by hand, and with names of its own."""
    net = GraphBuilder("chain")
    x = net.max_pool(net.activation(net.conv2d(net.input((3, 8, 8)), 4, 3)), 2)
    net.linear(net.activation(net.linear(net.flatten(x), 8), "tanh"), 5)
    return net.build()


def check_like_one_process(name, plan, short, results):
    same, gradients = burst_nets.trained(name, None, short)
    own_names = dict(seeded(name)[0].named_parameters())
    planned = [p.name for layer in plan.graph.layers for p in layer.parameters]
    names = dict(zip(planned, planned if planned[0] in own_names else own_names, strict=True))
    for rank, (own_same, own_gradients) in enumerate(results):
        torch.testing.assert_close(own_same, same, rtol=1e-3, atol=1e-4)
        runs = {
            names[key]
            for layer, placed in zip(plan.graph.layers, plan.layers, strict=True)
            for key in (*(p.name for p in layer.parameters), *layer.tied_parameters)
            if rank in placed.ranks
        }
        if name == "awkward":  # All ranks work out its scale, and some its positions.
            runs |= own_gradients.keys() & {"scale", "positions.weight"}
        expected = {key: gradients[key] for key in runs & gradients.keys()}
        torch.testing.assert_close(own_gradients, expected, rtol=1e-3, atol=1e-4)


@pytest.fixture(scope="module")
def three_ranks():
    cases = [(name, make(name, 3), None) for name in NETS for make in (searched, drawn)]
    # Rank 1 has no layer, and two samples leave out rank 0 of the others too.
    by_hand = plan_for(written_chain(), 3, layers=[[2, 0]] * 4 + [[0]] * 2 + [[2]])
    cases += [("awkward", drawn("awkward", 3), None), ("chain", by_hand, 1)]
    extras = (everywhere(graph_of(name), 3) for name in ("noisy", "lookup"))
    return cases, run_on_ranks(burst_nets.on_rank, cases, *extras, ranks=3)


def test_three_ranks_train_as_one_process(three_ranks):
    cases, ranks = three_ranks
    for at, case in enumerate(cases):
        check_like_one_process(*case, [results["trained"][at] for results in ranks])


def test_four_ranks_train_as_one_process(tmp_path):
    cases = [(name, make(name, 4), None) for name in NETS for make in (searched, drawn)]
    assert all(len({layer.ranks for layer in plan.layers}) > 1 for _, plan, _ in cases)
    cases[1] = (*cases[1][:2], 2)
    cases[0][1].save(tmp_path / "plan.json")
    given = [("chain", tmp_path / "plan.json"), *cases[1:]]
    ranks = run_on_ranks(burst_nets.on_rank, given, ranks=4)
    for at, case in enumerate(cases):
        check_like_one_process(*case, [results["trained"][at] for results in ranks])


def test_norms_see_a_ranks_share_and_noise_is_drawn_once(three_ranks):
    (dropped, added, noise), state = three_ranks[1][0]["chance"]
    for results in three_ranks[1]:
        torch.testing.assert_close(results["chance"], ((dropped, added, noise), state))
    torch.testing.assert_close(added, noise.expand_as(added))
    assert len(noise.unique()) == BATCH

    model, (x,) = seeded("noisy")
    for rank in range(3):
        normed, kept = model[1](model[0](x[rank::3])), dropped[rank::3] != 0
        torch.testing.assert_close(dropped[rank::3], 2 * normed * kept, rtol=1e-3, atol=1e-4)
        assert 0 < kept.sum() < kept.numel()
        if rank == 0:
            torch.testing.assert_close(state, model.state_dict())


def test_a_rank_that_fails_ends_the_others(three_ranks):
    raised = [results["errors"] for results in three_ranks[1]]
    for errors in raised:
        assert "rank 0 called the module, and rank 1 called state_dict()" in errors["calls"]
        assert "Every rank must pass the whole batch" in errors["data"]
    assert raised[1]["forward"].startswith("IndexError")
    assert raised[1]["backward"] == "MemoryError: no room"
    for errors in (raised[0], raised[2]):
        for message in (errors["forward"], errors["backward"]):
            assert message.startswith("RuntimeError")
            assert "Timed out" not in message


def test_a_rank_that_dies_ends_the_others():
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="burst plan"):
        run_on_ranks(burst_nets.dying, everywhere(graph_of("lookup"), 2))


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.function, self.last = nn.Linear(4, 4), function, nn.Linear(4, 4)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: -gradient)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x - x.mean(0), r"mean in the top module \(test_apply_burst.py:\d+\) mixes"),
        (lambda x: x.softmax(0), "softmax .* mixes samples"),
        (lambda x: x.roll(1), "roll .* mixes samples"),
        (lambda x: x[torch.randperm(len(x))], "index .* mixes samples"),
        (lambda x: x.T.reshape(x.shape) + x, "mixes samples"),
        (lambda x: nn.functional.scaled_dot_product_attention(x, x, x), "attention .* mixes"),
        (lambda x: x.view(BATCH, 4), "runs on 7 samples, but not on 14"),
        (lambda x: torch.stack([row + 1 for row in x]), "loop over the samples"),
        (lambda x: x * random.random(), "Python's `random`"),
        (Reversed.apply, "a backward of its own, ReversedBackward"),
    ],
)
def test_what_cannot_be_cut_by_sample_is_refused(function, message):
    model, x = Between(function), torch.zeros(BATCH, 4)
    plan = everywhere(from_torch(model, x), 2)
    with fake_ranks(2), pytest.raises(InputError, match=message):
        apply_burst(model, plan)(x)


class Stateful(Between):
    """Its function also gets the module."""

    def __init__(self, function):
        super().__init__(lambda x: function(self, x))
        self.calls, self.kept, self.is_ready, self.losses = 0, None, False, []
        self.scale, self.steps = torch.ones(()), nn.Buffer(torch.zeros(()))


def counts(module, x):
    module.calls += 1
    return x * module.calls


def starts_once(module, x):
    x = x if module.is_ready else x.tanh()
    module.is_ready = True
    return x


def keeps_its_state(module, x):
    module.kept = x.detach()
    return x


def replaces_a_buffer(module, x):
    module.steps = module.steps + 1
    return x * module.steps


def decays(module, x):
    module.scale = module.scale * 0.9
    return x * module.scale


def adds_a_loss(module, x):
    module.losses.append(module.first.weight.square().sum())
    return x


def caches(module, x):
    module.calls, module.kept = x.shape[-1], torch.arange(4.0)
    module.scaled = 2 * module.first.weight
    return x @ module.scaled + module.kept * module.calls


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (counts, "sets 'calls' to 2, so that each call depends"),
        (starts_once, "sets 'is_ready' to True"),
        (keeps_its_state, "stores a tensor in 'kept'"),
        (replaces_a_buffer, "stores a tensor in 'steps'"),
        (decays, "stores a tensor in 'scale'"),
        (adds_a_loss, "stores a tensor in 'losses'"),
    ],
)
def test_what_forward_leaves_on_the_module_is_refused(function, message):
    x = torch.zeros(BATCH, 4)
    plan = everywhere(from_torch(Stateful(function), x), 2)
    with fake_ranks(2), pytest.raises(InputError, match=message):
        apply_burst(Stateful(function), plan)(x)


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_forward_may_leave_what_it_would_work_out_again():
    model, twin, x = Stateful(caches), Stateful(caches), torch.randn(BATCH, 4)
    twin.load_state_dict(model.state_dict())
    with fake_ranks(1):
        apply_burst(model, everywhere(from_torch(Stateful(caches), x), 1))
        torch.testing.assert_close([model(x), model(2 * x)], [twin(x), twin(2 * x)])


def test_second_gradients_and_copies_are_refused():
    model, x = Between(torch.tanh), torch.randn(BATCH, 4, requires_grad=True)
    with fake_ranks(1):
        apply_burst(model, everywhere(from_torch(model, x), 1))
        with pytest.raises(InputError, match="create_graph=True"):
            torch.autograd.grad(model(x).sum(), x, create_graph=True)
        with pytest.raises(InputError, match="Save its state_dict"):
            copy.deepcopy(model)


@pytest.mark.parametrize("function", [lambda x: x - x.mean(0), lambda x: (x @ x.T).softmax(1) @ x])
def test_a_plan_that_spreads_a_mixing_layer_says_so(function):
    ends_in_loss = Between(torch.tanh)
    ends_in_loss.register_forward_hook(lambda _, __, output: output.mean() * 2)
    x = torch.zeros(BATCH, 4)
    mixed, plain = from_torch(Between(function), x), from_torch(ends_in_loss, x)
    plans = [everywhere(mixed, 2), everywhere(mixed, 1), everywhere(plain, 2)]
    assert ["mixes samples" in str(plan.notes) for plan in plans] == [True, False, False]


def test_a_layer_on_one_rank_may_mix_samples():
    model, x = Between(lambda x: (x @ x.T).softmax(0) @ x), torch.randn(BATCH, 4)
    expected = model(x)
    with fake_ranks(1):
        apply_burst(model, everywhere(from_torch(model, x), 1))
        torch.testing.assert_close(model(x), expected)


def test_a_plan_that_does_not_suit_is_refused():
    (model, inputs), graph = seeded("chain"), written_chain()
    plan = everywhere(graph, 2)
    by_filter = [{"ranks": [0, 1], "split": {"outputs": 2}}] * 2 + [1] * 5
    with pytest.raises(InputError, match=r"splits layer 0 \(conv\) as outputs/2, but only"):
        apply_burst(model, plan_for(graph, 2, layers=by_filter))
    with pytest.raises(InputError, match=r"'linear\.weight' with shape \(8, 36\), but .* missing"):
        apply_burst(model[:4], plan)
    with pytest.raises(InputError, match=r"'7\.bias', which the plan lacks"):
        apply_burst(nn.Sequential(*model, nn.Linear(5, 2)), plan)
    with pytest.raises(InputError, match="give it to apply_burst"):
        apply_sharding(model, plan)
    with pytest.raises(InputError, match="give it to apply_sharding"):
        apply_burst(model, plan_sharding(graph, gpus=2, global_batch=2))
    with fake_ranks(3), pytest.raises(InputError, match=r"for 2 GPUs, but .* 3 ranks"):
        apply_burst(model, plan)
    with fake_ranks(2):
        model[2] = nn.AvgPool2d(2)
        with pytest.raises(
            InputError, match=r"layer 2 \(maxpool\), but the module runs no max_pool"
        ):
            apply_burst(model, plan)(*inputs)
        with pytest.raises(InputError, match="already runs a burst plan"):
            apply_burst(model, plan)
