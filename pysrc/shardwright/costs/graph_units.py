"""What a layer graph's units cost one GPU."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.costs.layers import LayerTimes, Origin, Part, graph_times, timing_notes
from shardwright.costs.rates import Costs
from shardwright.costs.units import UnitCost
from shardwright.errors import NothingFitsError
from shardwright.kernels.sharding import Passes
from shardwright.models.graph import Kind, LayerGraph, Precision
from shardwright.models.graph.folding import FoldedGraph
from shardwright.models.graph.liveness import (
    Block,
    Liveness,
    fp32_bytes,
    rerun_layers,
    trained_outputs,
    value_bytes_of,
)
from shardwright.models.graph.modules import Span
from shardwright.models.storage import allocated


class GraphUnit(NamedTuple):
    passes: Passes
    """On the device. Its `backward_peak` leaves out the unit's whole gradient."""
    launches: float
    loose_launches: float
    """Of the ops that follow its module."""
    redone_launches: float
    redone_s: float


class GraphUnits:
    """A graph's units at one batch for each GPU."""

    def __init__(
        self,
        folded: FoldedGraph,
        batch: int,
        precision: Precision,
        costs: Costs,
        launches: NDArray[np.float64],
    ) -> None:
        self._folded, self._batch, self._precision = folded, batch, precision
        graph = folded.graph
        self._times: LayerTimes = graph_times(graph, costs, Part(batch), precision)
        # A measured time already holds the wait for the host.
        self._launches = launches * (self._times.origin == Origin.MODEL)
        if np.isinf(self._times.forward_s).any():
            raise NothingFitsError(
                f"{graph.layers[int(self._times.forward_s.argmax())].label} ran out of memory when "
                f"it was profiled at a batch of {batch} or less. Lower the batch."
            )

    def units(self, *, recompute: bool) -> list[GraphUnit]:
        folded, (forward_s, backward_s, _) = self._folded, self._times

        def total(values: NDArray[Any], layers: range) -> float:
            return float(values[layers.start : layers.stop].sum())

        units = []
        levels = _levels(folded, self._batch, self._precision, recompute=recompute)
        for (_, inner, outer), passes, groups in zip(
            folded.spans, levels, folded.groups, strict=True
        ):
            again = recompute and folded.tree.can_recompute(inner)
            redone = rerun_layers(folded.graph, inner) if again else range(0)
            trained = [values for g in groups if g.trainable for _, values in g.shapes]
            gradient = sum(allocated(value_bytes_of(self._precision) * n) for n in trained)
            timed = passes._replace(
                forward_s=total(forward_s, inner),
                outer_forward_s=total(forward_s, outer),
                outer_backward_s=total(backward_s, outer),
                backward_s=total(backward_s, inner) + total(forward_s, redone),
                backward_peak=passes.backward_peak - gradient,
            )
            launches = [total(self._launches, layers) for layers in (inner, outer, redone)]
            units.append(
                GraphUnit(timed, launches[0], launches[1], launches[2], total(forward_s, redone))
            )
        return units

    def costs(self, *, recompute: bool) -> list[UnitCost]:
        """As a pipeline's embedding (the root), its head (nothing), and its blocks."""
        costs: list[UnitCost] = []
        carried = 0.0
        for p, launches, loose_launches, redone_launches, redone_s in self.units(
            recompute=recompute
        ):
            incoming = max(p.backward_entry - p.held, 0)
            activations = min(max(p.backward_start - incoming, 0), p.held)
            cost = UnitCost(
                forward=p.forward_s + p.outer_forward_s,
                input_gradient=p.backward_s + p.outer_backward_s,
                parts_s={"recompute": redone_s},
                launches=launches + loose_launches,
                redone_launches=redone_launches,
                inputs=0 if costs else sum(self.resident_bytes),
                activations=activations,
                logits=p.held - activations,
                forward_working=max(p.forward_peak - activations, 0),
                outer_forward_working=max(p.outer_forward_peak - p.held, 0),
                outer_working=max(p.outer_backward_peak - incoming - p.held, 0),
                working=max(p.backward_peak - activations - incoming, 0),
                carried=carried,
            )
            costs.append(cost)
            carried = incoming
        nothing = UnitCost(forward=0.0, parts_s={"recompute": 0.0}, launches=0.0, carried=carried)
        return [costs[0], nothing, *(costs[1:] or [nothing])]

    @property
    def resident_bytes(self) -> tuple[int, int]:
        """The model's buffers, and the batch."""
        graph = self._folded.graph
        buffers = [buffer for layer in graph.layers for buffer in layer.buffers]
        return fp32_bytes(buffers, self._batch), fp32_bytes(graph.inputs, self._batch)

    @property
    def notes(self) -> tuple[str, ...]:
        graph = self._folded.graph
        notes = timing_notes(graph, self._times.origin, self._precision)
        return (*notes, *loss_notes(graph), *precision_notes(graph, self._precision))


def loss_notes(graph: LayerGraph) -> tuple[str, ...]:
    if all(graph.layers[at].kind == Kind.LOSS for at in trained_outputs(graph)):
        return ()
    return ("The graph has no loss: memory assumes a cross-entropy of its output.",)


def precision_notes(graph: LayerGraph, precision: Precision) -> tuple[str, ...]:
    if graph.stored_in_half:
        return ("The module's weights are in 16 bits, but they are priced with fp32 masters.",)
    if precision == "fp32" or not graph.captured_in_fp32:
        return ()
    return (
        "The graph was captured in fp32, so memory leaves out any fp32 copies of 16-bit tensors "
        "(a tenth of the peak for Hugging Face's Llama). Capture it with half=True.",
    )


def unit_gradients(liveness: Liveness, spans: Sequence[Span]) -> list[Block]:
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


@lru_cache(maxsize=32)
def _levels(
    folded: FoldedGraph, batch: int, precision: Precision, *, recompute: bool
) -> Sequence[Passes]:
    """Each unit's levels. A saved tensor is held by the last unit that saves it."""
    liveness, spans = folded.liveness(batch, precision, recompute=recompute), folded.spans
    gradients = [*unit_gradients(liveness, spans), *_partial_gradients(liveness, spans)]
    during, after = liveness.levels(liveness.blocks + gradients)
    saved = np.zeros(len(liveness.graph) + 1)
    # What the code still refers to is there even if the unit that saves it is recomputed.
    held_over = np.zeros_like(saved)
    for block in liveness.blocks:
        if block.saver is not None:
            saved[block.saver] += block.size
            held_over[block.saver + 1 : block.referred + 1] += block.size * (
                not liveness.recomputes
            )

    def highest(steps: range) -> float:
        """Over no steps, the level at that point."""
        before = after[steps.start - 1] if steps.start else 0.0
        return float(during[steps.start : steps.stop].max(initial=before))

    all_passes = []
    below = 0.0
    for _, inner, outer in spans:
        outer_back, inner_back = liveness.backward_steps(outer), liveness.backward_steps(inner)
        levels = {
            "forward_peak": highest(inner) + float(held_over[inner.start]),
            "outer_forward_peak": highest(outer),
            "forward_exit": highest(range(outer.stop, outer.stop)),
            "backward_entry": float(after[outer_back.start - 1]),
            "outer_backward_peak": highest(outer_back),
            "backward_start": float(after[inner_back.start - 1]),
            "backward_peak": highest(inner_back),
        }
        held = float(saved[inner.start : outer.stop].sum())
        all_passes.append(Passes(held=held, **{k: level - below for k, level in levels.items()}))
        below += held
    return all_passes
