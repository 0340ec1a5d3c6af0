"""When each tensor of a graph's training step is allocated and freed, as autograd does it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from shardwright.kernels.arrays import Floats
from shardwright.models.graph import Kind, Layer, LayerGraph, Parameter, Precision, Tensor
from shardwright.models.graph.modules import ModuleTree, Span
from shardwright.models.parts.ops import FP32_BYTES
from shardwright.models.storage import allocated

_HANDS_GRADIENT_ON = (Kind.RESHAPE, Kind.ADD, Kind.CONCAT)
_SAVES_STATE = (Kind.LINEAR, Kind.CONV, Kind.CONV_TRANSPOSE, Kind.EMBEDDING)
_TEMPORARIES = {"pow": 2, "rsqrt": 2, "sqrt": 1, "erf": 2, "reciprocal": 2, "abs": 1}
"""Beside the result, in those formulas of PyTorch's derivatives.yaml that take several kernels.
They stand in where a graph has no `backward_scratch`."""


class Step(NamedTuple):
    phase: Literal["forward", "recompute", "backward"]
    layer: int
    """A position in the graph. The one past its last layer stands for the loss."""


@dataclass(slots=True)
class Block:
    """An allocation that lives from the start of one step to the end of another."""

    size: int
    born: int
    dies: int
    tensor: Tensor | None = None
    savers: list[int] = field(default_factory=list)
    """The layers that keep it from the forward pass for the backward pass."""

    def keep_until(self, step: int) -> None:
        self.dies = max(self.dies, step)


class Levels(NamedTuple):
    """Bytes at each step."""

    during: Floats
    after: Floats


class Liveness:
    """The steps of one iteration, and the activations and their gradients.

    Each range of layers in `recomputed` is one non-reentrant checkpoint. With the `units` that
    `apply_sharding` wraps, it also has the copies that are made then.
    """

    def __init__(
        self,
        tree: ModuleTree,
        batch: int,
        precision: Precision,
        recomputed: Iterable[range] = (),
        units: Sequence[Span] = (),
    ) -> None:
        self.graph, self._batch, self._precision = tree.graph, batch, precision
        self.value_bytes = value_bytes_of(precision)
        self._checkpoints = {_last_saver(self.graph, span): span for span in recomputed}
        """By the layer whose backward pass sets each off."""
        self.steps = list(self._order())
        self.step_of = {step: index for index, step in enumerate(self.steps)}
        self.blocks: list[Block] = []
        self.entry_bytes = 0
        """Allocated before the first layer."""
        self._calls, self._units, self._wrapped = tree.calls, units, bool(units)
        self._early: dict[int, list[tuple[Tensor, int]]] = defaultdict(list)
        """Extras and scratch by the layer that they count from, with the layer that has each."""

        outputs = self._run_forward()
        self.forward_blocks = list(self.blocks)
        """They are the same, in the same order, whatever is recomputed."""
        for span in self._checkpoints.values():
            self._run_again(span, outputs)
        self._run_backward(self._run_loss(outputs))

    def backward_step(self, layer: int) -> int:
        return self.step_of[Step("backward", layer)]

    def backward_steps(self, layers: range) -> range:
        """Those of a run of layers, recomputation included."""
        loss = len(self.graph)
        before = loss if layers.stop > loss else self.backward_step(layers.stop)
        return range(before + 1, self.backward_step(layers.start) + 1)

    def levels(self, blocks: Iterable[Block]) -> Levels:
        size, born, dies = (
            np.array([(b.size, b.born, b.dies) for b in blocks], float).reshape(-1, 3).T
        )
        count = len(self.steps)
        taken, freed = (np.bincount(at.astype(int), size, count)[:count] for at in (born, dies))
        after = np.cumsum(taken - freed, dtype=float)
        return Levels(after + freed, after)

    def weight_gradients(self) -> Iterator[tuple[Parameter, list[int]]]:
        """Each trained parameter, and the steps that write a gradient for it, in order."""
        writes: dict[str, list[int]] = {}
        for position, layer in reversed(list(enumerate(self.graph.layers))):
            for name in (*layer.tied_parameters, *(p.name for p in layer.parameters)):
                writes.setdefault(name, []).append(self.backward_step(position))
            yield from ((p, writes[p.name]) for p in layer.parameters if p.trainable)

    def output_bytes(self, layer: int) -> int:
        output = self.graph.layers[layer].output
        return int(allocated(output.size_bytes(self._batch, self.value_bytes)))

    def gradient_bytes(self, parameter: Parameter, value_bytes: int) -> int:
        """A sparse gradient holds a row and its index for each look-up."""
        if not parameter.sparse_rows:
            return int(allocated(value_bytes * parameter.values))
        rows, row = self._batch * parameter.sparse_rows, parameter.values // parameter.shape[0]
        return int(allocated(rows * row * value_bytes) + allocated(rows * 8))

    def _order(self) -> Iterator[Step]:
        positions = range(len(self.graph) + 1)
        yield from (Step("forward", position) for position in positions)
        for position in reversed(positions):
            if span := self._checkpoints.get(position):
                yield from (Step("recompute", again) for again in rerun_layers(self.graph, span))
            yield Step("backward", position)

    def _allocate(self, tensor: Tensor, step: int) -> Block:
        size = tensor.size_bytes(self._batch, self.value_bytes)
        self.blocks.append(Block(allocated(size), step, step, tensor=tensor))
        return self.blocks[-1]

    def _allocate_early(self, tensor: Tensor, position: int, step: int) -> Block:
        """A checkpoint keeps what was made before it, such as a mask, and never remakes it."""
        if not tensor.made_before:
            return self._allocate(tensor, step)
        made = position - tensor.made_before
        keepers = [run.start for run in self._checkpoints.values() if made <= run.start <= position]
        is_first_pass = self.steps[step].phase == "forward"
        if keepers and not is_first_pass:
            return Block(0, step, step)
        block = self._allocate(tensor, step)
        block.born -= position - max(made, 0)
        for start in keepers:
            self._save([block], start)
        if is_first_pass:
            self._early[made].append((tensor, position))
            self.entry_bytes += block.size * (made < 0)
        return block

    def _run_layer(self, position: int, step: int, outputs: dict[int, Block]) -> list[Block]:
        """Adds the layer's output to `outputs`, and returns the blocks that backward needs."""
        layer = self.graph.layers[position]
        read = [outputs[source] for source in layer.inputs]
        for block in read:
            block.keep_until(step)
        if not layer.in_place:
            outputs[position] = self._allocate(layer.output, step)
        else:
            outputs[position] = read[0] if read else Block(0, step, step)
        extras = [self._allocate_early(tensor, position, step) for tensor in layer.saved_extras]
        if self.steps[step].phase == "forward":
            for tensor, block in zip(layer.saved_extras, extras, strict=True):
                block.keep_until(min(position + tensor.held_for, len(self.graph) - 1))
        for tensor in layer.scratch:
            self._allocate_early(tensor, position, step)
        extras += [self._allocate(tensor, step) for tensor in self._widened_weights(layer)]
        if not self.graph.needs_gradient[position]:
            return []
        inputs = [read[slot] for slot in layer.saved_inputs if slot < len(read)]
        return inputs + extras + [outputs[position]] * layer.saves_output

    def _widened_weights(self, layer: Layer) -> list[Tensor]:
        """A batch norm's, which are cast back to match its running statistics."""
        if not (self._wrapped and self._precision == "mixed" and layer.kind == Kind.BATCH_NORM):
            return []
        sizes = (parameter.values for parameter in layer.parameters)
        return [Tensor(values=n, value_bytes=FP32_BYTES, per_sample=False) for n in sizes]

    def _cast_inputs(self) -> None:
        """The first layer saves the model's, and each unit its own."""
        for tensor in (own for own in self.graph.inputs if own.value_bytes is None):
            self._save([self._allocate(tensor, 0)], 0)
            if self._wrapped and self.graph.recasts_inputs:
                for copy in (tensor, tensor.replace(value_bytes=FP32_BYTES)):
                    self._allocate(copy, 0).keep_until(len(self.graph))
        starts = {unit.name: unit.inner.start for unit in self._units}
        for tensor in (own for own in self.graph.fp32_arguments if own.name in starts):
            start = starts[tensor.name]  # FSDP2 casts them before it gathers.
            self._save([self._allocate(tensor, max(start - 1, 0))], start)
        self.entry_bytes = sum(block.size for block in self.blocks if block.born == 0)

    def _save(self, blocks: Iterable[Block], position: int) -> None:
        for block in blocks:
            block.keep_until(self.backward_step(position))
            block.savers.append(position)

    def _run_forward(self) -> dict[int, Block]:
        if self._precision == "mixed":
            self._cast_inputs()
        start_of = {at: span.start for span in self._checkpoints.values() for at in span}
        outputs: dict[int, Block] = {}
        for position, layer in enumerate(self.graph.layers):
            saved = self._run_layer(position, position, outputs)
            outputs[position].keep_until(min(position + layer.held_for, len(self.graph) - 1))
            if (start := start_of.get(position)) is None:
                self._save(saved, position)
            else:
                self._save((outputs[source] for source in layer.inputs if source < start), start)
            # A module's arguments are referred to until it returns.
            for source in layer.inputs:
                calls = (run for run in self._calls[position] if source < run.start)
                outputs[source].keep_until(next(calls, [position])[-1])
        return outputs

    def _run_again(self, span: range, first_outputs: dict[int, Block]) -> None:
        layers = self.graph.layers
        outputs = {source: first_outputs[source] for at in span for source in layers[at].inputs}
        again = rerun_layers(self.graph, span)
        for position in again:
            step = self.step_of[Step("recompute", position)]
            for block in self._run_layer(position, step, outputs):
                block.keep_until(self.backward_step(position))
            end = step + again[-1] - position
            outputs[position].keep_until(min(step + layers[position].held_for, end))
            for tensor, owner in self._early[position] if position < span[-1] else ():
                if owner >= again.stop:
                    self._allocate(tensor, step).keep_until(end)
            # Running statistics are copied first, and put back afterwards.
            if self._wrapped and layers[position].kind == Kind.BATCH_NORM:
                for tensor in layers[position].buffers:
                    self._allocate(tensor, end).born -= len(again) - 1
        if again.stop in span:
            for source in layers[again.stop].inputs:
                outputs[source].keep_until(self.backward_step(again.stop))

    def _run_loss(self, outputs: dict[int, Block]) -> dict[int, Block]:
        """Takes a cross-entropy of each output that is not a loss. Returns their gradients."""
        forward, backward = len(self.graph), self.backward_step(len(self.graph))
        gradients = {}
        for position in trained_outputs(self.graph):
            layer = self.graph.layers[position]
            outputs[position].keep_until(forward)
            if layer.kind != Kind.LOSS:
                probabilities = layer.output.replace(value_bytes=FP32_BYTES)
                self._allocate(probabilities, forward).keep_until(backward)
                self._allocate(probabilities, backward)
            gradients[position] = self._allocate(layer.output, backward)
        return gradients

    def _run_backward(self, gradients: dict[int, Block]) -> None:
        layers = self.graph.layers
        for position in reversed(range(len(layers))):
            if (incoming := gradients.pop(position, None)) is None:
                continue
            layer, step = layers[position], self.backward_step(position)
            incoming.keep_until(step)
            if layer.kind == Kind.LOSS:  # the gradient of its log-probabilities
                for tensor in layer.saved_extras:
                    self._allocate(tensor, step)
            scratch = layer.backward_scratch or [layer.output] * _backward_temporaries(layer)
            spent = [self._allocate(own, step) for own in (*scratch, *self._widened_weights(layer))]
            for source in layer.inputs:
                if not self.graph.needs_gradient[source]:
                    continue
                is_view = _is_view_of_gradient(layer, layers[source])
                if source in gradients and self._wrapped:
                    self._sum_out_of_place(source, step, [] if is_view else [incoming, *spent])
                if is_view:
                    gradients.setdefault(source, incoming)
                    continue
                if source in gradients:  # the two are summed
                    gradients[source].keep_until(step)
                gradients[source] = self._allocate(layers[source].output, step)

    def _sum_out_of_place(self, source: int, step: int, spent: Iterable[Block]) -> None:
        """Autograd does if the first gradient is shared, and always under a memory tracker. By
        then, it has freed what the step has `spent`."""
        size = self.output_bytes(source) - sum(block.size for block in spent)
        self.blocks.append(Block(max(size, 0), step, step))


