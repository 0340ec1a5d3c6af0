import numpy as np
import pytest

from shardwright import kernels
from shardwright.errors import ArrayError


def random_graph(seed, tasks=60, resources=4):
    """Whole-number durations, zeros included, make ties common. Indices and edges are shuffled."""
    rng = np.random.default_rng(seed)
    label = rng.permutation(tasks)
    pairs = np.sort(rng.integers(0, tasks, (rng.integers(0, 3 * tasks), 2)), axis=1)
    src, dst = label[pairs[pairs[:, 0] != pairs[:, 1]]].T
    return rng.integers(0, 4, tasks).astype(float), rng.integers(-1, resources, tasks), src, dst


def slow_simulate(duration, resource, src, dst):
    """The documented rules, with lists and scans."""
    tasks = range(len(duration))
    needs = [set(src[dst == task].tolist()) for task in tasks]
    finish, running, waiting, now = {}, [], [task for task in tasks if not needs[task]], 0.0
    while True:
        for task in list(waiting):
            if resource[task] < 0 or all(resource[other] != resource[task] for other in running):
                waiting.remove(task)
                running.append(task)
                finish[task] = now + duration[task]
        if not running:
            return [finish[task] for task in tasks]
        done = min(running, key=finish.get)  # the first of equals started first
        running.remove(done)
        now = finish[done]
        for task in tasks:
            if done in needs[task]:
                needs[task].remove(done)
                waiting += [task] * (not needs[task])


SIZES = [(60, 4)] * 120 + [(400, 150)] * 8  # the large ones overflow the queue's sorted ring


def test_follows_its_rules_on_random_graphs():
    for seed, size in enumerate(SIZES):
        graph = random_graph(seed, *size)
        replay = kernels.simulate(*graph)
        assert replay.finish.tolist() == slow_simulate(*graph)
        assert np.array_equal(replay.start, replay.finish - graph[0])
        assert replay.makespan == replay.finish.max()


def test_gives_deepflows_finish_times(baselines):
    graphs = [random_graph(seed, *size) for seed, size in enumerate(SIZES)]
    for graph in [*graphs, baselines.deepflow_pipeline(4, 16, 8, 2)]:
        expected = baselines.deepflow_simulate(*graph).finish
        assert np.array_equal(kernels.simulate(*graph).finish, expected)


def test_critical_path_has_no_gaps_and_spans_the_makespan():
    for seed in range(40):
        graph = random_graph(seed)
        replay = kernels.simulate(*graph, critical_path=True)
        path = replay.critical_path
        assert graph[0][path].sum() == replay.makespan
        assert np.array_equal(replay.start[path[1:]], replay.finish[path[:-1]])


def test_a_million_task_chain_needs_no_recursion():
    tasks = np.arange(1_000_000)
    replay = kernels.simulate(np.ones(len(tasks)), tasks % 3 - 1, tasks[:-1], tasks[1:])
    assert replay.makespan == len(tasks)


def test_empty_graph():
    assert kernels.simulate([], [], [], []).makespan == 0


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (([1, -2], [0, 0], [], []), r"duration\[1\] is -2"),
        (([1, np.nan], [0, 0], [], []), r"duration\[1\] is -?nan"),
        (([np.inf], [0], [], []), r"duration\[0\] is inf"),
        (([1, 1], [0, -2], [], []), r"resource\[1\] is -2"),
        (([1, 1], [0, 0.5], [], []), r"resource\[1\] is 0.5"),
        (([1, 1], [0], [], []), "resource has 1 entries and duration has 2"),
        (([1, 1], [0, 0], [0], [2]), r"edge_dst\[0\] is 2"),
        (([1, 1], [0, 0], [2**32], [1]), r"edge_src\[0\] is 4294967296"),
        (([1, 1], [0, 0], [0], []), "edge_src has 1 entries and edge_dst has 0"),
        (([[1]], [0], [], []), "duration has 2 axes"),
        ((["a"], [0], [], []), "must hold real numbers"),
        (([1] * 4, [0] * 4, [1, 2, 2], [2, 1, 3]), "cycle: task 1 -> 2 -> 1"),
        (([1], [0], [0], [0]), "cycle: task 0 -> 0"),
    ],
)
def test_bad_arrays_name_the_entry(arrays, message):
    with pytest.raises(ArrayError, match=message):
        kernels.simulate(*arrays)
