"""Prices a chain's units and messages for the search, as the pipeline core prices its own."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardwright.costs.buckets import LONGEST_MESSAGE
from shardwright.costs.offload import Offloaded, offloaded_state
from shardwright.costs.ops import Numbers
from shardwright.costs.state import Footprint
from shardwright.hardware.host import Host
from shardwright.kernels.arrays import Counts, Floats
from shardwright.kernels.sharding import (
    CUT_PARTS,
    TRANSFER_FIELDS,
    Choices,
    Mode,
    Passes,
    Tables,
    Weights,
)
from shardwright.models.graph import Parameter
from shardwright.models.graph.folding import FoldedGraph
from shardwright.models.storage import allocated
from shardwright.models.tuned import UNSPLIT
from shardwright.planners.sharding.chain import Chain, Unit

_FORWARD, _OUTER_FORWARD, _OUTER_BACKWARD, _BACKWARD = range(4)
_BACKWARD_PEAK, _GATHER_DRAG, _SYNC_DRAG = map(
    Passes._fields.index, ("backward_peak", "gather_drag_s", "sync_drag_s")
)


class StateTables(NamedTuple):
    """What the parameters cost, whatever the size of a micro-batch."""

    weights: Floats
    """As in `Tables`."""
    transfers: Floats
    rows: Counts
    """[first unit, length - 1]: that message's row of `transfers`."""
    alone: dict[str, Floats]
    """Each is [unit, mode]: the seconds of a message of one unit."""
    whole_gradient: Floats
    host_bytes: Floats
    """[unit, mode]: what offload keeps on each machine."""

    def host_bytes_of(self, choices: Choices) -> float:
        return float(sum(self.host_bytes[at, own.mode] for at, own in enumerate(choices.units)))


def footprints(chain: Chain, *, routed: bool | None = None) -> Footprint:
    """Each field is [unit, mode], in whole bytes."""
    table = {}
    for groups in {id(unit.groups): unit.groups for unit in chain.units}.values():
        if groups not in table:
            own = [group for group in groups if routed in (None, group.routed)]
            sizes = chain.state.footprint(own, UNSPLIT)
            table[groups] = np.broadcast_arrays(*sizes, np.zeros(len(Mode)))[:-1]
    return Footprint(*np.rint([table[unit.groups] for unit in chain.units]).swapaxes(0, 1))


def build_tables(
    chain: Chain, state: StateTables | None = None, longest: int = LONGEST_MESSAGE
) -> Tables:
    state = state or state_tables(chain)
    return Tables(
        passes=_passes(chain, state),
        weights=state.weights,
        transfers=state.transfers[state.rows[:, :longest]],
        # The root's parameters are in use from the first layer to the last.
        freedom=[
            (at > 0 or chain.root_may_regather, unit.recomputed is not None, unit.can_join)
            for at, unit in enumerate(chain.units)
        ],
        resident_bytes=sum(map(round, chain.resident.values())),
        micro_batches=chain.micro_batches,
        least_mode=chain.least_mode,
        flat_buffers=not chain.state.casts,
    )


def _temporaries(chain: Chain, sizes: Footprint) -> dict[str, Numbers]:
    """`Weights.cast` and `last_gradient`. A named model is priced as the pipeline core prices it,
    which leaves them out."""
    job, shards, nothing = chain.account.job, chain.state.sharing.shards, np.zeros_like(sizes.copy)
    if not (chain.state.casts and isinstance(job.chain, FoldedGraph)):
        return {"cast": nothing, "last_gradient": nothing}

    def largest(by_unit: Iterable[Sequence[Parameter]]) -> Numbers:
        values = np.array([[max((p.values for p in own), default=0)] for own in by_unit], float)
        return allocated(chain.state.value_bytes * values)

    one_by_one = np.minimum(largest(job.chain.owned), sizes.copy)
    cast = np.where(shards > 1, allocated(sizes.gather_buffer / shards), one_by_one)
    return {
        "cast": cast * (job.recipe.weight_precision == "fp32" != job.recipe.precision),
        "last_gradient": largest(map(_may_be_last, job.chain.owned)) * (sizes.reduce_buffer > 0),
    }


