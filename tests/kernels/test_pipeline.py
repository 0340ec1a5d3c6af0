import itertools
from dataclasses import replace

import numpy as np
import pytest

from pipeline_jobs import NAMED, costs_of, exists, job_of, random_costs
from shardwright.errors import ArrayError
from shardwright.planners.layouts.pricing.lowering import step_timeline


def job(
    schedule="1f1b",
    ranks=1,
    micro_batches=1,
    *,
    virtual=1,
    layers=None,
    split=None,
    block=(),
    head=(),
    step=(),
    blocking=False,
    forward_only=False,
):
    """Equal blocks that take 1 s forward and 2 s backward and save 1 byte, unless changed."""
    layers = sum(split) if split else layers or ranks * virtual
    usual = {"forward": 1, "input_gradient": 1, "weight_gradient": 1, "activations": 1}
    costs = costs_of(head=head, blocks=[usual | dict(block)], **dict(step))
    pipeline = (schedule, ranks, virtual, micro_batches, blocking)
    return replace(job_of(*costs, layers, [pipeline], split or ()), forward_only=forward_only)


def step_time(*arguments, **keywords):
    return job(*arguments, **keywords).evaluate().step_time[0]


@pytest.mark.parametrize(("p", "rounds"), list(itertools.product([1, 2, 3, 8], [1, 2, 5])))
def test_textbook_bubble_and_micro_batches_in_flight(p, rounds):
    """Narayanan et al. 2021: the bubble is (p - 1) / (v m) of the busy time."""
    m = p * rounds
    in_flight = {
        ("gpipe", 1): [m] * p,
        ("1f1b", 1): [p - rank for rank in range(p)],
        # Korthikanti et al. 2022: the first rank holds p (1 + (p - 1) / (p v)) stages' worth.
        ("interleaved", 3): [min(3 * p + p - 1 - 2 * rank, 3 * m) for rank in range(p)],
    }
    for (schedule, v), expected in in_flight.items():
        pipeline = job(schedule, p, m, virtual=v, split=[1] * (p * v))
        assert pipeline.evaluate().step_time[0] == 3 * (v * m + p - 1)
        assert pipeline.memory_by_category().sum(axis=1).tolist() == expected


def test_fewer_micro_batches_than_stages():
    assert step_time("1f1b", 8, 3) == 3 * (3 + 7)


def test_forward_only_fills_the_pipeline_once():
    assert step_time("1f1b", 4, 6, forward_only=True) == 6 + 3


def test_sends_on_one_link_wait_their_turn():
    """Four 5 s sends leave at 1, 6, 11 and 16; the last forward then takes 1 s more."""
    assert step_time("gpipe", 2, 4, forward_only=True, step={"far_send": 5}) == 22


def test_a_blocking_send_holds_up_the_sender():
    slow = {"forward_only": True, "step": {"far_send": 0.5}}
    assert step_time("gpipe", 2, 4, **slow) == 4 + 0.5 + 1
    assert step_time("gpipe", 2, 4, blocking=True, **slow) == 4 * 1.5 + 1


def test_gradients_are_reduced_once_a_step_and_overlap_the_last_backward():
    """Four layers, three micro-batches: 36 s of compute. The first bucket is ready at 30 s."""
    assert step_time(micro_batches=3, layers=4, block={"last_reduce": 1}) == 36 + 1
    assert step_time(micro_batches=3, layers=4, block={"last_reduce": 5}) == 30 + 4 * 5
    assert step_time(micro_batches=3, layers=4, block={"late_reduce": 1}) == 36 + 4


def test_gathers_are_prefetched_one_layer_ahead():
    forward = {"layers": 4, "forward_only": True}
    assert step_time(block={"forward_gather": 0.5}, **forward) == 0.5 + 4
    assert step_time(block={"forward_gather": 3}, **forward) == 4 * 3 + 1


def test_copies_from_the_host_run_ahead_and_gathers_wait_for_them():
    forward = {"layers": 4, "forward_only": True}
    assert step_time(block={"fetch": 0.5}, **forward) == 0.5 + 4
    assert step_time(block={"fetch": 3}, **forward) == 4 * 3 + 1
    # The two links work side by side, so only one gather adds to the four copies.
    assert step_time(block={"fetch": 3, "forward_gather": 2}, **forward) == 4 * 3 + 2 + 1


def test_a_pass_ends_once_its_copies_have_reached_the_host():
    """Four layers: 4 s forward, 8 s backward. The first gradient is ready at 6 s."""
    assert step_time(layers=4, block={"flush": 1}) == 12 + 1
    assert step_time(layers=4, block={"flush": 5}) == 6 + 4 * 5
    assert step_time(layers=4, block={"flush": 1, "reduce": 0.5}) == 12 + 0.5 + 1
    # The last layer's activations leave, and come back, with nothing to hide behind.
    assert step_time(layers=4, block={"offload": 0.5}) == 12 + 0.5 + 0.5
    assert step_time(layers=4, block={"late_copy": 1, "optimizer": 2}) == 12 + 4 + 8


def test_every_stage_gathers_its_updated_weights_while_the_pipeline_fills():
    assert step_time("1f1b", 4, 1, forward_only=True, block={"first_gather": 3}) == 3 + 4


