"""What each GPU holds through a step.

Of n layers, the t-th in the plan's order runs forward at step t and backward at step 2n + 1 - t.
The loss takes steps n and n + 1, and the optimizer the last.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardwright.costs.layers import largest_share
from shardwright.costs.ops import Numbers
from shardwright.costs.state import Footprint
from shardwright.costs.units import TOKEN_BYTES
from shardwright.kernels.arrays import Counts, Flags, Floats
from shardwright.kernels.pipeline import CATEGORIES
from shardwright.models.graph import LayerGraph
from shardwright.models.graph.liveness import Liveness, fp32_bytes, trained_outputs, value_bytes_of
from shardwright.models.graph.modules import ModuleTree
from shardwright.models.parts.ops import FP32_BYTES
from shardwright.models.storage import allocated
from shardwright.models.tuned import UNSPLIT
from shardwright.planners.burst.formulas import as_split, share
from shardwright.planners.burst.job import BurstJob
from shardwright.planners.burst.placement import Placement
from shardwright.planners.burst.schedule import input_sends
from shardwright.planners.burst.splits import Split
from shardwright.planners.burst.units import Units, replicated, shares

_OF_ALL_WEIGHTS = ("weights", "copy", "buffers")
"""A footprint's other fields are of the trained ones."""


class Blocks(NamedTuple):
    """Allocations on each GPU of the `owner` layer, from one step's start to another's end."""

    owner: Counts
    born: Counts
    dies: Counts
    size: Floats
    category: Counts

    def where(self, chosen: Numbers) -> "Blocks":
        return Blocks._make(column[chosen] for column in self)


class Holdings:
    """The blocks of one lane, each born and freed at a step that the lane runs."""

    def __init__(self, blocks: Blocks, steps: Counts) -> None:
        born, dies = (steps[steps.searchsorted(at, "right") - 1] for at in blocks[1:3])
        self.blocks = blocks._replace(born=born, dies=dies, size=np.ceil(blocks.size))
        taken, freed = (np.bincount(at, self.blocks.size, steps[-1] + 1) for at in (born, dies))
        during = np.cumsum(taken - freed) + freed
        self.peak_bytes, self._fullest = float(during.max()), int(during.argmax())

    @property
    def at_peak(self) -> Blocks:
        blocks = self.blocks
        return blocks.where((blocks.born <= self._fullest) & (self._fullest <= blocks.dies))


def by_category(blocks: Blocks) -> dict[str, float]:
    sizes = np.bincount(blocks.category, blocks.size, len(CATEGORIES))
    return dict(zip(CATEGORIES, sizes.tolist(), strict=True))


