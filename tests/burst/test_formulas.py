"""Costs against arithmetic by hand, with no overlap. The network moves 1 GB/s after 10 µs."""

from functools import partial

import numpy as np
import pytest

import shardwright
from shardwright import GraphBuilder, InputError, NothingFitsError, load_hardware
from shardwright.costs import Collective, Costs
from shardwright.costs.layers import Origin
from shardwright.models.graph import Timing, load_graph
from shardwright.planners.burst import formulas
from shardwright.planners.burst.job import BurstJob
from shardwright.planners.burst.splits import candidate_splits
from shardwright.planners.burst.tables import fill_tables
from shardwright.planners.burst.wiring import wire

plan_burst = partial(shardwright.plan_burst, overlap=False)

SLOW = {"gpus": 8, "network_gbps": 8, "latency_us": 10}


def both_ways(values, value_bytes=2):
    return pytest.approx(2 * (10e-6 + values * value_bytes / 1e9))


def all_reduce(size, ranks):
    return pytest.approx(10e-6 + 2 * (ranks - 1) / ranks * size / 1e9)


def convolutions():
    """Not square, so that height, width and filters cannot be mixed up."""
    net = GraphBuilder("two")
    x = net.conv2d(net.input((3, 64, 32)), 16, 3, padding=1)
    net.conv2d(x, 24, 3, padding=1)
    return net.build()


def linears():
    net = GraphBuilder("two")
    net.linear(net.activation(net.linear(net.input((100,)), 600)), 40)
    return net.build()


SAMPLE = 16 * 64 * 32


@pytest.mark.parametrize(
    ("first", "second", "samples"),
    [
        (4, 2, 3),  # ranks 2 and 3 hand over their 3
        (1, 4, 9),  # rank 0 keeps 3 of its 12
        (4, [2, 3], 3),
        (4, [4, 5], 6),  # nothing stays
        (2, [1, 0], 6),
        (8, 4, 2),  # 12 over 8 rounds up to 2
        (3, 2, 4),
    ],
)
def test_a_transfer_moves_what_is_not_in_place(first, second, samples):
    plan = plan_burst(convolutions(), **SLOW, global_batch=12, layers=[first, second])
    assert plan.layers[1].transfer_s == both_ways(samples * SAMPLE)


def test_the_same_ranks_move_nothing_and_fp32_moves_twice_the_bytes():
    job = {"global_batch": 12, "precision": "fp32", **SLOW}
    assert plan_burst(convolutions(), **job, layers=[5, 5]).layers[1].transfer_s == 0
    moved = plan_burst(convolutions(), **job, layers=[4, 2]).layers[1].transfer_s
    assert moved == both_ways(3 * SAMPLE, 4)


@pytest.mark.parametrize(
    ("split", "halo"),
    [
        ({"height": 4}, 2 * 32),
        ({"width": 4}, 2 * 64),
        ({"height": 2, "width": 2}, 33 * 17 - 32 * 16),
    ],
)
def test_tiles_exchange_their_halo(split, halo):
    entry = {"ranks": range(4), "split": split}
    layer = plan_burst(convolutions(), **SLOW, global_batch=1, layers=[entry] * 2).layers[1]
    assert layer.transfer_s == both_ways(16 * halo)
    assert layer.sync_s == all_reduce(4 * (24 * 16 * 9 + 24), 4)


def test_a_filter_split_gathers_its_input_and_syncs_its_own_filters():
    entry = {"ranks": range(8), "split": {"outputs": 4}}
    layer = plan_burst(convolutions(), **SLOW, global_batch=2, layers=[entry] * 2).layers[1]
    assert layer.transfer_s == both_ways(SAMPLE * 3 / 4)
    assert layer.sync_s == all_reduce(4 * (24 * 16 * 9 + 24) / 4, 2)


