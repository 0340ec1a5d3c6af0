import itertools

import numpy as np
import pytest

from shardwright.errors import ArrayError
from shardwright.kernels import solve_chain


def path_cost(node, edge, path):
    nodes = sum(node[layer, choice] for layer, choice in enumerate(path))
    return nodes + sum(edge[layer, a, b] for layer, (a, b) in enumerate(itertools.pairwise(path)))


def test_equals_brute_force():
    infeasible = 0
    for seed in range(300):
        rng = np.random.default_rng(seed)
        layers, choices = rng.integers(1, 6), rng.integers(1, 5)
        node = rng.integers(0, 20, (layers, choices)).astype(float)
        edge = rng.integers(0, 20, (layers - 1, choices, choices)).astype(float)
        node[rng.random(node.shape) < 0.15] = np.inf
        edge[rng.random(edge.shape) < 0.25] = np.inf
        paths = itertools.product(range(choices), repeat=layers)
        best = min(path_cost(node, edge, path) for path in paths)
        if best == np.inf:
            infeasible += 1
            with pytest.raises(ArrayError, match=r"nothing is feasible.*layer \d"):
                solve_chain(node, edge)
        else:
            found = solve_chain(node, edge)
            assert found.cost == best == path_cost(node, edge, found.choice)
    assert 10 < infeasible < 150


def test_ties_go_to_the_lower_choice():
    assert solve_chain(np.ones((3, 4)), np.zeros((2, 4, 4))).choice.tolist() == [0, 0, 0]


def test_takes_any_strides_and_number_type():
    node = np.asfortranarray([[1, 2], [9, 3]], np.float32)
    edge = np.array([[[0, 5], [1, 0]]]).transpose(0, 2, 1)
    assert solve_chain(node, edge).cost == 1 + 1 + 3


@pytest.mark.parametrize(
    ("node", "edge", "message"),
    [
        ([[1, np.nan]], np.zeros((0, 2, 2)), r"node_cost\[0, 1\] is -?nan"),
        (np.ones((2, 2)), [[[0, 0], [-1, 0]]], r"edge_cost\[0, 1, 0\] is -1"),
        (np.ones((2, 2)), np.ones((2, 2, 2)), "axis 0 of edge_cost has length 2; it must be 1"),
        ([1, 2], np.ones((1, 1, 1)), "node_cost has 1 axes"),
        (np.ones((0, 2)), np.ones((0, 2, 2)), "at least one"),
        (np.ones((2, 0)), np.ones((1, 0, 0)), "at least one"),
    ],
)
def test_names_the_bad_entry(node, edge, message):
    with pytest.raises(ArrayError, match=message):
        solve_chain(node, edge)