def test_the_slower_of_host_and_device_sets_a_pass():
    """The host needs 2 s for each of two blocks; the device needs 1 s each and 3 s for the head."""
    costs = {"block": {"host_forward": 2}, "layers": 2, "forward_only": True}
    assert step_time(**costs) == 4
    assert step_time(head={"forward": 3}, **costs) == 5
    assert step_time(head={"forward": 3}, step={"host_serial": 0.25}, **costs) == 5 + 1


def test_the_optimizer_waits_for_every_rank():
    assert step_time("1f1b", 2, 2, head={"optimizer": 7}, step={"overhead": 0.5}) == 9 + 7 + 0.5


@pytest.mark.parametrize(
    ("layers", "ranks", "head"), [(28, 8, 0), (9, 4, 7), (12, 3, 4), (5, 4, 20)]
)
def test_the_chosen_split_has_the_least_busy_rank_of_any(layers, ranks, head):
    def busiest(split):
        return max(3 * max(split), 3 * split[-1] + head)

    split = job("1f1b", ranks, 64, layers=layers, head={"forward": head}).evaluate().split(0)
    # The other ranks are alike, so only the last one's share is open.
    best = min(busiest([-((last - layers) // (ranks - 1)), last]) for last in range(layers + 1))
    assert (sum(split), busiest(split)) == (layers, best)


def test_layers_move_to_later_stages_when_the_first_runs_out_of_memory():
    """Rank r holds 4 - r micro-batches, so 8 bytes hold 2, 2, 4 and 8 layers."""
    found = job("1f1b", 4, 8, layers=12, step={"memory_limit": 8}).evaluate()
    assert (found.split(0), found.peak[0], found.fits[0]) == ((2, 2, 4, 4), 8, True)


def test_a_send_costs_what_the_unit_before_the_cut_says():
    """The cut is crossed once each way, and the blocks take no time."""
    costs = costs_of({"far_send": 1}, blocks=[{"far_send": 10**i} for i in range(1, 11)])
    for first in range(4):
        pipeline = job_of(*costs, range(2, 12), [("1f1b", 2, 1, 1, 0)], [first, 10 - first])
        assert pipeline.evaluate().step_time[0] == 2 * 10**first


def test_each_rank_has_its_own_costs_and_memory_limit():
    """Two layers of 1 byte on each rank, of which the second is three times slower and small."""
    fast = costs_of(blocks=[{"forward": 1, "weights": 1}], memory_limit=9)
    slow = costs_of(blocks=[{"forward": 3, "weights": 1}], memory_limit=1)
    costs = map(np.concatenate, zip(fast, slow, strict=True))
    mixed = job_of(*costs, 4, [("1f1b", 2, 1, 1, 0)], [2, 2], rank_kinds=[0, 1])
    found = mixed.evaluate()
    assert (found.step_time[0], found.fits[0]) == (2 + 6, False)
    found = replace(mixed, splits=np.array([3, 1], np.int32)).evaluate()
    assert (found.step_time[0], found.peak[0], found.fits[0]) == (3 + 3, 3, True)


def test_micro_batches_share_kept_copies_and_new_gradients():
    """One micro-batch trades its activation for a gradient; several hold both, and one more."""
    block = {"copy": 100, "keeps_copy": 1, "activations": 10, "reduced": 5}
    assert job(layers=2, block=block).evaluate().peak[0] == 2 * 110
    assert job("gpipe", 1, 3, layers=2, block=block).evaluate().peak[0] == 2 * (105 + 3 * 10)
    # One at a time, a block's copy is freed before its gradient is packed: only the other's stays.
    block |= {"reduce_buffer": 1000}
    assert job("1f1b", 1, 3, layers=2, block=block).evaluate().peak[0] == 2 * 5 + 110 + 1000 + 5


def test_the_replay_equals_the_engine_on_random_costs():
    for seed in range(300):
        rng = np.random.default_rng(seed)
        shapes = itertools.product(NAMED, [1, 2, 3, 4], [1, 2, 3], [1, 2, 4, 9])
        shapes = [shape for shape in shapes if exists(*shape)]
        _, ranks, virtual, _ = shape = shapes[rng.integers(len(shapes))]
        split = [1, *rng.integers(0, 8, ranks * virtual - 1)]
        pipeline = job_of(
            *random_costs(rng, 2, 1e9, blocks=3),
            np.sort(rng.integers(2, 5, sum(split))),
            [(*shape, seed % 2)],
            split,
            rank_kinds=rng.integers(0, 2, ranks),
        )
        found, timeline = pipeline.evaluate(), step_timeline(pipeline.lower(), ranks)
        peaks = pipeline.memory_by_category().sum(axis=1)
        assert timeline.makespan_s == found.step_time[0]
        assert list(timeline.peak_bytes.values()) == peaks.tolist()
        assert (peaks.max(), peaks[0]) == (found.peak[0], found.first_rank_peak[0])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"block": {"forward": np.nan}}, "field 0 of compute unit 2 is"),
        ({"step": {"overhead": -1}}, "field 1 of compute step 0 is -1"),
        ({"micro_batches": 2**30}, "forward passes"),
        ({"schedule": "gpipe", "ranks": 2, "micro_batches": 3, "virtual": 2}, "cannot run 3"),
        ({"ranks": 2, "split": [3, -1]}, "-1 layers"),
        ({"ranks": 3, "split": [1, 1]}, "outside the splits"),
    ],
)
def test_bad_tables_are_refused(keywords, message):
    with pytest.raises(ArrayError, match=message):
        job(**keywords).evaluate()