def test_outputs_then_inputs_need_only_the_partial_sums():
    by_output, by_input = ({"ranks": range(4), "split": {by: 4}} for by in ("outputs", "inputs"))
    given = [by_output, by_output, by_input]
    first, _, second = plan_burst(linears(), **SLOW, global_batch=8, layers=given).layers
    assert first.sync_s == second.transfer_s == 0
    assert second.sync_s == all_reduce(8 * 40 * 2, 4)


def test_a_skip_edge_pays_for_its_transfer():
    net = GraphBuilder("skip")
    fork = net.linear(net.input((1,)), 10**6)
    narrow = net.layer([fork], (1,), times_s={1: (0, 0)})
    net.layer([fork, narrow], (1,), times_s={1: (0, 0)})
    fork, _, join = plan_burst(net.build(), **SLOW, global_batch=1, layers=[1, 1, [1]]).layers
    assert join.start_s - fork.finish_s == both_ways(10**6)


@pytest.mark.parametrize(("ranks", "domains"), [(range(8), 1), (range(4, 12), 2), (range(16), 2)])
def test_sync_is_the_collective_of_the_gpu_links(ranks, domains):
    job = {"gpus": 16, "global_batch": 16, "gpu": "h100"}
    plan = plan_burst(convolutions(), **job, layers=[ranks] * 2)
    costs, size = Costs.on(load_hardware("h100")), 4 * (24 * 16 * 9 + 24)
    expected = costs.collective(Collective.ALL_REDUCE, size, len(ranks), domains)
    assert plan.layers[1].sync_s == pytest.approx(expected)
    assert any("own links" in note for note in plan.notes)


def test_a_time_table_is_interpolated_and_its_extrapolation_flagged():
    job = {"global_batch": 12, "times_s": [[2e-3, 6e-3]] * 2, "time_batches": [2, 6], **SLOW}
    plan = plan_burst(convolutions(), **job, layers=[4, 1])
    assert [layer.compute_s for layer in plan.layers] == pytest.approx([3e-3, 12e-3])
    assert [layer.origin for layer in plan.layers] == [Origin.INTERPOLATED, Origin.EXTRAPOLATED]
    assert any("extrapolated" in note for note in plan.notes)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([[1, 1], [1, -1]], r"layer 1 \(conv"),
        ([[np.nan, 1], [1, 1]], r"layer 0 \(conv"),
        ([[1, 1]], "shape"),
        ([1, 1], "shape"),
    ],
)
def test_a_bad_time_table_is_refused(table, message):
    with pytest.raises(InputError, match=message):
        plan_burst(convolutions(), gpus=2, global_batch=2, times_s=table)


def test_batches_that_ran_out_of_memory_are_avoided():
    net = GraphBuilder("large")
    times = [Timing(batch=2, forward_s=1, backward_s=1), Timing(batch=3, out_of_memory=True)]
    net.layer([net.input((1,))], (1,), times=times, name="big")
    plan = plan_burst(net.build(), gpus=4, global_batch=8, amplification=1)
    assert (plan.step_time_s, plan.layers[0].one_gpu_s) == (2, 8)
    with pytest.raises(NothingFitsError, match=r"layer 0 \(big\) ran out of memory"):
        plan_burst(net.build(), gpus=2, global_batch=8)


@pytest.mark.parametrize("links", [{"gpu": "h100"}, {"gpu": "mi300x"}, {"network_gbps": 77}])
def test_repeated_calls_fill_the_first_calls_tables_to_the_last_bit(links):
    """The later ones take their collectives from a tape."""
    formulas._collective.cache_clear()
    said = {"gpus": 16, "global_batch": 8, "splits": "sample,filter", "overlap": False}
    job = BurstJob.of(load_graph("vgg16"), **said, **links)
    splits = candidate_splits(job.limits)[:, ::3].copy()
    first, *_, last = (fill_tables(job, wire(job.graph), splits) for _ in range(12))
    assert formulas._collective(Collective.ALL_REDUCE, job.costs.links)._tape is not None
    assert np.array_equal(first.own, last.own)
    assert np.array_equal(first.transfer, last.transfer)
