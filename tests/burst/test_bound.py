"""The bound of the default accounting, against the engine's replay of many placements."""

import itertools
import math

import numpy as np
import pytest

from shardwright import GraphBuilder, plan_burst
from shardwright.planners.burst.accounting import Accounting
from shardwright.planners.burst.placement import Placement
from shardwright.planners.burst.schedule import highest_amplification
from shardwright.planners.burst.splits import Split


def tiny_graph(seed):
    rng, net = np.random.default_rng(seed), GraphBuilder("tiny")

    def layer(*inputs):
        fixed, each = rng.uniform(0, 300e-6, 2)
        return net.layer(
            inputs,
            (int(10 ** rng.uniform(3, 6.5)),),
            parameters={"weight": (int(10 ** rng.uniform(4, 7)),)},
            times_s={batch: (fixed + each * batch, 2 * each * batch) for batch in (1, 4)},
        )

    fork = layer(net.input((1,)))
    [
        lambda: layer(layer(layer(fork))),
        lambda: layer(layer(fork), layer(fork)),
        lambda: layer(layer(layer(fork)), fork),
    ][seed % 3]()
    return net.build()


@pytest.mark.parametrize("seed", range(6))
def test_no_placement_beats_the_bound(seed):
    job = {"gpus": 3, "global_batch": 4, "amplification": (1.5, None)[seed // 3]}
    plan = plan_burst(tiny_graph(seed), **job)
    accounting, best_s = Accounting(plan.job), math.inf
    firsts, others = (
        [(0,), (0, 1), (0, 1, 2)],
        [(0,), *([(1,), (0, 1)], [(2, 1), (0, 1, 2)])[seed % 2]],
    )
    for ranks in itertools.product(firsts, others, others, others):
        placement = Placement.listing(range(4), [Split(len(own)) for own in ranks], ranks)
        priced = accounting.price(placement)
        if highest_amplification(priced.layers) <= plan.job.limits.limit:
            best_s = min(best_s, priced.step_time_s)
    assert plan.lower_bound_s <= best_s * (1 + 1e-9)
    assert plan.step_time_s <= 1.15 * best_s


@pytest.mark.parametrize("seed", range(3))
def test_no_deal_of_a_large_block_beats_the_bound(seed):
    """Eight layers in four branches, of which one forks and joins again, on two lanes."""
    rng, net = np.random.default_rng(seed), GraphBuilder("large block")

    def layer(*inputs):
        forward_s, values = rng.uniform(50e-6, 500e-6), int(10 ** rng.uniform(5, 6.5))
        times = {1: (forward_s, 2 * forward_s)}
        return net.layer(inputs, (values,), parameters={"weight": (1,)}, times_s=times)

    fork = layer(net.input((1,)))
    inner = layer(fork)
    layer(layer(layer(inner), layer(inner)), layer(layer(fork)), layer(fork), layer(fork))
    job = {"gpus": 2, "global_batch": 1, "network_gbps": 100, "latency_us": 10}
    # A searched plan's bound stops at its own step, which would hide one that is too high.
    serial = plan_burst(net.build(), **job, baseline="data-parallel")
    accounting, order, steps_s = Accounting(serial.job), serial.order, []
    for lanes in itertools.product([(0,), (1,)], repeat=8):
        placement = Placement.listing(order, [Split(1)] * 10, [(0,), *lanes, (0,)])
        steps_s.append(accounting.price(placement).step_time_s)
    assert 0.85 * min(steps_s) < serial.lower_bound_s <= min(steps_s) < serial.step_time_s


def block(*branches, values=1):
    """A layer is its forward milliseconds at each batch, with its output's size if that differs."""
    net = GraphBuilder("block")

    def layer(inputs, times_ms, size=values):
        times = {batch: (ms / 1e3, 2 * ms / 1e3) for batch, ms in times_ms.items()}
        return net.layer(inputs, (size,), parameters={"weight": (1,)}, times_s=times)

    instant = {1: 0.001, 2: 0.001}
    fork, ends = layer([net.input((1,))], instant), []
    for branch in branches:
        ends.append(fork)
        for own in branch:
            ends[-1] = layer(ends[-1:], *(own if isinstance(own, tuple) else [own]))
    layer(ends, instant, 1)
    return net.build()


def bound_and_best(graph, job, on_fork, on_others):
    """A slow plan's bound, which its own step does not cap; and the best on those ranks."""
    slow = plan_burst(graph, **job, amplification=None, baseline="data-parallel")
    accounting, best_s = Accounting(slow.job), math.inf
    for ranks in itertools.product(on_fork, *[on_others] * (len(graph) - 1)):
        placement = Placement.listing(slow.order, [Split(len(own)) for own in ranks], ranks)
        best_s = min(best_s, accounting.price(placement).step_time_s)
    assert best_s < 0.97 * slow.step_time_s
    return slow.lower_bound_s, best_s


FIXED = {1: 10, 2: 10}
ONE_MS = 500_000
"""Values that take 1 ms at 8 Gb/s."""
SLOW_LINKS = {"network_gbps": 8, "latency_us": 0}
ON_TWO = [(0,), (1,), (0, 1)]


@pytest.mark.parametrize(
    ("graph", "job", "on_fork", "on_others"),
    [
        pytest.param(
            block([FIXED], [FIXED], [FIXED], [FIXED], values=2 * ONE_MS),
            {"gpus": 2, "global_batch": 1, **SLOW_LINKS},
            [(0,)],
            [(0,), (1,)],
            id="a further GPU idles until its first input, and after its last output",
        ),
        pytest.param(
            block(*[[(FIXED, 4 * ONE_MS)]] * 3),
            {"gpus": 3, "global_batch": 1, **SLOW_LINKS},
            [(0,)],
            [(0,), (1,), (2,)],
            id="moves into the join take turns",
        ),
        pytest.param(
            block(*[[(FIXED, 1), (FIXED, 1)]] * 3, values=40 * ONE_MS),
            {"gpus": 3, "global_batch": 1, **SLOW_LINKS},
            [(0,)],
            [(0,), (1,)],
            id="branches take turns on the fork's GPU before they can leave it",
        ),
        pytest.param(
            block([{1: 4, 2: 30}], [{1: 20, 2: 20}], [FIXED]),
            {"gpus": 2, "global_batch": 2},
            [(0,), (0, 1)],
            ON_TWO,
            id="nothing runs beside a layer on all the GPUs",
        ),
        pytest.param(
            block(*[[(FIXED, 1)]] * 3, values=40 * ONE_MS),
            {"gpus": 4, "global_batch": 1, "gpus_per_node": 2},
            [(0,)],
            [(0,), (1,), (2,)],
            id="a branch shares the fork's node, or pays the network",
        ),
        pytest.param(
            block([{1: 8, 2: 10, 4: 20}], [{1: 10, 4: 10}], [{1: 10, 4: 10}]),
            {"gpus": 4, "global_batch": 4},
            [(0,)],
            [(0,), (1,), (2, 3), (0, 1, 2, 3)],
            id="branches of unequal width run side by side",
        ),
    ],
)
def test_each_argument_of_the_bound_is_tight(graph, job, on_fork, on_others):
    bound_s, best_s = bound_and_best(graph, job, on_fork, on_others)
    assert 0.95 * best_s < bound_s <= best_s * (1 + 1e-9)


def test_a_part_of_a_node_takes_only_a_part_of_the_optimizer():
    """Layers gain from two GPUs, and of three GPUs only the first two share a node."""
    net = GraphBuilder("heavy")
    x = net.input((1,))
    for _ in range(3):
        times = {1: (1e-3, 1e-3), 2: (4e-3, 4e-3)}
        x = net.layer([x], (1,), parameters={"weight": (10**8,)}, times_s=times)
    job = {"gpus": 3, "global_batch": 2, "gpus_per_node": 2, "amplification": None}
    slow = plan_burst(net.build(), **job, layers=[1] * 3)
    steps_s = [
        plan_burst(net.build(), **job, layers=list(ranks)).step_time_s
        for ranks in itertools.product([[0], [1], [2], [0, 1]], repeat=3)
    ]
    assert 0.9 * min(steps_s) < slow.lower_bound_s <= min(steps_s) * (1 + 1e-9)


def convolutions(rng):
    """Timed by the hardware model, so that both the host and the device set a pace."""
    net = GraphBuilder("convolutions")
    fork, ends = net.conv2d(net.input((3, 64, 64)), 64, 3, padding=1), []
    for length in rng.integers(1, 3, 3):
        ends.append(fork)
        for filters in 2 ** rng.integers(4, 9, length):
            ends[-1] = net.conv2d(ends[-1], int(filters), 3, padding=1)
    net.concat(ends)
    return net.build()


@pytest.mark.parametrize("seed", range(8))
def test_no_descent_over_any_ranks_passes_the_bound(seed):
    rng = np.random.default_rng(seed)
    if seed % 2:
        graph = convolutions(rng)
    else:
        layers = [{1: a, 12: a + b} for a, b in rng.uniform(0.05, 1, (6, 2))]
        graph = block(layers[:3], layers[3:5], layers[5:], values=int(10 ** rng.uniform(4, 6)))
    per_node = (4, 2)[seed // 2 % 2]
    job = {"gpus": 4, "global_batch": 12, "gpus_per_node": per_node, "every_count": seed >= 4}
    slow = plan_burst(graph, **job, amplification=None, layers=[1] * len(graph))
    found = plan_burst(graph, **job, amplification=None)
    accounting = Accounting(slow.job)
    widths = (1, 2, 3, 4) if job["every_count"] else (1, 2, 4)
    lists = [
        ranks
        for width in widths
        for ranks in itertools.combinations(range(4), width)
        if len({rank // per_node for rank in ranks}) == math.ceil(width / per_node)
    ]

    def step_s(ranks):
        placement = Placement.listing(found.order, [Split(len(own)) for own in ranks], ranks)
        return accounting.price(placement).step_time_s

    best = [layer.ranks for layer in found.layers]
    for at in rng.permutation(len(graph)):
        best = min(([*best[:at], own, *best[at + 1 :]] for own in [best[at], *lists]), key=step_s)
    assert 0.8 * step_s(best) < slow.lower_bound_s <= step_s(best) * (1 + 1e-9)
