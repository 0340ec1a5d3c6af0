"""A model as the chain of units that FSDP2 wraps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from shardwright.costs.account import Account
from shardwright.costs.collectives import domains_spanned, used_domain_size
from shardwright.costs.offload import least_zero_stage
from shardwright.costs.state import Sharing, StatePricer
from shardwright.costs.units import UnitCost, UnitLayout
from shardwright.errors import InputError
from shardwright.job.framework import RECOMPUTE
from shardwright.kernels.sharding import MAX_UNITS, Mode, Passes
from shardwright.models.graph.folding import FoldedGraph
from shardwright.models.graph.modules import ROOT
from shardwright.models.model import Model
from shardwright.models.parts import Head, ParameterGroup
from shardwright.models.parts.norm import norm_bytes
from shardwright.models.storage import ALLOCATION_BYTES
from shardwright.models.tuned import UNSPLIT, TunedUnit
from shardwright.planners.sharding.job import DataParallelJob
from shardwright.planners.sharding.variants import Variant

EMBEDDING, HEAD = "embedding", "head"

Category: TypeAlias = Literal[
    "weights", "optimizer", "gradients", "weight_copies", "communication", "activations", "inputs"
]
CATEGORIES: tuple[Category, ...] = get_args(Category)
PART_OF: dict[str, str] = {
    "optimizer": "optimizer_state",
    "weight_copies": "buffers",
    "communication": "buffers",
    "inputs": "activations",
}
"""Which of every plan's categories these finer ones belong to, where the name differs."""

ZERO_STAGES = np.array([0, 2, 3])
"""Of each mode."""


class Work(NamedTuple):
    device: Passes
    """Its `backward_peak` leaves out the unit's whole gradient."""
    host: Passes
    """Times alone."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Unit:
    name: str
    groups: tuple[ParameterGroup, ...]
    plain: Work
    recomputed: Work | None = None
    """None if it cannot be recomputed."""
    can_join: bool = True
    """Whether it may share a message with the unit before."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Chain:
    account: Account
    variant: Variant
    micro_batches: int
    state: StatePricer
    """Its results have an entry for each mode."""
    units: tuple[Unit, ...]
    """In the order of the forward pass. The first is the root."""
    resident: dict[Category, float]
    """Bytes that no choice changes, by category."""
    notes: tuple[str, ...] = ()
    units_in_mode: Mapping[Mode, tuple[Unit, ...]] = field(default_factory=dict)
    """For the modes in which the units' own work differs."""

    @property
    def least_mode(self) -> Mode:
        """Only shards leave the GPU. FSDP2 may keep them gathered once it has fetched them."""
        least = Mode(int(ZERO_STAGES.searchsorted(least_zero_stage(self.account.job))))
        return min(least, Mode.KEEP) if self.state.casts else least

    @property
    def root_may_regather(self) -> bool:
        """With flat buffers, ZeRO-3 also shards the root's weights between passes."""
        is_needed = bool(self.units[0].groups) or self.least_mode == Mode.REGATHER
        return is_needed and not self.state.casts

    @property
    def may_stay_gathered(self) -> bool:
        """Flat buffers always do, and autocast's copies never."""
        plain = self.account.job.framework.behaviour.plain_replicas
        return self.micro_batches > 1 and self.state.casts and not plain


def block_name(index: int) -> str:
    return f"block {index}"


def chain_of(job: DataParallelJob, variant: Variant | None = None) -> Chain:
    return Chains(job).of(variant or Variant.of(job))


class Chains:
    """A job's chain in each variant. Those with one micro-batch share their units."""

    def __init__(self, job: DataParallelJob) -> None:
        if (count := job.chain.layers + 1) > MAX_UNITS:
            raise InputError(
                f"the model has {count:,} units to decide on; the limit is {MAX_UNITS:,}. "
                "For a graph, name larger modules with --wrap."
            )
        self._job, self._account = job, Account(job)
        self._known: dict[int, Chain] = {}

    def of(self, variant: Variant) -> Chain:
        job, key = self._job, variant.micro_batch
        state = self._account.state(_sharing(job, variant))
        if key in self._known:
            return replace(self._known[key], variant=variant, state=state)
        bare = Chain(
            account=self._account,
            variant=variant,
            micro_batches=job.batch // variant.micro_batch,
            state=state,
            units=(),
            resident={},
        )
        if isinstance(job.chain, FoldedGraph):
            self._known[key] = _graph_chain(bare, job.chain)
        else:
            self._known[key] = _transformer_chain(bare, job.chain)
        return self._known[key]