def _may_be_last(parameters: Sequence[Parameter]) -> list[Parameter]:
    """FSDP2's loop over a message's gradients leaves a reference to the last. A graph does not say
    in which order its modules were registered, but a layer lists its parameters in that order."""
    trained = [p for p in parameters if p.trainable]
    followed = {
        first.name
        for first, second in pairwise(trained)
        if second.name == first.name.removesuffix("weight") + "bias"
    }
    return [p for p in trained if p.name not in followed]


def compute_seconds(tables: Tables) -> float:
    """A step with no traffic, and each unit at its fastest."""
    each_s = np.asarray(tables.passes)[..., : _BACKWARD + 1].sum(axis=-1)
    return float(tables.micro_batches * each_s.min(axis=(1, 2)).sum())


def state_tables(chain: Chain) -> StateTables:
    job, units, sizes = chain.account.job, chain.units, footprints(chain)
    # Experts have collectives of their own.
    has_experts = any(group.routed for unit in units for group in unit.groups)
    apart = (
        [footprints(chain, routed=routed) for routed in (False, True)] if has_experts else [sizes]
    )
    spans, rows = _distinct_messages(units)
    seconds = [_message_seconds(chain, Footprint(*_sums(part, spans))) for part in apart]
    times = {name: sum(part[name] for part in seconds) for name in seconds[0]}
    host, away = Host.of(job.hardware, job.size.gpus), _offloaded(chain)
    for name, copy_s in Offloaded(*_sums(away, spans)).seconds(host).items():
        times[name] = times.get(name, 0) + copy_s
    alone = {name: np.asarray(value)[rows[:, 0]] for name, value in times.items()}

    late = ("late_reduce", "late_copy", "late_gather")
    update_s = alone["optimizer"] + sum(alone.get(name, 0) for name in late)
    update_s[0] += job.constants.step_overhead_ms * 1e-3
    weights = Weights(
        state=sizes.weights + sizes.gradients + sizes.optimizer_state,
        gather_buffer=sizes.gather_buffer,
        copy=sizes.copy,
        gradient=sizes.whole_gradient,
        reduce_buffer=sizes.reduce_buffer,
        reduced=sizes.reduced,
        merged=sizes.merged,
        update=sizes.update,
        update_s=update_s,
        **_temporaries(chain, sizes),
    )
    return StateTables(
        weights=np.stack(weights, axis=-1),
        transfers=np.stack([times[name] for name in TRANSFER_FIELDS], axis=-1),
        rows=rows,
        alone=alone,
        whole_gradient=sizes.whole_gradient,
        host_bytes=away.held * host.sharers,
    )


def _offloaded(chain: Chain) -> Offloaded:
    """Each field is [unit, mode]."""
    job, table = chain.account.job, np.zeros((len(Offloaded._fields), len(chain.units), len(Mode)))
    known: dict[int, Offloaded] = {}
    for at, unit in enumerate(chain.units if job.recipe.offloads else ()):
        if id(unit.groups) not in known:
            known[id(unit.groups)] = offloaded_state(job, chain.state, unit.groups, UNSPLIT)
        for field, size in enumerate(known[id(unit.groups)]):
            table[field, at] = size
    return Offloaded(*table)


def _distinct_messages(units: Sequence[Unit]) -> tuple[Counts, Counts]:
    """Each one's first unit and end, and `StateTables.rows`.

    Within a run of equal units, a message costs the same wherever it starts.
    """
    count = len(units)
    runs = np.cumsum([0, *(one.groups is not other.groups for one, other in pairwise(units))])
    first = np.arange(count)[:, None]
    length = np.minimum(np.arange(1, min(count, LONGEST_MESSAGE) + 1), count - first)
    start = np.where(runs[first] == runs[first + length - 1], runs.searchsorted(runs[first]), first)
    keys, rows = np.unique(start * (count + 1) + start + length, return_inverse=True)
    return np.array(np.divmod(keys, count + 1)), rows.reshape(length.shape)


