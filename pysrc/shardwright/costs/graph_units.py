"""What a layer graph's units cost one GPU."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.costs.graph_levels import unit_levels
from shardwright.costs.layers import LayerTimes, Origin, Part, graph_times, timing_notes
from shardwright.costs.rates import Costs
from shardwright.costs.units import UnitCost
from shardwright.errors import NothingFitsError
from shardwright.kernels.sharding import Passes
from shardwright.models.graph import Kind, LayerGraph, Precision
from shardwright.models.graph.folding import FoldedGraph
from shardwright.models.graph.liveness import (
    fp32_bytes,
    rerun_layers,
    trained_outputs,
    value_bytes_of,
)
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
        levels = unit_levels(folded, self._batch, self._precision)[recompute]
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
