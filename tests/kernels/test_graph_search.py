"""The whole-graph search on random tables, against brute force."""

import itertools

import numpy as np
import pytest

from shardwright.errors import ArrayError
from shardwright.kernels.branches import GraphTables, plan_graph


def random_tables(seed):
    """Any wiring between a source and a sink: nested forks, skip edges, N shapes."""
    rng = np.random.default_rng(seed)
    tasks, choices, gpus = int(rng.integers(4, 8)), 2, int(rng.integers(2, 5))
    if tasks < 6:
        choices = 3
    edges = [
        (src, dst)
        for dst in range(1, tasks - 1)
        for src in rng.choice(dst, min(dst, rng.choice([1, 1, 1, 2])), replace=False)
    ]
    unread = set(range(tasks - 1)) - {src for src, _ in edges}
    src, dst = np.array(edges + [(task, tasks - 1) for task in unread], np.int32).T.copy()
    width = np.sort(rng.integers(1, gpus + 1, (tasks, choices))).astype(np.int32)
    own = rng.integers(1, 10, width.shape) + 30.0 // width
    own[:, 1:][rng.random((tasks, choices - 1)) < 0.1] = np.inf
    transfer = rng.integers(0, 12, (len(src), 2, choices, choices)).astype(float).cumsum(axis=1)
    transfer[:, :, 1:][rng.random((len(src), 1, choices - 1, choices)).repeat(2, 1) < 0.1] = np.inf
    return GraphTables(width, own, src, dst, transfer, gpus, gpus)


def inputs_of(tables):
    return [np.flatnonzero(tables.dst == task).tolist() for task in range(len(tables.own))]


def makespan(tables, order, choice):
    """With interchangeable GPUs and data in place, each task as early as its turn allows."""
    free, finish, inputs = [0.0] * tables.gpus, {}, inputs_of(tables)
    for task in order:
        width, held = tables.width[task, choice[task]], tables.own[task, choice[task]]
        start = free[width - 1]
        for edge in inputs[task]:
            src = tables.src[edge]
            transfer = tables.transfer[edge, 0, choice[src], choice[task]]
            if len(inputs[task]) == 1:
                start, held = max(start, finish[src]), held + transfer
            else:
                start = max(start, finish[src] + transfer)
        finish[task] = start + held
        free = sorted(free[width:] + [finish[task]] * width)
    return max(finish.values())


def all_choices(tables):
    tasks, choices = tables.own.shape
    return itertools.product(range(choices), repeat=tasks)


def all_orders(tables):
    tasks = len(tables.own)
    for middle in itertools.permutations(range(1, tasks - 1)):
        order = (0, *middle, tasks - 1)
        turn = np.argsort(order)
        if (turn[tables.src] < turn[tables.dst]).all():
            yield order


def test_the_bound_equals_brute_force():
    shapes = set()
    for seed in range(80):
        tables = random_tables(seed)
        cases = itertools.product(all_orders(tables), all_choices(tables))
        best = min(makespan(tables, order, choice) for order, choice in cases)
        plan = plan_graph(tables, 10**8)
        assert plan.proved
        assert plan.lower_bound == pytest.approx(best), seed
        assert best <= plan.makespan <= plan_graph(tables, 0).makespan
        assert plan_graph(tables, 50).lower_bound <= best
        shapes.add(plan.series_parallel)
    assert shapes == {True, False}


def repeated(tables, copies):
    """Each copy starts at the sink of the one before."""
    inner = len(tables.own) - 1
    shift = np.repeat(np.arange(copies, dtype=np.int32) * inner, len(tables.src))
    rows = [0, *list(range(1, inner + 1)) * copies]
    return tables._replace(
        width=tables.width[rows],
        own=tables.own[rows],
        src=np.tile(tables.src, copies) + shift,
        dst=np.tile(tables.dst, copies) + shift,
        transfer=np.tile(tables.transfer, (copies, 1, 1, 1)),
    )


def test_repeated_blocks_share_a_search_and_keep_the_bound():
    for seed in range(80):
        twins = repeated(random_tables(seed), 5)
        noise = np.random.default_rng(seed).random(twins.own.shape) * 1e-7
        shared, apart = (plan_graph(twins._replace(own=twins.own + n), 10**8) for n in (0, noise))
        assert shared.proved
        assert shared.lower_bound == pytest.approx(apart.lower_bound, abs=1e-5)
        assert sorted(shared.placed[:, 0]) == list(range(len(twins.own)))


def test_one_branch_at_a_time_has_the_least_sum():
    def total(tables, choice):
        choice = np.array(choice)
        edges = np.arange(len(tables.src))
        transfers = tables.transfer[edges, 0, choice[tables.src], choice[tables.dst]]
        return tables.own[np.arange(len(choice)), choice].sum() + transfers.sum()

    for seed in range(60):
        tables = random_tables(seed)
        plan = plan_graph(tables, 0)
        assert not plan.placed[:, 2].any()
        found = total(tables, plan.placed[:, 1])
        best = min(total(tables, choice) for choice in all_choices(tables))
        assert found == best if plan.series_parallel else best <= found < np.inf


def test_spoilt_tables_are_refused_or_planned():
    refused = 0
    for seed in range(400):
        rng, tables = np.random.default_rng(seed), random_tables(seed)
        array = tables[rng.integers(5)]
        spoilers = (
            [-1, 0, 1, 5, 2**31 - 1] if array.dtype == np.int32 else [np.nan, -1, np.inf, 1e308]
        )
        array.flat[rng.integers(array.size, size=3)] = rng.choice(spoilers)
        try:
            plan = plan_graph(tables._replace(domain_size=int(rng.integers(1, 4))), 10**5)
        except ArrayError:
            refused += 1
        else:
            assert sorted(plan.placed[:, 0]) == list(range(len(tables.own)))
    assert 100 < refused < 350