def _sums(sizes: Sequence[Floats], spans: Counts) -> Floats:
    """From [field, unit, mode] to [field, message, mode]."""
    running = np.cumsum(np.pad(sizes, ((0, 0), (1, 0), (0, 0))), axis=1)
    return np.asarray(running[:, spans[1]] - running[:, spans[0]])


def _message_seconds(chain: Chain, summed: Footprint) -> dict[str, Floats]:
    """Each is [message, mode]."""
    times = chain.state.seconds(summed)
    times["gather"] = times["forward_gather"] + times.get("first_gather", 0)
    times["unpack"] = times["forward_unpack"]
    for part in range(1, CUT_PARTS + 1):
        is_whole = part == CUT_PARTS
        share = (
            times if is_whole else chain.state.reduction_seconds(summed.summed * part / CUT_PARTS)
        )
        times[f"reduce {part}"], times[f"sync {part}"] = share["reduce"], share["last_reduce"]
    return times


def _passes(chain: Chain, state: StateTables) -> Floats:
    """[unit, mode, recomputed], paced as `kernels.pipeline.COMPUTE_STEP_FIELDS` says."""
    traffic, overlap_cost = state.alone, chain.account.job.constants.overlap_cost
    device, paced = _paced(chain, chain.units)
    device, by_mode = (np.repeat(each[:, None], len(Mode), axis=1) for each in (device, paced))
    for mode, units in chain.units_in_mode.items():
        device[:, mode], by_mode[:, mode] = _paced(chain, units)

    def drag_s(column: int, beside_s: Floats) -> Floats:
        return overlap_cost * np.minimum(device[..., column], beside_s[..., None])

    fetched_again_s = traffic["fetch"] * (np.arange(len(Mode)) == Mode.REGATHER)
    each_s = traffic["backward_gather"] + fetched_again_s + traffic["reduce"] + traffic["flush"]
    usual_s = drag_s(_BACKWARD, each_s)
    by_mode[..., _BACKWARD] += usual_s
    by_mode[..., _SYNC_DRAG] = drag_s(_BACKWARD, each_s + traffic["last_reduce"]) - usual_s
    by_mode[..., _GATHER_DRAG] = drag_s(_FORWARD, traffic["gather"] + traffic["fetch"])
    by_mode[..., _BACKWARD_PEAK] += state.whole_gradient[..., None]
    return by_mode.clip(0)


def _paced(chain: Chain, units: Sequence[Unit]) -> tuple[Floats, Floats]:
    """[unit, recomputed]: on the device alone, and with the host."""
    works = np.array([(unit.plain, unit.recomputed or unit.plain) for unit in units], float)
    device, host = works[:, :, 0], works[:, :, 1]
    constants, passes = chain.account.job.constants, device.copy()
    for phase in (slice(_FORWARD, _OUTER_BACKWARD), slice(_OUTER_BACKWARD, _BACKWARD + 1)):
        own, launching = device[..., phase], host[..., phase]
        host_leads = (launching.sum(axis=(0, 2)) > own.sum(axis=(0, 2)))[:, None]
        leading, hidden = np.where(host_leads, launching, own), np.where(host_leads, own, launching)
        passes[..., phase] = leading + constants.host_serial * hidden
    # Recomputing can put the host in the lead, but the other units keep their plain times in any
    # plan. What they would gain or lose goes to the recomputed ones, so that the pass adds up.
    if (recomputed := np.array([unit.recomputed is not None for unit in chain.units])).any():
        shift_s = np.diff(passes[~recomputed, :, _OUTER_BACKWARD : _BACKWARD + 1], axis=1).sum()
        passes[recomputed, 1, _BACKWARD] += shift_s / recomputed.sum()
    return device, passes
