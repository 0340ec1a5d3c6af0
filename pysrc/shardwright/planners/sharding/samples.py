"""The memory at each step of an iteration, with or without FSDP2."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from shardwright.costs.graph_levels import UnitBlocks, summing_blocks
from shardwright.kernels.sharding import Choices, Mode, Tables
from shardwright.models.graph import Parameter
from shardwright.models.graph.autocast import runs_in_half
from shardwright.models.graph.liveness import Block, Levels, Liveness
from shardwright.models.parts.ops import FP32_BYTES
from shardwright.models.storage import allocated
from shardwright.planners.sharding.chain import CATEGORIES, Category, Chain
from shardwright.planners.sharding.lowering import lower
from shardwright.planners.sharding.tables import footprints


@dataclass(frozen=True, kw_only=True, slots=True)
class Sample:
    """One step of an iteration."""

    phase: str
    """forward, recompute, backward or update."""
    name: str
    layer: int | None
    """Its position in the graph. None for the loss, the optimizer and FSDP2's copies."""
    after: dict[Category, int]
    """Bytes allocated once it is done."""
    during: dict[Category, int]
    """Bytes allocated at its height."""

    @property
    def allocated_bytes(self) -> int:
        return sum(self.after.values())

    @property
    def peak_bytes(self) -> int:
        return sum(self.during.values())


def plain_samples(chain: Chain, liveness: Liveness, *, as_stored: bool = False) -> list[Sample]:
    """One process. Weights are `as_stored`, or in fp32 with autocast for a mixed precision."""
    sizes = {
        name: size[:, Mode.REPLICATE].sum() for name, size in footprints(chain)._asdict().items()
    }
    weights = [parameter for layer in liveness.graph.layers for parameter in layer.parameters]
    trained = [parameter for parameter in weights if parameter.trainable]
    widths = {p.name: (as_stored and p.value_bytes) or FP32_BYTES for p in weights}

    def share(some: Sequence[Parameter], whole: Sequence[Parameter]) -> float:
        """Of what `whole` takes in fp32. An optimizer's state has its weight's dtype."""
        in_fp32 = FP32_BYTES * sum(p.values for p in whole)
        return sum(widths[p.name] * p.values for p in some) / max(in_fp32, 1)

    dense = share([p for p in trained if not p.sparse_rows], trained)
    state: dict[Category, float] = defaultdict(float, {"inputs": chain.resident["inputs"]})
    state["weights"] = chain.resident["weights"] + sizes["weights"] * share(weights, weights)
    state["optimizer"] = sizes["optimizer_state"] * share(trained, trained)
    state["gradients"] = sizes["gradients"] * dense
    keeps_gradients = sizes["gradients"] > 0
    changing: dict[Category, Levels] = {
        "activations": liveness.levels(liveness.blocks),
        "gradients": liveness.levels(_plain_gradients(liveness, widths, keeps_gradients)),
        "weight_copies": liveness.levels(_casts(liveness, widths)),
    }
    samples = [_layer_sample(liveness, at, state, changing) for at in range(len(liveness.steps))]

    new = [liveness.gradient_bytes(p, widths[p.name]) for p in trained]
    during: dict[Category, float] = {**state, "gradients": sum(new)}
    during["optimizer"] += dense * (sizes["update"] - sizes["reduced"] * (not keeps_gradients))
    return [*samples, _sample("update", "optimizer", None, state, during)]


def planned_samples(
    chain: Chain, tables: Tables, choices: Choices, opened: UnitBlocks | None
) -> list[Sample]:
    """The planner's own step. For a graph, each unit's work is `opened` up into its layers.

    One micro-batch stands for all, as the gradients that they add to are there throughout.
    """
    changing: dict[Category, Levels] = {}
    if opened:
        liveness, spans = opened.liveness, opened.spans
        changing["activations"] = liveness.levels(opened.activations)
        changing["gradients"] = liveness.levels(opened.gradients)
    samples: list[Sample] = []
    held: dict[Category, float] = dict.fromkeys(CATEGORIES, 0)
    for task in lower(chain, replace(tables, micro_batches=1), choices):
        during = {category: held[category] + task.takes[category] for category in held}
        after = {category: during[category] - task.frees[category] for category in held}
        if opened and task.part is not None:
            layers = getattr(spans[task.part[0]], task.part[1])
            steps = layers if task.phase == "forward" else liveness.backward_steps(layers)
            rest: dict[Category, float] = {**held, "activations": 0}
            samples += [_layer_sample(liveness, step, rest, changing) for step in steps]
        elif any(task.takes.values()) or task.phase == "update" or (task.part and task.duration_s):
            samples.append(_sample(task.phase, task.name, None, after, during))
        held = after
    return samples


def _layer_sample(
    liveness: Liveness, step: int, rest: dict[Category, float], changing: dict[Category, Levels]
) -> Sample:
    during, after = defaultdict(float, rest), defaultdict(float, rest)
    for category, levels in changing.items():
        during[category] += levels.during[step]
        after[category] += levels.after[step]
    phase, position = liveness.steps[step]
    if position == len(liveness.graph):
        return _sample(phase, "loss", None, after, during)
    return _sample(phase, liveness.graph.layers[position].name, position, after, during)


def _sample(
    phase: str,
    name: str,
    layer: int | None,
    after: dict[Category, float],
    during: dict[Category, float],
) -> Sample:
    whole = [{c: int(sizes.get(c, 0)) for c in CATEGORIES} for sizes in (after, during)]
    return Sample(phase=phase, name=name, layer=layer, after=whole[0], during=whole[1])


def _plain_gradients(liveness: Liveness, widths: Mapping[str, int], kept: bool) -> Iterator[Block]:
    """Each is written in the compute precision, then kept in its weight's, or added up."""
    for parameter, (first, *later) in liveness.weight_gradients():
        last = max([first, *later])
        written = liveness.gradient_bytes(parameter, liveness.value_bytes)
        yield from summing_blocks(written, later)
        stored = 0 if kept else liveness.gradient_bytes(parameter, widths[parameter.name])
        yield Block(stored, first, len(liveness.steps))
        yield Block(max(written - stored, 0), first, last)


def _casts(liveness: Liveness, widths: Mapping[str, int]) -> Iterator[Block]:
    """Autocast's 16-bit weights, which each layer saves."""
    for position, layer in enumerate(liveness.graph.layers):
        if liveness.value_bytes < FP32_BYTES and runs_in_half(layer):
            for parameter in (p for p in layer.parameters if widths[p.name] == FP32_BYTES):
                size = allocated(liveness.value_bytes * parameter.values)
                yield Block(size, position, liveness.backward_step(position))
