"""Sets a plan up on a PyTorch model."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from shardwright.errors import InputError
from shardwright.files.text import PathLike
from shardwright.planners import burst, sharding
from shardwright.planners.burst import BurstPlan
from shardwright.planners.sharding import ShardingPlan
from shardwright.plans.saved import read_plan
from shardwright.pytorch.extra import require_torch

if TYPE_CHECKING:
    import torch

Module = TypeVar("Module", bound="torch.nn.Module")
Item = TypeVar("Item")


def apply_sharding(
    module: Module,
    plan: ShardingPlan | PathLike,
    *,
    mixed_dtype: "torch.dtype | None" = None,
    device_type: str | None = None,
) -> Module:
    """Wrap `module` in place with FSDP2, prefetching, checkpointing and offload, as `plan` says.

    Call it on every rank of the default process group, before making the optimizer. A mixed plan
    computes in `mixed_dtype`, bfloat16 by default. `device_type` is by default the machine's
    accelerator. If the plan does not suit the module, it raises `InputError` and changes nothing.
    """
    require_torch("Applying a plan")
    from shardwright.pytorch.fsdp.wrapping import wrap

    if isinstance(plan, BurstPlan):
        raise InputError("this is a burst plan; give it to apply_burst.")
    if not isinstance(plan, ShardingPlan):
        plan = sharding.plan_from_saved(read_plan(plan, "sharding"), work_cap=0)
    if delayed := [message for message in plan.messages if message.reduce_delay]:
        raise InputError(
            f"the plan delays the reduction of {delayed[0].units[0]!r}, which FSDP2 cannot do. "
            "Plan again without --any-runtime, or set each reduce_delay to 0."
        )
    wrap(module, plan, mixed_dtype, device_type)
    return module


def accumulate(module: "torch.nn.Module", micro_batches: Iterable[Item]) -> Iterator[Item]:
    """Yield one step's `micro_batches`, and put off until the last one what the plan puts off.

    That is the all-reduce between replicas and, if the plan says so, freeing the gathered weights.
    `module` comes from `apply_sharding`. A plain loop gives the same gradients, more slowly.
    """
    require_torch("Accumulating gradients")
    from shardwright.pytorch.fsdp.accumulation import Accumulation

    accumulation, pending = Accumulation.of(module), list(micro_batches)
    try:
        for at, micro_batch in enumerate(pending, start=1):
            accumulation.prepare(is_last=at == len(pending))
            yield micro_batch
    finally:
        accumulation.prepare(is_last=True)


def clip_grad_norm_(
    parameters: "torch.nn.Module | torch.Tensor | Iterable[torch.Tensor]",
    max_norm: float,
    norm_type: float = 2.0,
) -> "torch.Tensor":
    """Clip gradients in place as one process would, under a sharding plan or a burst plan.

    Every rank must call it. It returns the norm before clipping, as a plain tensor.
    """
    require_torch("Clipping gradients")
    import torch

    from shardwright.pytorch.clipping import clip

    if not float(norm_type) > 0 or not max_norm >= 0:
        raise InputError(
            f"max_norm is {max_norm} and norm_type is {norm_type}; give a max_norm of at least 0 "
            "and a positive norm_type, such as 2 or inf."
        )
    if isinstance(parameters, torch.nn.Module):
        parameters = parameters.parameters()
    listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    return clip(listed, float(max_norm), float(norm_type))


def apply_burst(
    module: Module, plan: BurstPlan | PathLike, *, batch_axis: int | None = None
) -> Module:
    """Make `module`, in place, run each of its layers on the ranks that `plan` gives it.

    Call it on every rank of the default process group, with the module on its device. Every rank
    then passes the whole batch, gets the whole output and computes the same loss. After backward,
    the ranks that run a layer have its full gradient, and the others have none. `state_dict()`
    collects the weights, so every rank must call it. `batch_axis` is as for `from_torch`.
    """
    require_torch("Applying a plan")
    from shardwright.pytorch.burst.runner import install

    if isinstance(plan, ShardingPlan):
        raise InputError("this is a sharding plan; give it to apply_sharding.")
    if not isinstance(plan, BurstPlan):
        plan = burst.plan_from_saved(read_plan(plan, "burst"))
    install(module, plan, batch_axis)
    return module
