"""Prices tables of ops, and adds their rows up part by part."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from shardwright.costs.ops import Dtype
from shardwright.costs.rates import Costs
from shardwright.hardware import Collective, OpTimes
from shardwright.kernels.arrays import Counts, Floats, blank, distinct_rows
from shardwright.kernels.sums import Sums
from shardwright.models.parts import Kernels
from shardwright.models.parts.ops import Kind, Role, Row
from shardwright.models.parts.table import OpTable, PlacedPart

TRAFFIC = ("tensor", "context", "expert")

_FEW_LAYOUTS = 32
"""Up to here, finding the distinct ones costs more than it saves."""

# torchtitan's policy keeps attention's output and that of every second product: q, v, the gate
# and the down projection. It keeps no grouped product, and never repeats expert or context traffic.
# These are the shares that it computes again; other ops, all of them.
_REDONE_BY_OP_POLICY = dict.fromkeys(
    ("attention", "context", "expert", "mlp_down", "shared_down", "scan_in"), 0.0
) | {"qkv": 1 / 6, "tensor": 0.5, "mlp_up": 0.5, "shared_up": 0.5}


def _redone(row: Row) -> float:
    return _REDONE_BY_OP_POLICY.get(row.module, 1.0)


def _kept(row: Row) -> float:
    """Nothing in backward reads the last product's output, so a compiler drops it."""
    return 0.0 if row.module in ("mlp_down", "shared_down") else 1 - _redone(row)


def _only(name: str) -> Callable[[Row], float]:
    return lambda row: row.module == name


_ROLES: tuple[Role, ...] = (
    *("forward", "input_gradient", "weight_gradient", "launches"),
    *("saved", "scores", "discarded", "logits", "common", "gradient", "deferred"),
    *("loss_forward_working", "loss_working"),
)
_MASKS: dict[str, tuple[Role, Callable[[Row], float]]] = {
    **{role: (role, lambda _: 1.0) for role in _ROLES},
    "core_forward": ("forward", _only("attention")),
    "core_launches": ("launches", _only("attention")),
    "redone_forward": ("forward", lambda row: row.redone),
    "redone_launches": ("launches", lambda row: row.redone),
    "redone_expert": ("forward", lambda row: row.redone and row.module == "expert"),
    "policy_forward": ("forward", _redone),
    "policy_launches": ("launches", _redone),
    "policy_saved": ("output", _kept),
    "shared_forward": ("forward", lambda row: row.module.startswith("shared")),
    "tensor_launches": ("launches", _only("tensor")),
    **{f"{name}_forward": ("forward", _only(name)) for name in TRAFFIC},
    **{f"{name}_backward": ("input_gradient", _only(name)) for name in TRAFFIC},
}
"""Each sum takes the rows of one role, weighted by their module."""
SUMS = tuple(_MASKS)
LARGEST: tuple[Role, ...] = ("working", "output", "gradient", "forward_working", "unpacked")
_TOTALS = (*SUMS, *(f"largest_{role}" for role in LARGEST))
_PASSES: tuple[Role, ...] = ("forward", "input_gradient", "weight_gradient")
_TIMES = (*_PASSES, "expert_forward", "expert_backward", "shared_forward")


class Pricing(NamedTuple):
    """All that an op's price depends on, besides the layout."""

    costs: Costs
    kernels: Kernels
    dtype: Dtype
    linear_dtype: Dtype
    op_times: OpTimes | None
    times_only: bool = False
    """Leave out memory, launches and whatever is recomputed."""
    with_experts: bool = True
    """If not, routed experts cost nothing."""


def unit_totals(
    units: Sequence[Sequence[PlacedPart]], axes: Mapping[str, Any], pricing: Pricing
) -> Iterator[dict[str, Any]]:
    """For each unit's parts, SUMS and "largest_" each of LARGEST, with an entry for each layout.

    Each axis is a number, or has an entry for each layout.
    """
    places: dict[PlacedPart, int] = {}
    members = [[places.setdefault(part, len(places)) for part in unit] for unit in units]
    by_part, which = _part_totals(tuple(places), axes, np.size(axes["micro_batch"]), pricing)
    names, sums = _names(pricing), len(SUMS)
    for first, *others in members:
        totals = by_part[first].copy()
        for at in others:
            totals[:sums] += by_part[at][:sums]
            np.maximum(totals[sums:], by_part[at][sums:], out=totals[sums:])
        yield dict.fromkeys(_TOTALS, 0.0) | dict(zip(names, totals.take(which, 1), strict=True))


def _names(pricing: Pricing) -> tuple[str, ...]:
    return _TIMES if pricing.times_only else _TOTALS


def _part_totals(
    parts: tuple[PlacedPart, ...], axes: Mapping[str, Any], layouts: int, pricing: Pricing
) -> tuple[list[Floats], Counts]:
    """For each part, [total, distinct layout]. And which one each layout is."""
    experts = tuple(each for each in parts if each.part.branch == "experts")
    if not experts:
        axes, layouts, which = _distinct([parts], axes, layouts, pricing)
        return list(_totals(parts, axes, layouts, pricing)), which
    # The other parts depend on fewer axes.
    others = tuple(each for each in parts if each not in experts)
    groups = [own for own in (experts if pricing.with_experts else (), others) if own]
    axes, layouts, which = _distinct(groups, axes, layouts, pricing)
    found = dict.fromkeys(experts, np.zeros((len(_names(pricing)), layouts)))
    for group in groups:
        own, count, places = _distinct([group], axes, layouts, pricing)
        found |= zip(group, _totals(group, own, count, pricing).take(places, 2), strict=True)
    return [found[part] for part in parts], which


