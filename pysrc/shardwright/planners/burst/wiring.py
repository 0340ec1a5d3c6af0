"""Which layer reads which, and which layers the search treats as one task."""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardwright.kernels.arrays import Counts, Flags, Indices, distinct_rows, grouped
from shardwright.models.graph import Kind, LayerGraph
from shardwright.models.graph.columns import Records
from shardwright.planners.burst.formulas import LINEAR, moves_of


class Wiring(NamedTuple):
    """A task is a layer with the activations that follow it.

    Task 0 is a source that feeds the graph's inputs, and the last task is a sink after its outputs.
    """

    task: Indices
    """For each layer."""
    head: Indices
    """For each task, its first layer; -1 for the source and the sink."""
    head_columns: Records
    """For each layer, the row of `LayerGraph.columns` of its task's first layer."""
    followers: list[Counts]
    """The second layer of each task that has one, then the third, and so on."""
    linear: Indices
    """For each layer, 1 if its task takes the splits of a linear layer."""
    src: Indices
    dst: Indices
    """For each edge, its two tasks. Edges are sorted by `dst`."""
    carries: Indices
    """For each edge, the layer whose output it carries; -1 for none."""
    returns: Flags
    """For each edge, whether a gradient comes back."""
    crossings: Indices
    """For each edge, how many tensors take it in a step."""
    move: Counts
    """For each edge, its row of `moves`. Edges that move alike share one."""
    moves: Counts
    """Rows of `kernels.layers.Move`, for a batch of 1."""
    move_bytes: Counts
    """For each value of those; 0 where it follows the precision."""


_known: dict[int, Wiring] = {}


def wire(graph: LayerGraph) -> Wiring:
    """Worked out once for each graph, like its columns."""
    if id(graph) not in _known:
        _known[id(graph)] = wire_in_order(graph, range(len(graph)))
        weakref.finalize(graph, _known.pop, id(graph), None)
    return _known[id(graph)]


def wire_in_order(graph: LayerGraph, order: Iterable[int]) -> Wiring:
    """Tasks are numbered as their first layers come in `order`."""
    task, head, edges = _group(graph, order)
    src, dst, carries = np.array(edges, np.int32).T.copy()
    columns = graph.columns
    linear = (columns["kind"][head[task]] == LINEAR).astype(np.int32)
    moves = moves_of(columns[carries], columns[head[dst]], linear[carries], linear[head[dst]], 1)
    value_bytes = np.array([layer.output_value_bytes or 0 for layer in graph.layers])[carries]
    first, move = distinct_rows(*moves.T, value_bytes)
    returns = (columns["needs_gradient"][carries] > 0) & (carries >= 0)
    return Wiring(
        task=task,
        head=head,
        head_columns=columns[head[task]],
        followers=_followers(task),
        linear=linear,
        src=src,
        dst=dst,
        carries=carries,
        returns=returns,
        crossings=(carries >= 0).astype(np.int32) + returns,
        move=move,
        moves=moves[first],
        move_bytes=value_bytes[first],
    )


def _followers(task: Indices) -> list[Counts]:
    order = task.argsort(kind="stable")
    place = np.arange(len(task)) - task[order].searchsorted(task[order])
    return list(grouped(order, place))[1:]


def _group(
    graph: LayerGraph, order: Iterable[int]
) -> tuple[Indices, Indices, list[tuple[int, int, int]]]:
    task, head, edges = [0] * len(graph), [-1], []
    for position in order:
        layer = graph.layers[position]
        if layer.kind == Kind.ACTIVATION and len(layer.inputs) == 1:
            task[position] = task[layer.inputs[0]]
            continue
        task[position] = len(head)
        edges += [(task[source], len(head), source) for source in layer.inputs]
        if not layer.inputs:
            edges.append((0, len(head), -1))
        head.append(position)
    read = {src for src, _, _ in edges}
    edges += [(output, len(head), -1) for output in range(1, len(head)) if output not in read]
    return np.array(task, np.int32), np.array([*head, -1], np.int32), edges
