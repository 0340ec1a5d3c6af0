"""The activations and whole gradients of a layer graph's units, whichever are recomputed."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shardwright.kernels.arrays import Floats
from shardwright.kernels.sharding import Passes
from shardwright.models.graph import Precision
from shardwright.models.graph.folding import FoldedGraph
from shardwright.models.graph.liveness import Block, Liveness
from shardwright.models.graph.modules import Span
from shardwright.models.storage import allocated


class UnitBlocks(NamedTuple):
    """What the units count, if all are plain or all are recomputed."""

    liveness: Liveness
    spans: Sequence[Span]
    activations: list[Block]
    gradients: list[Block]
    held: Floats
    """By unit: the bytes that stay under later units."""


def unit_blocks(folded: FoldedGraph, batch: int, precision: Precision) -> list[UnitBlocks]:
    """Plain, and recomputed. A unit's part of either holds whatever the other units do."""
    both = [folded.liveness(batch, precision, recompute=again) for again in (False, True)]
    spans, found = folded.spans, []
    for own, other in (both, both[::-1]):
        held, further = _holdings(own, other, spans)
        activations = [*own.blocks, *further, *_partial_gradients(own, spans)]
        found.append(UnitBlocks(own, spans, activations, _unit_gradients(own, spans), held))
    return found


@lru_cache(maxsize=16)
def unit_levels(folded: FoldedGraph, batch: int, precision: Precision) -> list[Sequence[Passes]]:
    """Each unit's sizes, plain and recomputed."""
    return list(map(_levels, unit_blocks(folded, batch, precision)))


def _unit_gradients(liveness: Liveness, spans: Sequence[Span]) -> list[Block]:
    """Whole gradients, until their unit's backward pass ends and FSDP2 takes them over."""
    layers = liveness.graph.layers
    ends = {
        parameter.name: liveness.backward_step(span.inner.start)
        for span in spans
        for position in span.inner
        for parameter in layers[position].parameters
    }
    blocks = []
    for parameter, (first, *later) in liveness.weight_gradients():
        size = allocated(liveness.value_bytes * parameter.values)
        blocks.append(Block(size, first, ends.get(parameter.name, len(liveness.steps))))
        blocks += summing_blocks(size, later)
        # A filter's gradient may come channels last, and is then copied to the gathered layout.
        if len(parameter.shape) > 3 and math.prod(parameter.shape[2:]) > 1:
            blocks.append(Block(size, first, first))
    return blocks


def _partial_gradients(liveness: Liveness, spans: Sequence[Span]) -> Iterator[Block]:
    """A unit sums an input's gradient by itself. Only then is it added to that of later readers."""
    graph = liveness.graph
    for _, inner, _ in spans:
        last_reader = {source: at for at in inner for source in graph.layers[at].inputs}
        for source, reader in last_reader.items():
            is_shared = source < inner.start and graph.consumers[source][-1] >= inner.stop
            if is_shared and graph.needs_gradient[source]:
                size, end = liveness.output_bytes(source), liveness.backward_step(inner.start)
                yield Block(size, liveness.backward_step(reader), end + 1)
                yield Block(size, end, end + 1)


def summing_blocks(size: int, steps: Iterable[int]) -> list[Block]:
    """A tied parameter's further gradients: each is written, then added out of place."""
    return [Block(2 * size, step, step) for step in steps]


def _holdings(own: Liveness, other: Liveness, spans: Sequence[Span]) -> tuple[Floats, list[Block]]:
    """The bytes that each unit holds for backward, and blocks to count on top of `own`'s.

    A plan mixes the two ways, and a unit may save a tensor in only one: a checkpoint keeps a mask
    that nothing else does. So if several units may save a tensor, the last holds it either way.
    """
    unit_of = [at for at, span in enumerate(spans) for _ in (*span.inner, *span.outer)]
    held, blocks = np.zeros(len(spans)), []
    for block, twin in zip(own.forward_blocks, other.forward_blocks, strict=True):
        if not (savers := {unit_of[at] for at in (*block.savers, *twin.savers)}):
            continue
        first, last = min(savers), max(savers)
        if first < last:
            held[last] += block.size
            end = own.backward_step(spans[first].outer.stop)
            blocks.append(Block(block.size, block.dies + 1, end))
        elif block.savers:
            held[last] += block.size
            if not twin.savers:  # Later units cannot count on that, while the code refers to it.
                blocks.append(Block(block.size, spans[last].outer.stop, twin.dies))
    return held, [block for block in blocks if block.born <= block.dies]


def _levels(blocks: UnitBlocks) -> Sequence[Passes]:
    liveness, spans, activations, gradients, held = blocks
    during, after = liveness.levels(activations + gradients)

    def highest(steps: range) -> float:
        """Over no steps, the level at that point."""
        before = after[steps.start - 1] if steps.start else liveness.entry_bytes
        return float(during[steps.start : steps.stop].max(initial=before))

    all_passes = []
    below = 0.0
    for (_, inner, outer), own in zip(spans, held.tolist(), strict=True):
        outer_back, inner_back = liveness.backward_steps(outer), liveness.backward_steps(inner)
        levels = {
            "forward_peak": highest(inner),
            "outer_forward_peak": highest(outer),
            "forward_exit": highest(range(outer.stop, outer.stop)),
            "backward_entry": float(after[outer_back.start - 1]),
            "outer_backward_peak": highest(outer_back),
            "backward_start": float(after[inner_back.start - 1]),
            "backward_peak": highest(inner_back),
        }
        all_passes.append(Passes(held=own, **{k: level - below for k, level in levels.items()}))
        below += own
    return all_passes