def fp32_bytes(tensors: Iterable[Tensor], batch: int) -> int:
    """As allocated. Buffers and input data stay in fp32, unless they name another size."""
    return sum(allocated(tensor.size_bytes(batch, FP32_BYTES)) for tensor in tensors)


def value_bytes_of(precision: Precision) -> int:
    return FP32_BYTES if precision == "fp32" else 2


def trained_outputs(graph: LayerGraph) -> list[int]:
    ends = [at for at, readers in enumerate(graph.consumers) if not readers]
    ends = [at for at in ends if graph.needs_gradient[at]]
    return [at for at in ends if graph.layers[at].kind == Kind.LOSS] or ends


def rerun_layers(graph: LayerGraph, span: range) -> range:
    """A checkpoint stops as soon as it has every saved tensor again."""
    layer = graph.layers[last := _last_saver(graph, span)]
    return range(span.start, last + bool(layer.saves_output or layer.saved_extras))


def _last_saver(graph: LayerGraph, span: range) -> int:
    """Or the first layer, if none saves. A weight or a buffer that is saved counts too."""
    for position in reversed(span):
        layer = graph.layers[position]
        saves_state = layer.kind in _SAVES_STATE and graph.needs_gradient[position]
        if layer.saves_output or layer.saved_extras or layer.saved_inputs or saves_state:
            return position
    return span.start


def _backward_temporaries(layer: Layer) -> int:
    """Of the output's size. A broadcast factor's gradient is worked out whole, and then summed."""
    if layer.op not in ("mul", "div"):
        return _TEMPORARIES.get(layer.op, 0)
    smaller = sum(math.prod(shape) < layer.output_values for shape in layer.input_shapes)
    divides = layer.op == "div" and len(layer.inputs) > 1
    return smaller + any(p.trainable for p in layer.parameters) + 2 * divides


def _is_view_of_gradient(layer: Layer, source: Layer) -> bool:
    alike = (layer.output_value_bytes, layer.per_sample) == (
        source.output_value_bytes,
        source.per_sample,
    )
    fits = layer.output_values == source.output_values
    if layer.kind == Kind.CONCAT:  # A slice's gradient is copied into one of the whole.
        read = sum(map(math.prod, layer.input_shapes))
        fits = read <= layer.output_values and not layer.backward_scratch
    return layer.kind in _HANDS_GRADIENT_ON and alike and fits
