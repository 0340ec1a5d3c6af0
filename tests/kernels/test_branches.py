import functools

import numpy as np
import pytest

from shardwright.errors import ArrayError
from shardwright.kernels import schedule_branches


def brute_force(branches, gpus, exit_cost):
    """Every order and every choice; each layer takes the GPUs that come free first."""

    @functools.cache
    def best(progress, free):
        options = []
        for index, (layer, before, ready) in enumerate(progress):
            step_cost, width = branches[index]
            for choice in range(width.shape[1] if layer < len(width) else 0):
                count, cost = width[layer, choice], step_cost[layer, before, choice]
                if count > gpus or cost == np.inf:
                    options.append(np.inf)
                    continue
                finish = max(ready, free[count - 1]) + cost
                after = (*progress[:index], (layer + 1, choice, finish), *progress[index + 1 :])
                options.append(best(after, tuple(sorted(free[count:] + (finish,) * count))))
        if options:
            return min(options)
        return max(ready + exit_cost[i][last] for i, (_, last, ready) in enumerate(progress))

    return best(((0, 0, 0.0),) * len(branches), (0.0,) * gpus)


def check_legal(found, branches, gpus, exit_cost):
    spans, ends = [], []
    for index, (step_cost, width) in enumerate(branches):
        ready, before = 0.0, 0
        for layer, choice in enumerate(found.choice[index]):
            start = found.start[index][layer]
            assert start >= ready
            ready, before = start + step_cost[layer, before, choice], choice
            spans.append((start, ready, width[layer, choice]))
        assert len(found.choice[index]) == len(width)
        ends.append(ready + exit_cost[index][before])
    assert found.makespan == pytest.approx(max(ends))
    for moment, _, _ in spans:
        assert sum(width for start, end, width in spans if start <= moment < end) <= gpus


def random_block(seed, most_layers):
    rng = np.random.default_rng(seed)
    gpus, branches, exit_cost = int(rng.integers(1, 7)), [], []
    for layers in rng.multinomial(most_layers, np.ones(count := rng.integers(2, 5)) / count):
        choices = rng.integers(1, 4)
        width = rng.integers(1, gpus + 1, (layers, choices))
        cost = rng.integers(0, 30, (layers, choices, choices)) + 40 // width[:, None, :]
        cost = np.where(rng.random(cost.shape) < 0.05, np.inf, cost * (1, 0.37)[seed % 2])
        width[rng.random(width.shape) < 0.03] = gpus + 1
        branches.append((cost, width))
        exit_cost.append(rng.integers(0, 25, choices) * (seed % 3 > 0))
    return branches, gpus, exit_cost


def test_equals_brute_force():
    feasible = 0
    for seed in range(250):
        block = random_block(seed, 3 + seed % 4)
        if (best := brute_force(*block)) == np.inf:
            with pytest.raises(ArrayError, match=r"branch \d: nothing is feasible"):
                schedule_branches(*block)
            continue
        feasible += 1
        found = schedule_branches(*block)
        assert found.optimal
        assert found.makespan == found.lower_bound == pytest.approx(best), seed
        check_legal(found, *block)
    assert feasible > 150


@pytest.mark.parametrize("work_cap", [0, 300, 3000])
def test_a_capped_search_is_legal_and_brackets_the_optimum(work_cap):
    rng = np.random.default_rng(0)
    width = np.tile([1, 2, 4], (3, 1))
    branches = [(rng.uniform(5, 9, (3, 3, 3)) / width[:, None] ** 0.8, width) for _ in range(4)]
    exact, capped = (schedule_branches(branches, 5, work_cap=cap) for cap in (10**9, work_cap))
    assert exact.optimal
    assert not capped.optimal
    assert capped.lower_bound <= exact.makespan <= capped.makespan
    check_legal(capped, branches, 5, np.zeros((4, 3)))


def test_waits_on_purpose_when_that_is_faster():
    """Starting the long layer at once would hold up the wide one, and the 10 after it."""
    urgent = (np.array([1, 1, 10.0]).reshape(3, 1, 1), [[1], [2], [1]])
    patient = ([[[9.0]]], [[1]])
    found = schedule_branches([urgent, patient], 2)
    assert (found.makespan, found.start[1].tolist()) == (12, [2])


def test_is_never_slower_than_deeppool(baselines):
    block = ("inception_v3", 87, 4, 32)
    found = schedule_branches(baselines.deeppool_branch_tables(*block), 4)
    assert found.optimal
    assert found.makespan <= baselines.deeppool_branches(*block).makespan


ONE = (np.ones((1, 2, 2)), [[1, 2]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([ONE, ([[[1, np.nan], [1, 1]]], [[1, 2]])], 2), r"branch 1: step_cost\[0, 0, 1\]"),
        (([(-ONE[0], ONE[1])], 2), r"branch 0: step_cost\[0, 0, 0\] is -1"),
        (([(ONE[0], [[1, 0]])], 2), r"branch 0: width\[0, 1\] is 0"),
        (([(ONE[0], [[1, 1.5]])], 2), "whole number"),
        (([(ONE[0], [[1, 2, 4]])], 2), "branch 0: axis 1 of width has length 3"),
        (([(ONE[0], [[3, 4]])], 2), "branch 0: nothing is feasible at layer 0"),
        (([ONE], 2, [[0, -1]]), r"branch 0: exit_cost\[1\] is -1"),
        (([ONE], 2, [[np.inf, np.inf]]), "exit_cost is inf"),
        (([ONE], 2, [[0, 0], [0, 0]]), "exit_cost has 2 rows"),
        (([(np.full((2, 1, 1), 1e308), [[1], [1]])], 1), "overflow"),
        (([ONE], 0), "gpus is 0"),
        (([ONE], 2**40), "gpus is 1099511627776"),
        (([ONE[0]], 2), "must be a pair"),
        ((None, 2), "one entry for each branch"),
        (([], 2), "branches is empty"),
    ],
)
def test_names_the_bad_entry(arguments, message):
    with pytest.raises(ArrayError, match=message):
        schedule_branches(*arguments)
