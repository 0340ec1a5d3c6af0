"""The breaks in the time axis of a long step."""

import numpy as np
import pytest

import shardwright as sw
from shardwright.views.phases import Excerpt, excerpts_of
from shardwright.views.report.excerpts import TimeAxis

JOB = {"gpu": "a100", "gpus": 4, "global_batch": 64, "seq_len": 1024, "micro_batch": 1}


def words(figure):
    return [text.get_text() for text in figure.axes[0].texts]


def test_a_pipeline_s_phases_worked_by_hand():
    # Two stages of 1F1B, with passes of 1 s. Rank 0 starts forward 2 at 4 s, when its first
    # backward ends, and forward m at 2m s, up to 38 s. The step takes 2 × (20 + 1) s.
    graph, last = sw.TaskGraph(), {0: [], 1: []}
    order = [(0, "F", 0)]
    for m in range(20):
        order += [(0, "F", m + 1)] * (m < 19) + [(1, "F", m), (1, "B", m), (0, "B", m)]
    for rank, work, m in order:
        needs = {(1, "F"): [f"0F{m}"], (0, "B"): [f"1B{m}"]}.get((rank, work), [])
        last[rank] = [
            graph.add(f"{rank}{work}{m}", 1, resource=str(rank), after=last[rank] + needs)
        ]
    assert excerpts_of(graph.simulate()) == [
        (0, 6, "warm-up"),
        (18, 24, "steady state"),
        (36, 42, "cool-down"),
    ]


def test_excerpts_share_one_scale_however_long_the_breaks():
    axis = TimeAxis([Excerpt(0, 1), Excerpt(5, 7), Excerpt(100, 103)])
    first, gap, second, other_gap, third = np.diff(axis.place([0, 1, 5, 7, 100, 103]))
    assert (second, third, other_gap) == pytest.approx((2 * first, 3 * first, gap))
    assert axis.place(103) == pytest.approx(1)
    assert axis.time_s(axis.place([0.5, 6, 50])) == pytest.approx([0.5, 6, 50])


def test_an_accumulation_shows_its_first_a_middle_and_its_last_micro_batch():
    plan = sw.simulate("gpt2", **JOB)
    shown, whole = words(sw.plot(plan)), words(sw.plot(plan, whole=True))
    assert shown[:3] == ["warm-up", "steady state", "cool-down"]
    assert sum(text.endswith("left out") for text in shown) == 2
    assert set(filter(str.isdigit, shown)) == {"0", "8", "15"}
    assert set(whole) == set(map(str, range(16)))


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zb1p", "dualpipev"])
def test_a_long_pipeline_keeps_its_ends_and_its_peak(schedule):
    plan = sw.simulate("gpt2", **JOB, pp=4, schedule=schedule)
    shown, memory = words(sw.plot(plan)), sw.plot(plan, "memory").axes[0]
    assert {"steady state", "0", "63"} <= set(shown)
    assert "20" not in shown
    top = memory.collections[-1].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx(plan.peak_bytes / (2**30 if plan.peak_memory_gib >= 1 else 2**20))


def test_a_step_with_no_steady_state_is_whole(layout):
    for plan in (layout, sw.simulate("gpt2", **JOB, pp=4, schedule="gpipe")):
        assert excerpts_of(plan.timeline()) == [(0, plan.step_time_s, "")]


def test_a_sharding_plan_breaks_where_it_replays_nothing():
    plan = sw.plan_sharding("gpt2", **JOB, work_cap=10_000)
    for whole in (False, True):
        figure = sw.plot(plan, whole=whole)
        assert ("other micro-batches" in [t.get_text() for t in figure.legends[0].texts]) == whole
        assert ("warm-up" in words(figure)) != whole
