"""A model's parameters when some are frozen, packed or adapted."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from shardwright.models.model import Model, Unit
from shardwright.models.parts import TP, Embedding, Head, Kernels, ParameterGroup, Part, Size
from shardwright.models.parts.ends import LookaheadHead, own_vocab
from shardwright.models.parts.ops import Role, Row
from shardwright.models.parts.sizes import as_size, tower_share
from shardwright.models.parts.tuned_ops import TunedOps
from shardwright.models.parts.tuning import Tuning

UNSPLIT = {"tp": 1, "ep": 1, "expert_tp": 1}


class TunedUnit(Unit):
    """A job's own view of a unit. It is never saved."""

    how: Any

    @property
    def tuning(self) -> Tuning:
        assert isinstance(self.how, Tuning)
        return self.how


@lru_cache(maxsize=4096)
def tuned(unit: Unit, tuning: Tuning) -> Unit:
    fields = {name: getattr(unit, name) for name in Unit.model_fields}
    return TunedUnit.model_construct(**fields, how=tuning)


@lru_cache(maxsize=1024)
def unit_groups(unit: Unit, kernels: Kernels) -> tuple[ParameterGroup, ...]:
    """Its parts' groups, with those that are alike joined."""
    kernels = kernels._replace(tuning=unit.tuning)
    if unit.tower_tp:
        return _tower_groups(unit, unit.tower_tp, kernels)
    joined: dict[tuple[Any, ...], ParameterGroup] = {}
    for group in (group for part in unit.parts for group in _part_groups(part, kernels)):
        kind = group._replace(matrices=())[2:]
        if other := joined.get(kind):
            group = group._replace(
                size=other.size + group.size,
                multiplied=other.multiplied + group.multiplied,
                matrices=other.matrices + group.matrices,
            )
        joined[kind] = group
    return tuple(joined.values())


def trainable_parameters(model: Model, kernels: Kernels) -> int:
    kernels = kernels._replace(vocab_multiple=1)
    return sum(
        copies * round(float(group.size.at(UNSPLIT)))
        for unit, copies in zip(model.units, model.copies, strict=True)
        for group in unit_groups(unit, kernels)
        if group.trainable and not group.tied
    )


@lru_cache(maxsize=1024)
def unit_targets(unit: Unit) -> frozenset[str]:
    """The names of its layers that can take an adapter."""
    rows = (row for part in unit.parts for row in _rows(part, Kernels()))
    return frozenset(row.module for row in rows if row.role == "target")


@lru_cache(maxsize=1024)
def parameter_tensors(unit: Unit, kernels: Kernels) -> int:
    """About how many: one for each named layer or other part, and two more for each adapter."""
    adapted = unit.tuning.adapters.targets if unit.tuning.adapters else ()
    count = 0
    for part in (part for part in unit.parts if any(part.parameters)):
        names = [row.module for row in _rows(part, Kernels()) if row.role == "target"]
        copies = 1 if kernels.grouped_gemm else part.cuts.experts or 1
        count += copies * max(sum(1 + 2 * (name in adapted) for name in names), 1)
    return count


def training_flops_per_token(model: Model, seq_len: Any) -> Any:
    """A frozen weight needs no gradient, and the units before the first that trains need none.

    Adapters' own products are left out.
    """
    if not any(isinstance(unit, TunedUnit) for unit in model.units):
        return 3 * model.forward_flops_per_token(seq_len)
    total, encoded = 0.0, model.encoder_len(seq_len)
    for at, (unit, copies) in enumerate(zip(model.units, model.copies, strict=True)):
        forward, tuning = unit.forward_flops(seq_len, encoded), unit.tuning
        # Within a sequence of one token, attention's scores are next to nothing.
        linear = unit.length(seq_len, encoded) * sum(p.flops_per_token(1) for p in unit.parts)
        trains = tuning.trains_module("head" if at == 1 else "")
        backward = (tuning.backward == "always") * (2 * forward - linear * (not trains))
        total = total + copies * (forward + backward)
    return total / seq_len


@lru_cache(maxsize=1024)
def _rows(part: Part, kernels: Kernels) -> list[Row]:
    ops = TunedOps(kernels)
    part.write(ops)
    return ops.rows


def _counted(part: Part, kernels: Kernels, role: Role, *, routed: bool) -> Size:
    """What the part's linear layers say of their weights. Experts' depend on ep."""
    sizes = (row.sizes[0] for row in _rows(part, kernels) if row.role == role)
    return sum((size for size in sizes if ("ep" in size.axes) == routed), as_size(0))


def _part_groups(part: Part, kernels: Kernels) -> Iterator[ParameterGroup]:
    tuning, groups = kernels.tuning, list(part.groups(kernels))
    if tuning == Tuning():
        yield from groups
        return
    if any(row.role == "packed" for row in _rows(part, kernels)):  # such a weight is stored flat
        groups = [group._replace(matrices=()) for group in groups]
    has_table = isinstance(part, Embedding | Head) and not isinstance(part, LookaheadHead)
    for at, group in enumerate(groups):
        is_table = group.tied or (has_table and at == 0)
        trains = tuning.table == "trained" if is_table else tuning.trains
        yield group if trains else group._replace(trainable=False, storage=tuning.storage)
    if tuning.table == "copied" and type(part) in (Embedding, Head):
        assert isinstance(part, Embedding | Head)
        bias = isinstance(part, Head) and part.bias
        size = own_vocab(part.vocab, kernels) * (part.hidden + bias)
        yield ParameterGroup(size, size * isinstance(part, Head), storage=tuning.storage)
    for routed in (False, True):
        if (size := _counted(part, kernels, "packed", routed=routed)).terms:
            own = next(group for group in groups if group.routed == routed)
            frozen = own._replace(size=size, multiplied=as_size(0), trainable=False)
            yield frozen._replace(size=size * -1, storage=tuning.storage)
            yield frozen._replace(storage=tuning.packed)
        if tuning.adapters and (size := _counted(part, kernels, "adapted", routed=routed)).terms:
            yield ParameterGroup(size, routed=routed, storage=tuning.adapters.storage)


def _tower_groups(unit: Unit, tower_tp: int, kernels: Kernels) -> tuple[ParameterGroup, ...]:
    (split, replicated, _), tuning = unit.parameters, kernels.tuning
    size = split / Size.of(tower_share, TP, tower_tp) + replicated
    own = ParameterGroup(size, multiplied=size)
    if not tuning.trains:
        own = own._replace(trainable=False, storage=tuning.storage)
    if tuning.adapters is None:
        return (own,)
    adapted = sum(_counted(p, kernels, "adapted", routed=False).at(UNSPLIT) for p in unit.parts)
    return own, ParameterGroup(as_size(adapted), storage=tuning.adapters.storage)