def _sharing(job: DataParallelJob, variant: Variant) -> Sharing:
    gpus = job.size.gpus
    domain_size = used_domain_size(job.hardware, np.array([gpus]))[0]
    shards = np.where(ZERO_STAGES > 0, variant.shard_group, 1)
    whole, one_copy, one_shard = [
        domains_spanned(ranks, stride, domain_size) if gpus > domain_size else 1
        for ranks, stride in ((gpus, 1), (shards, 1), (gpus // shards, shards))
    ]
    accumulates = variant.micro_batch < job.batch
    return Sharing(ZERO_STAGES, gpus, shards, whole, one_copy, one_shard, accumulates)


def _transformer_chain(bare: Chain, model: Model) -> Chain:
    account, job = bare.account, bare.account.job
    layout = UnitLayout(
        seq_len=job.size.seq_len,
        micro_batch=np.full(2, bare.variant.micro_batch),
        recompute=np.array([RECOMPUTE.index("none"), RECOMPUTE.index("full")]),
        sharded=int(job.size.gpus > 1),
        micro_batches=bare.micro_batches,
    )
    costs, others = account.units(layout), {}
    if job.size.gpus > 1 and any(isinstance(unit, TunedUnit) for unit in model.units):
        others[Mode.REPLICATE] = account.units(replace(layout, sharded=0))
    if job.constants.host_parameter_us:
        others[Mode.REGATHER] = costs
    units = {m: _parts_chain(bare, model, own, m).units for m, own in others.items()}
    return replace(_parts_chain(bare, model, costs, Mode.KEEP), units_in_mode=units)


def _graph_chain(bare: Chain, model: FoldedGraph) -> Chain:
    account, batch = bare.account, bare.variant.micro_batch
    priced = account.graph_units(batch)
    works = [
        [
            Work(
                unit.passes,
                _host(account, unit.launches, unit.redone_launches, unit.loose_launches),
            )
            for unit in priced.units(recompute=recompute)
        ]
        for recompute in (False, True)
    ]
    units = [
        Unit(
            name=name,
            groups=model.groups[at],
            plain=works[0][at],
            recomputed=works[1][at] if model.tree.can_recompute(inner) else None,
            can_join=model.can_join[at],
        )
        for at, (name, inner, _) in enumerate(model.spans)
    ]
    buffers, inputs = priced.resident_bytes
    resident: dict[Category, float] = {"weights": buffers, "inputs": inputs}
    resident["optimizer"] = _scalars(bare, model) * ALLOCATION_BYTES
    return replace(bare, units=tuple(units), resident=resident, notes=priced.notes)


def _scalars(bare: Chain, model: FoldedGraph) -> int:
    """The loss, its gradient and Adam's step counts, which a fused step keeps on the GPU."""
    tensors = sum(len(g.shapes) for groups in model.groups for g in groups if g.trainable)
    return 2 + tensors * bare.account.job.recipe.optimizer.startswith("adam")


def _parts_chain(bare: Chain, model: Model, costs: Sequence[UnitCost], mode: Mode) -> Chain:
    """A tied table is the root's, with the final norm, and the head is then no unit of its own."""
    account, state = bare.account, bare.state
    groups, tied = account.groups(), model.tied_embeddings
    tables = (g.size.at(UNSPLIT) for g in groups[1] if g.tied and g.trainable)
    shared = float(state.tied_gradient_bytes(sum(tables))[mode])
    order, hooks_s = [0, *model.layer_unit, 1], account.zero3_host_s()
    known: dict[tuple[int, int | None], list[Work]] = {}
    untied = [tuple(group for group in own if not group.tied) for own in groups]
    units = []
    for at, (kind, following) in enumerate(zip(order, [*order[1:], None], strict=True)):
        if (kind, following) not in known:
            handed_on = 0 if following is None else costs[following].carried[0]
            held_too = (handed_on, shared * (kind != 1), shared * (kind < 2))
            hooked_s = hooks_s[kind] * (mode == Mode.REGATHER)
            known[kind, following] = [
                _work(account, costs[kind], r, hooked_s, *held_too) for r in (0, 1)
            ]
        plain, lean = known[kind, following]
        unit = Unit(
            name=(EMBEDDING, HEAD)[kind] if kind < 2 else block_name(at - 1),
            groups=untied[kind],
            plain=plain,
            recomputed=lean if kind >= 2 else None,
            can_join=at > tied,
        )
        units.append(unit)
    units[-2] = _with_last_norm(units[-2], model, bare, shared)
    if tied:
        first, *blocks, last, head = units
        assert last.recomputed is not None
        ends = [Work(*map(_then, work, head.plain)) for work in (last.plain, last.recomputed)]
        root = replace(first, name=ROOT, groups=first.groups + head.groups)
        units = [root, *blocks, replace(last, plain=ends[0], recomputed=ends[1])]
    else:
        units.insert(0, Unit(name=ROOT, groups=(), plain=Work(Passes(), Passes()), can_join=False))

    buffers = [np.max(state.footprint(own, UNSPLIT).buffers) for own in groups]
    resident: dict[Category, float] = {"inputs": costs[0].inputs[0]}
    resident["communication"] = sum(buffers[:2]) + max(buffers[2:])
    return replace(bare, units=tuple(units), resident=resident)


def _with_last_norm(block: Unit, model: Model, bare: Chain, tied: float) -> Unit:
    """The root runs the final norm between the last block and the head, among their buffers."""
    head = next((part for part in model.head.parts if isinstance(part, Head)), None)
    kernels, seq_len = bare.account.kernels, bare.account.job.size.seq_len
    assert seq_len is not None
    if head is None or not kernels.plain_ops or block.recomputed is None:
        return block
    each, values = norm_bytes(head.norm, kernels), bare.variant.micro_batch * seq_len * head.hidden

    def raised(work: Work) -> Work:
        own = work.device
        own = own._replace(
            # The model's code holds the embedding's output until it returns.
            outer_forward_peak=own.held + values * (each.forward + kernels.value_bytes),
            forward_exit=own.held + values * each.saved,
            backward_entry=own.backward_entry + values * each.saved,
            outer_backward_peak=own.held + values * each.backward + tied,
        )
        return work._replace(device=own)

    return replace(block, plain=raised(block.plain), recomputed=raised(block.recomputed))


def _work(
    account: Account,
    costs: UnitCost,
    at: int,
    hooks_s: float,
    handed_on: float,
    tied: float,
    summing: float,
) -> Work:
    """A tied table's gradient lies under the unit's backward pass, or is made or summed in it."""
    c = UnitCost(
        **{k: np.broadcast_to(v, 2)[at].item() for k, v in vars(costs).items() if k != "parts_s"},
        parts_s={},
    )
    held, incoming = c.activations + c.logits, handed_on + tied
    levels = {
        "held": held,
        "forward_peak": c.activations + c.forward_working,
        "outer_forward_peak": held + c.outer_forward_working,
        "forward_exit": held + handed_on,
        "backward_entry": held + incoming,
        "outer_backward_peak": held + incoming + c.outer_working,
        "backward_start": c.activations + incoming,
        "backward_peak": c.activations + incoming + c.working + summing,
    }
    device = Passes(
        forward_s=c.forward,
        backward_s=c.input_gradient + c.weight_gradient,
        **{name: float(round(level)) for name, level in levels.items()},
    )
    return Work(device, _host(account, c.launches, c.redone_launches, 0, hooks_s))


def _host(
    account: Account, launches: float, redone: float, loose: float, hooks_s: float = 0
) -> Passes:
    forward_s, backward_s = account.host_seconds(launches, redone, hooks_s)
    return Passes(forward_s, *account.host_seconds(loose, 0), backward_s)


def _then(module: Passes, loose: Passes) -> Passes:
    """`module`, followed by work that is no unit of its own."""
    forward = max(loose.forward_peak, loose.outer_forward_peak)
    backward = max(loose.backward_peak, loose.outer_backward_peak)
    return module._replace(
        outer_forward_s=loose.forward_s,
        outer_backward_s=loose.backward_s,
        held=module.held + loose.held,
        outer_forward_peak=max(module.outer_forward_peak, module.held + forward),
        forward_exit=module.held + loose.forward_exit,
        backward_entry=module.held + loose.backward_entry,
        outer_backward_peak=max(module.outer_backward_peak, module.held + backward),
    )