class Memory:
    """A job's memory under any placement."""

    def __init__(self, job: BurstJob, units: Units) -> None:
        self._job, self._units, self._layers = job, units, len(job.graph)
        self._last_step = 2 * self._layers + 2
        self._by_order: dict[tuple[int, ...], tuple[Liveness, Counts]] = {}
        self._value_bytes = value_bytes_of(job.graph_precision)

    def lanes(self, placement: Placement) -> list[Holdings]:
        """For each of `placement.lanes`."""
        forward = np.argsort(placement.order)
        backward = self._last_step - 1 - forward
        split = as_split(placement.splits)
        parts = [
            *self._state(split, forward, backward),
            *self._activations(placement, split, forward, backward),
            *self._received(placement, split, forward, backward),
        ]
        blocks, loss, found = _joined(parts), [self._layers, self._layers + 1], []
        for runs in placement.lanes.runs:
            steps = np.concatenate([[0], forward[runs], loss, backward[runs], [self._last_step]])
            own = [blocks.where(runs[blocks.owner]), *self._of_lane(runs, placement.is_plain)]
            found.append(Holdings(_joined(own), np.unique(steps)))
        return found

    def peak_bytes(self, placement: Placement) -> float:
        return max(lane.peak_bytes for lane in self.lanes(placement))

    def surely_held(self, split: Split) -> Floats:
        """[layer, choice]: the least that it holds as the forward pass ends."""
        alone = self._footprints[0]
        state = alone.weights + alone.gradients + alone.optimizer_state + alone.copy
        batch = share(self._job.limits.global_batch, split.samples)
        if self._is_transformer:
            saved = self._job.unit_costs.at("activations", batch)
        else:
            saved = self._saved_by_sample[:, None] * batch * split.samples / split.gpus
        held: Floats = saved + state[:, None] / (split.outputs * split.inputs)
        return held

    @property
    def _is_transformer(self) -> bool:
        return self._job.graph is not self._job.model

    @cached_property
    def _footprints(self) -> list[Footprint]:
        """Each field is [layer]: on one GPU, and on several."""
        columns, owner = self._job.graph.columns, self._units.owner
        every, trained = (shares(columns[n], owner) for n in ("parameters", "trainable_parameters"))
        found = []
        for ranks in (1, 2):
            sizes = self._units.footprints(replicated(self._job, ranks, 1))._asdict()
            parts = (
                v[owner] * (every if n in _OF_ALL_WEIGHTS else trained) for n, v in sizes.items()
            )
            found.append(Footprint(*parts))
        return found

    def _state(self, split: Split, forward: Counts, backward: Counts) -> Iterator[Blocks]:
        alone, among = np.array(self._footprints)
        sizes = Footprint(*np.where(split.gpus > 1, among, alone) / (split.outputs * split.inputs))
        layers, end, bucket = np.arange(self._layers), self._last_step, self._units.bucket
        closes = np.zeros(bucket[-1] + 1, np.int64)
        np.maximum.at(closes, bucket, backward)
        # A bucket's buffer is given back as the next one is packed.
        packings = np.unique(np.append(closes, end))
        packed = closes[bucket]
        following = np.minimum(packings.searchsorted(packed) + 1, len(packings) - 1)
        in_use = np.maximum(packings[following] - 1, packed)
        buffers = [fp32_bytes(layer.buffers, 1) for layer in self._job.graph.layers]
        yield _blocks(layers, 0, end, sizes.weights + buffers, "weights")
        yield _blocks(layers, 0, end, sizes.optimizer_state, "optimizer_state")
        yield _blocks(layers, 0, end, sizes.gradients, "gradients")
        # Packing takes the place of the weights' copy and of the gradients as they were written.
        unpacked = sizes.copy + sizes.whole_gradient - sizes.reduce_buffer - sizes.reduced
        waits = sizes.whole_gradient * (backward < packed)
        yield _blocks(layers, forward, packed - 1, sizes.copy, "buffers")
        yield _blocks(layers, backward, np.maximum(packed - 1, backward), waits, "gradients")
        yield _blocks(layers, packed, packed, unpacked.clip(0), "gradients")
        yield _blocks(layers, packed, in_use, sizes.reduce_buffer, "buffers")
        yield _blocks(layers, packed, packed, sizes.merged, "gradients")
        kept = sizes.reduced - sizes.merged
        yield _blocks(layers, packed, end, kept, "gradients")
        yield _blocks(layers, end, end, (sizes.update - kept).clip(0), "optimizer_state")

    def _of_lane(self, runs: Flags, is_plain: bool) -> Iterator[Blocks]:
        """What is not any one layer's."""
        sizes, graph = self._footprints[1], self._job.graph
        workspace = sizes.buffers[runs].max()
        if self._is_transformer:
            workspace = sizes.buffers[[0, -1]].sum() + sizes.buffers[1:-1].max(initial=0)
        throughout = [runs.argmax()], 0, self._last_step
        yield _blocks(*throughout, workspace, "buffers")
        if is_plain:
            return
        # Under `apply_burst`, every rank has all the weights, the whole batch and its output.
        yield _blocks(*throughout, sizes.weights[~runs].sum(), "weights")
        yield _blocks(*throughout, self._whole_batch_bytes, "activations")
        trained = sizes.optimizer_state + sizes.gradients + sizes.update + sizes.copy
        for owner, values in {tie[1:] for tie in self._units.ties if runs[tie.user]}:
            size = trained[owner] * values / graph.layers[owner].parameter_count
            yield _blocks(*throughout, size * (not runs[owner]), "optimizer_state")

    @cached_property
    def _whole_batch_bytes(self) -> float:
        graph, batch = self._job.graph, self._job.limits.global_batch
        if self._is_transformer:
            return TOKEN_BYTES * batch * (self._job.size.seq_len or 0)
        outputs = [graph.layers[at].output for at in trained_outputs(graph)]
        return sum(tensor.size_bytes(batch, FP32_BYTES) for tensor in (*graph.inputs, *outputs))

    def _activations(
        self, placement: Placement, split: Split, forward: Counts, backward: Counts
    ) -> Iterator[Blocks]:
        graph, batch = self._job.graph, share(self._job.limits.global_batch, split.samples)
        if self._is_transformer:
            yield from self._of_units(batch, forward, backward)
            return
        liveness, owner = self._liveness(placement.order)
        sizes = [
            allocated(block.tensor.size_bytes(samples, self._value_bytes)) if block.tensor else 0
            for block, samples in zip(liveness.blocks, batch[owner].tolist(), strict=True)
        ]
        born, dies = np.array([(block.born, block.dies) for block in liveness.blocks]).T
        # An input's gradient has all its channels, however the layer's outputs are cut.
        channels = largest_share(graph.columns["channels"], split.outputs)[owner]
        part = _tile_share(graph.columns, split)[owner] * np.where(born < self._layers, channels, 1)
        yield _blocks(owner, born, dies, sizes * part, "activations")

        readers = [at for at, own in enumerate(graph.layers) if not own.inputs]
        for at in {placement.ranks(at): at for at in readers}.values():
            data = fp32_bytes(graph.inputs, int(batch[at]))
            yield _blocks([at], 0, self._last_step, data, "activations")

    def _of_units(self, batch: Counts, forward: Counts, backward: Counts) -> Iterator[Blocks]:
        job, layers = self._job, np.arange(self._layers)

        def bytes_of(name: str) -> Floats:
            return job.unit_costs.at(name, batch[:, None])[:, 0]

        logits, handed_on = bytes_of("logits"), np.append(bytes_of("carried")[1:], 0)
        ahead = np.maximum(bytes_of("forward_working"), logits + bytes_of("outer_forward_working"))
        back = np.maximum(bytes_of("working"), logits + bytes_of("outer_working"))
        yield _blocks(layers, forward, backward, bytes_of("activations"), "activations")
        yield _blocks(layers, forward, forward, np.maximum(ahead, handed_on), "activations")
        yield _blocks(layers, backward, backward, back + handed_on, "activations")
        yield _blocks([0], 0, self._last_step, bytes_of("inputs")[0], "activations")
        tables = (g.size.at(UNSPLIT) for g in job.account.groups()[1] if g.tied and g.trainable)
        tied = float(replicated(job, 1, 1).tied_gradient_bytes(sum(tables)))
        yield _blocks([0, layers[-1]], [backward[0], backward[-1]], backward[0], tied, "gradients")

    def _received(
        self, placement: Placement, split: Split, forward: Counts, backward: Counts
    ) -> Iterator[Blocks]:
        """A moved input is kept for backward, and its gradient waits for the source's turn."""
        graph, batch = self._job.graph, share(self._job.limits.global_batch, split.samples)
        tile = _tile_share(graph.columns, split)
        seen: set[tuple[int, int]] = set()
        sends = input_sends(self._job, placement)
        for reader in placement.order:
            for source, seconds in sends[reader]:
                if not seconds or (source, placement.lanes.group[reader]) in seen:
                    continue
                seen.add((source, placement.lanes.group[reader]))
                output, ends = graph.layers[source].output, [reader, source]
                sizes = tile[ends] * [
                    allocated(output.size_bytes(int(batch[at]), self._value_bytes)) for at in ends
                ]
                sizes[1] *= graph.needs_gradient[source]
                born = [forward[source], backward[reader]]
                yield _blocks(ends, born, backward[ends], sizes, "activations")

    def _liveness(self, order: Sequence[int] | Counts) -> tuple[Liveness, Counts]:
        """With the position of the layer that each block is for."""
        if (key := tuple(map(int, order))) not in self._by_order:
            self._by_order[key] = self._follow(key)
        return self._by_order[key]

    def _follow(self, order: tuple[int, ...]) -> tuple[Liveness, Counts]:
        graph, last = _reordered(self._job.graph, order), self._last_step - 1
        liveness = Liveness(ModuleTree(graph), 1, self._job.graph_precision)
        outputs = {graph.layers[at].name: at for at in trained_outputs(graph)}
        turns = [min(block.born, last - block.born) for block in liveness.blocks]
        for at, block in enumerate(liveness.blocks):
            if turns[at] == self._layers and block.tensor:
                turns[at] = outputs[block.tensor.name]
        return liveness, np.asarray(order)[turns]

    @cached_property
    def _saved_by_sample(self) -> Floats:
        liveness, owner = self._liveness(range(self._layers))
        sizes = [
            block.tensor.size_bytes(1, self._value_bytes) * block.tensor.per_sample
            if block.tensor and block.born < self._layers < block.dies
            else 0
            for block in liveness.blocks
        ]
        saved: Floats = np.bincount(owner, sizes, self._layers).astype(float)
        return saved


def _blocks(owner: Any, born: Any, dies: Any, size: Any, category: str) -> Blocks:
    return Blocks(*np.broadcast_arrays(owner, born, dies, size, CATEGORIES.index(category)))


def _joined(parts: Sequence[Blocks]) -> Blocks:
    return Blocks(*map(np.concatenate, zip(*parts, strict=True)))


def _tile_share(layers: Numbers, split: Split) -> Numbers:
    return largest_share(layers["height"], split.height) * largest_share(
        layers["width"], split.width
    )


def _reordered(graph: LayerGraph, order: tuple[int, ...]) -> LayerGraph:
    if order == tuple(range(len(graph))):
        return graph
    turn = np.argsort(order).tolist()
    layers = (graph.layers[position] for position in order)
    moved = (
        own.model_copy(update={"inputs": tuple(turn[i] for i in own.inputs)}) for own in layers
    )
    return replace(graph, layers=tuple(moved))
