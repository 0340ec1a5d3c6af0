"""Judges a burst plan from its JSON alone, and makes random graphs to judge plans on."""

import itertools
from collections import defaultdict

import numpy as np
import pytest

from shardwright import GraphBuilder
from shardwright.models.graph import Kind

CLOSE = 1e-9


def check_plan(plan, *, limit, exempt_s=300e-6):
    """Ranks, order, overlap, limit, totals and the replay."""
    result, graph = plan.to_dict(), plan.graph
    rows, slack = result["layers"], CLOSE * plan.step_time_s
    assert [row["id"] for row in rows] == [layer.id for layer in graph.layers]
    spans = defaultdict(list)
    for row, layer in zip(rows, graph.layers, strict=True):
        ranks, held_s = row["ranks"], row["finish_s"] - row["start_s"]
        assert len(set(ranks)) == len(ranks) == np.prod(list(row["split"].values()))
        assert 0 <= min(ranks) <= max(ranks) < result["gpus"]
        assert row["split"]["samples"] <= result["global_batch"]
        for rank in ranks:
            spans[rank].append((row["start_s"], row["finish_s"]))

        sources = [rows[source] for source in layer.inputs]
        assert all(source["finish_s"] <= row["start_s"] + slack for source in sources)
        moves = any(
            source["ranks"] != ranks and graph.layers[position].per_sample
            for source, position in zip(sources, layer.inputs, strict=True)
        )
        if moves and row["split"]["samples"] == len(ranks):
            assert row["transfer_s"] > 0 or all(s["split"]["inputs"] > 1 for s in sources)
        waiting_s = row["transfer_s"] * (len(sources) == 1)
        assert held_s == pytest.approx(waiting_s + row["compute_s"] + row["sync_s"], abs=slack)
        if layer.kind == Kind.ACTIVATION and len(sources) == 1:
            assert (ranks, row["split"]) == (sources[0]["ranks"], sources[0]["split"])
            assert row["transfer_s"] == 0

        if row["one_gpu_s"] > exempt_s * (1 + CLOSE):
            assert row["amplification"] == pytest.approx(len(ranks) * held_s / row["one_gpu_s"])
            assert limit is None or row["amplification"] <= limit * (1 + CLOSE)

    for busy in spans.values():
        working = sorted(span for span in busy if span[1] > span[0])
        assert all(a[1] <= b[0] + slack for a, b in itertools.pairwise(working))
    used_s = sum(finish - start for busy in spans.values() for start, finish in busy)
    assert result["gpu_seconds"] == pytest.approx(used_s, rel=CLOSE)
    assert result["step_time_s"] == pytest.approx(max(row["finish_s"] for row in rows), rel=CLOSE)
    assert result["lower_bound_s"] <= result["step_time_s"]
    assert plan.timeline().makespan_s == pytest.approx(result["step_time_s"], rel=CLOSE)


def random_graph(seed, layers, *, chain=False):
    """Any wiring at all, with several inputs and outputs, and times that scale unevenly."""
    rng = np.random.default_rng(seed)
    net = GraphBuilder(f"random {seed}")
    values = []
    for index in range(layers):
        if chain or rng.random() < 0.3:
            sources = values[-1:]
        else:
            picked = rng.choice(index, min(index, rng.choice([0, 1, 1, 1, 2, 2, 3])), replace=False)
            sources = [values[source] for source in picked]
        fixed, each = rng.uniform(10e-6, 200e-6), rng.uniform(5e-6, 100e-6)
        times = {batch: (fixed + each * batch, each * batch) for batch in (1, 2, 4, 16)}
        values.append(
            net.layer(
                sources or [net.input((8,))],
                (int(rng.integers(1, 400_000)),),
                parameters={"weight": (int(rng.integers(1, 10**6)),)},
                times_s=times,
            )
        )
    return net.build()