def _distinct(
    groups: Sequence[tuple[PlacedPart, ...]],
    axes: Mapping[str, Any],
    layouts: int,
    pricing: Pricing,
) -> tuple[Mapping[str, Any], int, Counts]:
    """The layouts that these parts can tell apart, their number, and which one each layout is."""
    if layouts <= _FEW_LAYOUTS:
        return axes, layouts, np.arange(layouts)
    tables = (_tabled(parts, pricing.kernels, pricing.times_only).table for parts in groups)
    used = {name for table in tables for name in table.axes}
    used |= {"tp", "cp", "micro_batch", "seq_len"} if pricing.op_times else set()
    columns = {name: axes[name] for name in used if getattr(axes[name], "ndim", 0)}
    keys = (column for column in columns.values() if column.dtype.kind != "f")
    first, which = distinct_rows(np.broadcast_to(0, layouts), *keys)
    return {**axes, **{name: column[first] for name, column in columns.items()}}, len(first), which


def covers(times: OpTimes, axes: Mapping[str, Any]) -> Any:
    """Which layouts lie on the measured axes."""
    on_axes = np.isin(axes["tp"], times.tp) & np.isin(axes["micro_batch"], times.micro_batch)
    return on_axes & (axes["cp"] == 1) & (axes["seq_len"] == times.seq_len)


class _Tabled(NamedTuple):
    table: OpTable
    sums: Sums
    largest: Sums | None


@lru_cache(maxsize=1024)
def _tabled(parts: tuple[PlacedPart, ...], kernels: Kernels, times_only: bool) -> _Tabled:
    table = OpTable.of(parts, kernels, _PASSES if times_only else None)
    masks = [_MASKS[name] for name in (_TIMES if times_only else SUMS)]
    sums, largest = [], []
    for span in table.spans:
        by_role: dict[Role, list[int]] = {}
        for at in span:
            by_role.setdefault(table.rows[at].role, []).append(at)
        for role, weight in masks:
            sums.append([(at, weight(table.rows[at])) for at in by_role.get(role, ())])
        largest += [[(at, 1.0) for at in by_role.get(role, ())] for role in LARGEST]
    return _Tabled(table, Sums(sums), None if times_only else Sums(largest))


def _totals(
    parts: tuple[PlacedPart, ...], axes: Mapping[str, Any], layouts: int, pricing: Pricing
) -> Floats:
    table, sums, largest = _tabled(parts, pricing.kernels, pricing.times_only)
    sizes, values = table.sizes(axes, layouts), blank((len(table.rows), layouts))
    for kind, own in table.by_kind.items():
        if kind != "hidden" and (times := sizes.take(own.times, 0)).any():
            times *= _price(kind, sizes.take(own.sizes, 0), pricing).take(own.prices, 0)
            values[own.rows] = times
    if table.side_by_side:
        own, sides = table.by_kind["hidden"], table.side_by_side.of(values)
        cover_s = sizes[own.sizes[0, own.prices]] * sides[1::2]
        values[own.rows] = sizes[own.times] * np.minimum(sides[::2], cover_s)
    if pricing.op_times:
        for span in table.spans:
            _use_measured(values[span.start : span.stop], table.rows[span.start :], axes, pricing)
    both = [sums.of(values), *([largest.of(values, largest=True)] if largest else [])]
    return np.concatenate([total.reshape(len(parts), -1, layouts) for total in both], axis=1)


def _price(kind: Kind, sizes: Floats, pricing: Pricing) -> Any:
    costs, (first, second, third, fourth) = pricing.costs, sizes
    match kind:
        case "amount":
            return first
        case "stream":
            return costs.memory_bound(first)
        case "arithmetic":
            return first / costs.rates(pricing.dtype).gemm_flops_per_s
        case "fp32_product":
            return costs.plain_fp32_gemm(first, second, third, fourth)
        case "attention":
            return costs.attention(first, second, third, pricing.dtype)
        case "linear" | "product":
            dtype = pricing.linear_dtype if kind == "linear" else pricing.dtype
            return costs.gemm(first, second, third, fourth, dtype)
    return costs.collective(Collective[kind.upper()], first, second, third)


def _use_measured(
    values: Floats, rows: Sequence[Row], axes: Mapping[str, Any], pricing: Pricing
) -> None:
    """Scales the rows of each measured module to its time."""
    times = pricing.op_times
    assert times is not None
    covered = covers(times, axes)
    tp = np.argmax(np.equal.outer(axes["tp"], times.tp), axis=-1)
    micro_batch = np.argmax(np.equal.outer(axes["micro_batch"], times.micro_batch), axis=-1)
    passes = (("forward",), ("input_gradient", "weight_gradient"))
    for module, seconds in zip(times.ops, np.array(times.seconds), strict=True):
        for index, roles in enumerate(passes):
            own = [row.module == module and row.role in roles for row in rows[: len(values)]]
            if any(own):
                scale = seconds[tp, micro_batch, index] / sum(values[own])
                values[own] *= np.where(covered, scale, 1)
