"""Loops over a graph's layers: reading their measured times, and what moves between them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright import _core
from shardwright.kernels.arrays import Counts, Floats, Indices


class Move(NamedTuple):
    """A tensor on its way from one layer to another."""

    batch: int
    per_sample: bool
    channels: int
    height: int
    width: int
    mixes: bool
    """The reader needs all input channels for each of its outputs, as a product does."""
    transposed: bool
    reach_height: int
    reach_width: int
    stride_height: int
    stride_width: int
    """These five are of the reader's window."""
    made_list: int
    read_list: int
    """Which list of splits each of the two layers chooses from."""


def moved_values(moves: Counts, splits: Counts) -> Floats:
    """What the busiest GPU sends or receives, for rows of `Move` and splits [list, choice, axis].

    The result is [move, 2, the maker's choice, the reader's choice]: first where the narrower
    layer's GPUs keep what they can, then where everything moves.
    """
    return _core.moved_values(moves, splits)


def read_curves(timings: NDArray[Any], *query: Any) -> tuple[Floats, Floats, Indices]:
    """Forward and backward seconds, and their origin. csrc/burst/curves.hpp gives the rules.

    `timings` is `LayerGraph.timings`. The query's columns broadcast: a layer's first row and its
    end, the four ways and the batch.
    """
    shape = np.broadcast(*query).shape
    queries = np.empty((*shape, len(query)), np.int64)
    for at, column in enumerate(query):
        queries[..., at] = column
    rows = np.frombuffer(timings, np.int64).reshape(-1, 7)
    found, origin = _core.read_curves(rows, queries.reshape(-1, len(query)))
    return found[:, 0].reshape(shape), found[:, 1].reshape(shape), origin.reshape(shape)
