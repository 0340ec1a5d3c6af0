"""Turns a recording into a layer graph, by following which op last wrote each storage."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardwright.errors import InputError
from shardwright.models.graph import Kind, Layer, LayerGraph, Parameter, Shape, Tensor, traits
from shardwright.models.graph.liveness import fp32_bytes
from shardwright.pytorch.capture.backward import backward_allocations
from shardwright.pytorch.capture.batches import batch_powers, find_batch, worth_repeating
from shardwright.pytorch.capture.known_values import storage_of, tensors_in
from shardwright.pytorch.capture.op_traits import describe, main_operand, stands_alone
from shardwright.pytorch.capture.recording import Op, Recording, record
from shardwright.pytorch.capture.sizes import Sizes

_READS_ITS_OWN_SHAPE = frozenset(
    {Kind.CONV, Kind.CONV_TRANSPOSE, Kind.MAX_POOL, Kind.AVG_POOL, Kind.ADAPTIVE_POOL}
    | {Kind.LINEAR, Kind.BATCH_NORM}
)
"""Splits of these follow the axes of their input, so a view before them is a layer."""


def capture(
    module: nn.Module,
    example_inputs: Any,
    name: str,
    half: bool = False,
    batch_axis: int | None = None,
) -> LayerGraph:
    if not isinstance(module, nn.Module):
        raise InputError(f"cannot capture {name}: it is not a torch.nn.Module.")
    if isinstance(example_inputs, Mapping):
        example_inputs = dict(example_inputs)
    if not any(tensor.dim() and tensor.numel() for tensor in tensors_in(example_inputs)):
        raise InputError(
            f"cannot capture {name}: the example inputs hold no batch. Give a tensor, or a tuple "
            "or a dict of them, with the batch first."
        )
    with torch.inference_mode(False):
        recording = record(module, example_inputs, name, half)
        batch, powers = find_batch(recording, example_inputs, batch_axis, name), {}
        if worth_repeating(recording):
            with suppress(InputError):  # The model may take no other batch.
                doubled = record(module, batch.doubled(example_inputs), name, half)
                powers = batch_powers(recording, doubled)
        return _Assembly(recording, Sizes(recording, batch, powers), half).graph(name)


@dataclass(kw_only=True, slots=True, eq=False)
class _Draft:
    """A layer, while later ones can still add to it."""

    fields: traits.Fields
    node: int = -1
    reads: list[int] = field(default_factory=list)
    """The storage behind each of its `input_shapes`."""
    writes: int = 0
    op: Op | None = None

    def extend(self, key: str, *more: object) -> None:
        self.fields[key] = [*self.fields.get(key, ()), *more]


def _fullest(lives: Sequence[tuple[range, Tensor]]) -> list[Tensor]:
    """The tensors that are there together when they take the most. So that this holds at any batch,
    those that grow with it and those that do not each have their own moment."""
    fullest: list[Tensor] = []
    for per_sample in (False, True):
        alike = [(life, tensor) for life, tensor in lives if tensor.per_sample == per_sample]
        moments = ([tensor for life, tensor in alike if own.start in life] for own, _ in alike)
        fullest += max(moments, key=lambda own: fp32_bytes(own, 1), default=[])
    return fullest


class _Assembly:
    def __init__(self, recording: Recording, sizes: Sizes, half: bool) -> None:
        self._recording, self._sizes, self._half = recording, sizes, half
        model = recording.model
        self._weights = {storage_of(p): (name, p) for name, p in model.named_parameters()}
        self._registered = {key: at for at, key in enumerate(self._weights)}
        self._state = self._weights.keys() | map(storage_of, model.buffers())
        self._made_of = {key: [key] for key in self._weights}
        """The weights behind each storage that depends on nothing else."""
        self._views: dict[tuple[int, Shape], int] = {}
        self._data = {storage_of(tensor): tensor for tensor in recording.inputs}
        self._drafts: list[_Draft] = []
        self._writer: dict[int, int] = {}
        self._owned: set[str] = set()
        self._turns: list[int] = []
        """For each layer, how many ops ran before it."""
        self._born: dict[int, int] = {}
        """By storage: the layer from which it counts."""
        self._last_alive: dict[int, int] = {}
        """By storage: the last layer that runs while the model's code refers to it."""

    def graph(self, name: str) -> LayerGraph:
        for op in self._layer_ops():
            self._add(op)
        if not self._drafts:
            raise InputError(f"cannot capture {name}: its forward pass computes nothing to train.")
        turn = {op: at for at, op in enumerate(self._recording.ops)}
        # A view has no op, and runs with the layer after it.
        for draft in reversed(self._drafts):
            self._turns.append(turn[draft.op] if draft.op else self._turns[-1])
        self._turns.reverse()
        for op in reversed(self._recording.ops):
            self._born |= dict.fromkeys(map(storage_of, op.outputs), self._layer_at(op, turn[op]))
        for key, ops in self._recording.released.items():
            self._last_alive[key] = bisect_left(self._turns, ops) - 1
        self._place_saved_tensors()
        self._mark_losses()
        self._mark_lifetimes()
        self._place_backward_scratch()
        notes = (*self._recording.notes, *self._place_idle_state())
        layers = tuple(
            Layer(id=index, name=label, **draft.fields)
            for index, (draft, label) in enumerate(zip(self._drafts, self._names(), strict=True))
        )
        inputs = tuple(self._sizes.tensor("input", tensor) for tensor in self._recording.inputs)
        has_floats = any(tensor.is_floating_point() for tensor in self._recording.inputs)
        return LayerGraph(
            name=name,
            layers=layers,
            inputs=inputs,
            captured_in_fp32=self._sizes.compute_dtype == torch.float32,
            recasts_inputs=has_floats and self._recording.asked_weight_dtype,
            fp32_arguments=tuple(
                self._sizes.scaled_like(tensor, [tensor]).replace(name=module, value_bytes=None)
                for module, tensor in self._recording.fp32_arguments
            ),
            notes=notes,
        )

    def _layer_at(self, op: Op, turn: int) -> int:
        """The next layer or, if `op` runs outside that one's module, the one before: FSDP2 may
        gather weights in between. Before the first layer, that is -1."""
        following = bisect_left(self._turns, turn)
        if following == len(self._drafts):
            return following - 1
        is_inside = self._drafts[following].fields["module"] == op.module
        return following if is_inside else following - 1

    def _layer_ops(self) -> Iterator[Op]:
        """Leaves out masks, positions and tables: they would tie every block to the first."""
        ops, first = self._recording.ops, self._recording.inputs[0]
        read = {storage_of(tensor) for op in ops for tensor in op.operands}
        saved = {storage_of(tensor) for _, tensor in self._recording.saved}
        learnt = set(self._weights)
        signal = {storage_of(first)} if first.is_floating_point() else set()
        for op in ops:
            sources, target = set(map(storage_of, op.operands)), storage_of(op.outputs[0])
            # Autograd copies what an in-place op is about to overwrite. That is no layer.
            is_backup = op.name == "clone" and target in saved and target not in read
            if target in self._state or is_backup or op.name.endswith("_like") or "new_" in op.name:
                continue
            if sources & learnt:
                learnt.update(map(storage_of, op.outputs))
                if not self._fold(op):
                    yield op
            elif sources & signal and op.outputs[0].is_floating_point():
                signal.add(target)
                yield op

    def _fold(self, op: Op) -> bool:
        """An op that only adjusts weights, as `1 + weight` does, joins the layer that it feeds."""
        sources = list(map(storage_of, op.operands))
        if stands_alone(op) or self._sizes.depends_on_data(op.outputs[0]):
            return False
        if any(key in self._writer for key in sources):
            return False
        for output in op.outputs:
            self._made_of[storage_of(output)] = self._weights_behind(sources)
        return True

    def _weights_behind(self, storages: Iterable[int]) -> list[int]:
        return list(dict.fromkeys(w for key in storages for w in self._made_of.get(key, ())))

    def _add(self, op: Op) -> None:
        output, sizes = op.outputs[0], self._sizes
        fields = describe(op, sizes, lambda tensor: storage_of(tensor) in self._made_of)
        first = main_operand(op)
        operands = {storage_of(t): t for t in tensors_in([first, op.operands])}
        writers = {key: self._writer[key] for key in operands if key in self._writer}
        viewed = fields["kind"] in _READS_ITS_OWN_SHAPE
        if viewed and first is not None and (key := storage_of(first)) in writers:
            writers[key] = self._viewed_as(writers[key], sizes.shape(first), op.module)

        target = storage_of(output)
        if in_place := target in writers:
            writers = {target: writers[target]} | writers
        if target in operands and output.numel() < sizes.whole(output).numel():
            fields["output_shape"] = sizes.shape(sizes.whole(output))
        # What is no layer's output counts as data, if the layer has nothing else to read.
        data = {
            key: tensor
            for key, tensor in operands.items()
            if key in self._data or (not writers and tensor is first and key not in self._state)
        }
        data = {key: tensor for key, tensor in data.items() if key not in writers}
        shapes = [self._drafts[index].fields["output_shape"] for index in writers.values()]
        draft = _Draft(op=op, node=op.node, reads=[*writers, *data], writes=target, fields=fields)
        # Autocast computes losses in 32 bits. A pass in 16 bits shows what the module does itself.
        is_widened = op.name == "log_softmax" and not self._half
        fields.update(
            module=op.module,
            inputs=list(writers.values()),
            input_shapes=shapes + [sizes.shape(tensor) for tensor in data.values()],
            output_value_bytes=4 if is_widened else sizes.value_bytes(output),
            per_sample=sizes.is_per_sample(output),
            growth=sizes.growth(output),
            in_place=in_place,
        )
        looked_up = op.arguments["indices"] if op.arguments.get("sparse") else None
        rows = None if looked_up is None else math.prod(sizes.shape(looked_up))
        self._claim_weights(draft, operands, rows)
        for tensor in op.outputs:
            self._writer[storage_of(tensor)] = len(self._drafts)
        self._drafts.append(draft)

    def _viewed_as(self, index: int, shape: Shape, module: str) -> int:
        source = self._drafts[index].fields
        if source["output_shape"] == shape:
            return index
        if self._views.setdefault((index, shape), len(self._drafts)) < len(self._drafts):
            return self._views[index, shape]
        fields = traits.reshape() | {
            key: source[key] for key in ("output_value_bytes", "per_sample", "growth")
        }
        fields.update(op="view", module=module.rpartition(".")[0], output_shape=shape)
        fields.update(inputs=[index], input_shapes=[source["output_shape"]])
        self._drafts.append(_Draft(fields=fields))
        return len(self._drafts) - 1

    def _claim_weights(
        self, draft: _Draft, storages: Iterable[int], sparse_rows: int | None
    ) -> None:
        for key in sorted(self._weights_behind(storages), key=self._registered.__getitem__):
            name, weight = self._weights[key]
            if name in self._owned:
                draft.extend("tied_parameters", name)
            else:
                self._owned.add(name)
                own = self._parameter(name, weight, weight.requires_grad)
                draft.extend(
                    "parameters", own.replace(sparse_rows=sparse_rows) if sparse_rows else own
                )

    def _place_saved_tensors(self) -> None:
        by_node: dict[int, list[_Draft]] = defaultdict(list)
        for draft in self._drafts:
            by_node[draft.node].append(draft)
        outputs = {draft.writes: draft for draft in self._drafts}
        position = {draft: at for at, draft in enumerate(self._drafts)}
        counted, latest = set(self._state), self._drafts[0]
        for node, tensor in self._recording.saved:
            key, near = storage_of(tensor), by_node[node]
            latest = near[0] if near else latest
            saver = next((draft for draft in near if key in (draft.writes, *draft.reads)), None)
            if saver and key != saver.writes and (key in outputs or key in self._data):
                if saver.reads.index(key) not in saver.fields.get("saved_inputs", ()):
                    saver.extend("saved_inputs", saver.reads.index(key))
            elif key in outputs:
                (saver or outputs[key]).fields["saves_output"] = True
            elif key not in counted and key not in self._data and tensor.numel():
                # The first layer to save a shared table is the last to need it.
                counted.add(key)
                statistics = latest.fields["kind"] == Kind.BATCH_NORM
                extra = self._sizes.extra(tensor, statistics=statistics)
                age = max(position[latest] - self._born.get(key, position[latest]), 0)
                held_for = max(self._last_alive.get(key, 0) - position[latest], 0)
                latest.extend("saved_extras", extra.replace(made_before=age, held_for=held_for))

    def _place_idle_state(self) -> tuple[str, ...]:
        """Buffers and unused weights take memory too. Each goes to a layer of its module."""
        first_of = {draft.fields["module"]: draft for draft in reversed(self._drafts)}
        for name, buffer in self._recording.model.named_buffers():
            width = buffer.element_size()
            held = Tensor(name=name, values=buffer.numel(), value_bytes=width, per_sample=False)
            first_of.get(name.rpartition(".")[0], self._drafts[0]).extend("buffers", held)
        unused = [(n, p) for n, p in self._weights.values() if n not in self._owned and p.numel()]
        for name, weight in unused:
            home = first_of.get(name.rpartition(".")[0], self._drafts[-1])
            home.extend("parameters", self._parameter(name, weight, trainable=False))
        if not unused:
            return ()
        return (f"The pass leaves {len(unused)} parameters unused, such as {unused[0][0]}.",)

    def _names(self) -> Iterator[str]:
        """A module's path if it always runs one op, else with the op's name."""
        ops: dict[str, set[str]] = defaultdict(set)
        for draft in self._drafts:
            ops[draft.fields["module"]].add(draft.fields["op"])
        parts = self._recording.model.named_modules()
        leaves = {name for name, part in parts if name and not any(True for _ in part.children())}
        uses: Counter[str] = Counter()
        for draft in self._drafts:
            module, op = draft.fields["module"], draft.fields["op"]
            name = module if module in leaves and len(ops[module]) == 1 else f"{module}.{op}"
            uses[name] += 1
            yield name.lstrip(".") + (f"_{uses[name]}" if uses[name] > 1 else "")

    def _parameter(self, name: str, weight: torch.Tensor, trainable: bool) -> Parameter:
        as_stored = weight.dtype != torch.float32 and not (
            self._half and weight.is_floating_point()
        )
        width = weight.element_size() if as_stored else None
        return Parameter(
            name=name, shape=tuple(weight.shape), trainable=trainable, value_bytes=width
        )

    def _mark_lifetimes(self) -> None:
        """Outputs that the code keeps past their last reader, and tensors that are no layer's."""
        recording, last_alive = self._recording, self._last_alive
        last_read = {key: at for at, draft in enumerate(self._drafts) for key in draft.reads}
        for at, draft in enumerate(self._drafts):
            last = last_alive.get(draft.writes, at)
            if last > max(at, last_read.get(draft.writes, at)) and not draft.fields["in_place"]:
                draft.fields["held_for"] = last - at

        counted = {*self._state, *self._data, *(draft.writes for draft in self._drafts)}
        counted.update(storage_of(tensor) for _, tensor in recording.saved)
        brief: dict[int, list[tuple[range, Tensor]]] = defaultdict(list)
        for turn, op in enumerate(recording.ops):
            for key, tensor in {storage_of(t): t for t in op.outputs}.items():
                if key in counted or key not in last_alive or not tensor.numel():
                    continue
                counted.add(key)
                scratch = self._sizes.tensor("scratch", self._sizes.whole(tensor))
                if (last := last_alive[key]) < bisect_left(self._turns, turn):
                    brief[last].append((range(turn, recording.released[key]), scratch))
                else:
                    age = last - self._born[key]
                    self._drafts[last].extend("scratch", scratch.replace(made_before=age))
        # What lives only between two layers, as while a mask is built, may meet either's weights.
        for last, lives in brief.items():
            fullest = _fullest(lives)
            for draft in self._drafts[max(last, 0) : last + 2]:
                draft.extend("scratch", *fullest)

    def _place_backward_scratch(self) -> None:
        """A layer's step already counts a gradient for each input and parameter."""
        drafts = {draft.op: draft for draft in self._drafts if draft.op}
        for op, tensors in backward_allocations(self._recording, list(drafts)).items():
            wholes = {storage_of(operand): self._sizes.whole(operand) for operand in op.operands}
            inputs = self._writer.keys() & drafts[op].reads
            counted = (key for key in wholes if key in inputs or key in self._weights)
            gradients = Counter(wholes[key].nbytes for key in counted)
            like = [*op.outputs, *op.operands, *wholes.values()]
            for tensor in tensors:
                gradients[tensor.nbytes] -= 1
                if gradients[tensor.nbytes] < 0:
                    drafts[op].extend("backward_scratch", self._sizes.scaled_like(tensor, like))

    def _mark_losses(self) -> None:
        """A single number that nothing reads is the model's loss, whichever op gave it."""
        read = {source for draft in self._drafts for source in draft.fields["inputs"]}
        for index, fields in enumerate(draft.fields for draft in self._drafts):
            if index not in read and fields["output_shape"] == () and not fields["per_sample"]:
                fields["kind"] = Kind.LOSS
