"""What a layer costs under a split. The search's tables and every reported plan use only these.

`layer` is some rows of `LayerGraph.columns`, and each axis of a split an array. They broadcast.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shardwright.costs import Collective, Links
from shardwright.costs.collectives import collective_time
from shardwright.costs.layers import LayerTimes, Part, layer_time
from shardwright.costs.ops import KernelRates, Numbers
from shardwright.hardware.hooks import NO_HOOK
from shardwright.kernels.arrays import Counts, Flags, Floats
from shardwright.kernels.layers import Move
from shardwright.kernels.tape import RepeatedFormula
from shardwright.models.graph import Kind
from shardwright.planners.burst.splits import Split

GRADIENT_BYTES = 4
"""Mixed precision keeps its weights, and so their gradients, in fp32."""

LINEAR = Kind.LINEAR.code

_CONVOLUTIONS = (Kind.CONV, Kind.CONV_TRANSPOSE)
_WINDOWED = (*_CONVOLUTIONS, Kind.MAX_POOL, Kind.AVG_POOL, Kind.ADAPTIVE_POOL)
_POINTWISE = (Kind.ACTIVATION, Kind.BATCH_NORM, Kind.DROPOUT, Kind.ADD, Kind.ELEMENTWISE)


def _by_code(*kinds: Kind) -> Flags:
    return np.array([kind in kinds for kind in Kind])


_HAS_WINDOW, _KEEPS_PLANE = _by_code(*_WINDOWED), _by_code(*_POINTWISE, Kind.CONCAT)
_HAS_CHANNELS = _by_code(*_WINDOWED, *_POINTWISE, Kind.LINEAR)
_MIXES = _by_code(*_CONVOLUTIONS, Kind.LINEAR)


class Pricing(NamedTuple):
    """What every formula needs beside the layer."""

    batch: int
    rates: KernelRates
    links: Links


def as_split(rows: Numbers) -> Split:
    """Of an array whose last axis is that of `Split`."""
    return Split(*(rows[..., axis] for axis in range(len(Split._fields))))


def share(size: Numbers, ways: Numbers) -> Numbers:
    """The largest part, which sets the time."""
    return size if type(ways) is int and ways == 1 else (size + (ways - 1)) // ways


def _any(flags: Numbers) -> bool:
    """An axis that is not split is a plain 1, and NumPy is slow to make an array of that."""
    return flags if type(flags) is bool else bool(np.count_nonzero(flags))


def allows(layer: Numbers, split: Split, batch: int) -> Numbers:
    """Whether this kind of layer can be cut so, with no part empty."""
    allowed = (split.samples >= 1) & (split.samples <= batch)
    if not _any(math.prod(split[1:]) > 1):
        return allowed
    kind = layer["kind"]
    same_plane = (layer["height"] == layer["in_height"]) & (layer["width"] == layer["in_width"])
    by_tile = _HAS_WINDOW[kind] | (same_plane & _KEEPS_PLANE[kind])
    return (
        allowed
        & (split.height <= np.where(by_tile, layer["height"], 1))
        & (split.width <= np.where(by_tile, layer["width"], 1))
        & (split.outputs <= np.where(_HAS_CHANNELS[kind], layer["channels"], 1))
        & (split.inputs <= np.where(kind == LINEAR, layer["in_channels"], 1))
    )


def part_of(layer: Numbers, split: Split, batch: int) -> Part:
    # After an input split, each GPU holds the summed output, and runs its activation in full.
    inputs: Numbers = split.inputs
    if _any(inputs != 1):
        inputs = np.where(layer["kind"] == LINEAR, inputs, 1)
    return Part(share(batch, split.samples), split.height, split.width, split.outputs, inputs)


def compute_time(layer: Numbers, timings: Numbers, split: Split, pricing: Pricing) -> LayerTimes:
    return layer_time(layer, timings, part_of(layer, split, pricing.batch), pricing.rates)


def one_gpu_time(layers: Numbers, timings: Numbers, pricing: Pricing) -> LayerTimes:
    """The measure of amplification. A batch that runs out of memory goes in pieces."""
    pieces = np.ones(len(layers), np.int64)
    while True:
        forward_s, backward_s, origin = layer_time(
            layers, timings, Part(share(pricing.batch, pieces)), pricing.rates
        )
        too_large = np.isinf(forward_s) & (pieces < pricing.batch)
        if not too_large.any():
            return LayerTimes(pieces * forward_s, pieces * backward_s, origin)
        pieces[too_large] *= 2


def replicas_of(split: Split, domains: Numbers) -> tuple[Numbers, Numbers]:
    """The GPUs that hold the same weights, and the NVLink domains that those span."""
    replicas = split.samples * (split.height * split.width)
    return replicas, np.minimum(replicas, share(domains, split.outputs * split.inputs))


def sync_time(layer: Numbers, split: Split, domains: Numbers, pricing: Pricing) -> Numbers:
    """The all-reduce of the layer's own weight gradients, and of its partial sums."""
    size = GRADIENT_BYTES * share(layer["trainable_parameters"], split.outputs * split.inputs)
    seconds = _collective(Collective.ALL_REDUCE, pricing.links)(size, *replicas_of(split, domains))
    return seconds + summing_time(layer, split, domains, pricing)


def summing_time(layer: Numbers, split: Split, domains: Numbers, pricing: Pricing) -> Numbers:
    """The all-reduce of the partial sums of a linear layer that is split by inputs."""
    if not _any(split.inputs != 1):
        return 0.0
    values = 1.0 * share(pricing.batch, split.samples) * layer["height"] * layer["width"]
    values = values * share(layer["channels"], split.outputs) * (layer["kind"] == LINEAR)
    size, spread = values * pricing.rates.value_bytes, np.minimum(split.inputs, domains)
    return _collective(Collective.ALL_REDUCE, pricing.links)(size, split.inputs, spread)


def moves_of(
    source: Numbers, reader: Numbers, made_list: Numbers, read_list: Numbers, batch: int
) -> Counts:
    """A row of `Move` for each output of `source` on its way to `reader`."""
    window = ("reach_height", "reach_width", "stride_height", "stride_width")
    move = Move(
        batch=batch,
        **{name: source[name] for name in ("per_sample", "channels", "height", "width")},
        mixes=_MIXES[reader["kind"]],
        transposed=reader["kind"] == Kind.CONV_TRANSPOSE.code,
        **{name: reader[name] for name in window},
        made_list=made_list,
        read_list=read_list,
    )
    return np.stack(np.broadcast_arrays(*move), axis=-1).astype(np.int64)


def send_time(values: Floats, value_bytes: Numbers, far: Numbers, pricing: Pricing) -> Floats:
    """One way. `value_bytes` is 0 for the precision's own."""
    size = values * np.where(value_bytes, value_bytes, pricing.rates.value_bytes)
    seconds = _collective(Collective.SEND, pricing.links, 2, 1)(size)
    if _any(far):
        # Some of such a transfer stays within a domain, where it may be the slower part.
        seconds = np.maximum(seconds, far * _collective(Collective.SEND, pricing.links, 2, 2)(size))
    return seconds


@lru_cache(maxsize=32)
def _collective(kind: Collective, links: Links, *group: int) -> Callable[..., Floats]:
    """Its time, from its size and, unless `group` fixes them, its ranks and their domains."""

    def seconds(size: Numbers, *rest: Numbers) -> Numbers:
        ranks, domains = group or rest
        return (size > 0) * collective_time(kind, size, ranks, domains, links)

    return RepeatedFormula(seconds) if links.hook == NO_HOOK else seconds
