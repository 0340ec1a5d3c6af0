"""What is kept in host memory, and what crosses the link to it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from shardwright.costs.ops import Numbers
from shardwright.costs.state import StatePricer
from shardwright.costs.units import UnitCost
from shardwright.costs.widths import casts_shards, widths_of
from shardwright.hardware.host import Host
from shardwright.job.job import Job
from shardwright.models.parts import ParameterGroup


class Offloaded(NamedTuple):
    """Bytes for one GPU."""

    held: Numbers = 0.0
    fetched: Numbers = 0.0
    """Before each pass."""
    flushed: Numbers = 0.0
    """After each backward pass."""
    exchanged: Numbers = 0.0
    """Around the optimizer's step."""
    updating: Numbers = 0.0
    """What the CPU's optimizer reads and writes."""

    def seconds(self, host: Host) -> dict[str, Numbers]:
        """By the names of `kernels.pipeline.STATE_FIELDS`."""
        return {
            "fetch": self.fetched / host.link_bytes_per_s,
            "flush": self.flushed / host.link_bytes_per_s,
            "late_copy": self.exchanged / host.link_bytes_per_s,
            "optimizer": self.updating / host.update_bytes_per_s,
        }


class Refusal(NamedTuple):
    rule: str
    fix: str
    alone_too: bool
    """It also holds on one GPU."""


def least_zero_stage(job: Job) -> int:
    """Only shards can leave the GPU."""
    offloads = job.recipe.offloads
    if "weights" in offloads:
        return 3
    return 1 if "optimizer" in offloads and not casts_shards(job) else 0


def offload_refusals(job: Job) -> Iterator[Refusal]:
    """What the job's framework cannot offload."""
    offloads, offloadable = job.recipe.offloads, job.framework.rules.offloadable
    # FSDP's offload of weights takes their gradients and optimizer along.
    apart = offloads - {"optimizer"} if "weights" in offloads and casts_shards(job) else offloads
    if not apart <= set(offloadable):
        offered = " and ".join(offloadable) or "nothing"
        yield Refusal(
            f"{job.framework.title} has no offload {job.recipe.offload}; by itself it offloads "
            f"{offered}",
            "Change offload, or use another framework",
            alone_too=True,
        )
    if "optimizer" in apart and casts_shards(job):
        yield Refusal(
            f"offload is {job.recipe.offload!r}, but FSDP and DDP cannot leave the weights on the "
            "GPU and step them on the host",
            "Use offload weights+optimizer, or a framework on DeepSpeed",
            alone_too=False,
        )


def offloaded_state(
    job: Job, pricer: StatePricer, groups: Iterable[ParameterGroup], axes: Mapping[str, Any]
) -> Offloaded:
    each = [_of_group(job, pricer, group, axes) for group in groups]
    return Offloaded(*map(sum, zip(*each, strict=True)))


def offloaded_shares(job: Job) -> list[float]:
    """For each unit, the share of its copies whose activations go to the host.

    Transformer Engine spreads the copies of the first layers over the whole pass, so each block
    is priced as if it sent that share of its own.
    """
    chain, recipe = job.chain, job.recipe
    if "activations" not in recipe.offloads and not recipe.offload_layers:
        return [0.0] * len(chain.copies)
    first = chain.layer_unit[: None if "activations" in recipe.offloads else recipe.offload_layers]
    return [first.count(unit) / max(copies, 1) for unit, copies in enumerate(chain.copies)]


def offloaded_activations(cost: UnitCost, host: Host, share: float) -> dict[str, Numbers]:
    """A block's `COMPUTE_FIELDS` that change. Its neighbour's tensors are in flight beside it."""
    sent = share * cost.activations
    return {
        "offload": sent / host.link_bytes_per_s,
        "activations": cost.activations - sent,
        "forward_working": cost.forward_working + 2 * sent,
        "working": cost.working + 2 * sent,
    }


def _of_group(
    job: Job, pricer: StatePricer, group: ParameterGroup, axes: Mapping[str, Any]
) -> Offloaded:
    widths, offloads = widths_of(job, group), job.recipe.offloads
    fetched = widths.shard * ("weights" in offloads)
    if not (widths.gradient and pricer.updates_on_host):
        # Pages leave in one direction while others arrive in the other.
        paged = widths.optimizer.moments * ("paged_optimizer" in offloads)
        each = Offloaded(held=fetched + paged, fetched=fetched, exchanged=paged)
    else:
        flushes, updated = pricer.flushes_gradients, widths.updated or widths.shard
        gradient = widths.gradient if pricer.casts else updated
        state = updated + widths.optimizer.moments
        # Beside a master copy lie the 16-bit shard, and the sums of 16-bit gradients.
        beside = (fetched + flushes * widths.gradient * (widths.gradient < gradient)) * (
            widths.master > 0
        )
        each = Offloaded(
            held=state + gradient + beside,
            fetched=fetched,
            flushed=flushes * gradient,
            exchanged=~flushes * gradient + widths.shard - fetched,
            updating=2 * state + gradient + widths.sent + widths.optimizer.unfused_traffic,
        )
    values = group.size.at(axes) / pricer.sharing.shards
    return Offloaded(*(values * size for size in each))
