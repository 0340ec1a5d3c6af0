"""A plan's decisions as FSDP2 calls."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from shardwright.errors import InputError
from shardwright.job.settings import Recipe
from shardwright.models.graph.folding import FoldedGraph
from shardwright.planners.sharding import Message, ShardingPlan
from shardwright.pytorch.fsdp import forwards
from shardwright.pytorch.fsdp.accumulation import Accumulation
from shardwright.pytorch.fsdp.meshes import Meshes
from shardwright.pytorch.fsdp.storage import check_storage, frozen_units, store_as_priced
from shardwright.pytorch.fsdp.units import find_units
from shardwright.pytorch.ranks import check_ranks


def wrap(
    root: nn.Module, plan: ShardingPlan, mixed_dtype: torch.dtype | None, device_type: str | None
) -> None:
    if any(isinstance(module, FSDPModule) for module in root.modules()):
        raise InputError("the module is already sharded; apply the plan to a fresh one.")
    units, recipe = find_units(root, plan), plan.job.recipe
    frozen = frozen_units(root, plan, units)
    check_storage(root, plan, frozen)
    check_ranks(plan.gpus)
    _check_attention(root, plan)

    meshes, policy = Meshes(device_type, plan.shard_group), precision_policy(recipe, mixed_dtype)
    store_as_priced(root, recipe, frozen, policy.param_dtype)
    if policy.param_dtype is not None:
        forwards.keep_norms_in_fp32(root)
    offload = OffloadPolicy()
    if "weights" in recipe.offloads:
        offload = CPUOffloadPolicy(pin_memory=meshes.device.type != "cpu")

    taken: set[tuple[nn.Module, str]] = set()
    meshes.replicate([place for place in _places(root) if getattr(*place).dim() == 0])
    scalars = {parameter for parameter in root.parameters() if parameter.dim() == 0}
    anchors = forwards.Anchors(root, meshes.device)
    # The root takes the parameters that are left, so it comes last.
    for message in reversed(plan.messages):
        modules, managed = [units[name] for name in message.units], []
        for name, unit in zip(message.units, modules, strict=True):
            taken.update(own := [place for place in _places(unit) if place not in taken])
            managed += [place for place in own if getattr(*place).dim()]
            if unmanaged := [place for place in own if not getattr(*place).dim()]:
                forwards.unwrap_scalars(unit, unmanaged, policy.param_dtype)
            if name in message.recompute:
                forwards.recompute(unit)
        fully_shard(
            modules,
            mesh=meshes.replicated if message.mode == "replicate" else meshes.sharded,
            reshard_after_forward=message.mode == "regather",
            mp_policy=policy,
            offload_policy=offload,
            ignored_params=scalars,
        )
        if message.mode == "replicate":
            meshes.replicate(managed)
        if modules[0] is not root:
            anchors.add(modules)
        if len(modules) > 1:
            forwards.renew_passed_inputs(modules[-1])
            _keep_together(modules)
    for module in root.modules():
        if module is not root and any(isinstance(part, FSDPModule) for part in module.modules()):
            forwards.give_own_inputs(module)
    meshes.make_replicas_equal(root.parameters())
    groups = [units[message.units[0]] for message in plan.messages]
    _set_timing(groups, plan)
    Accumulation(groups, plan).attach(root)


def precision_policy(
    recipe: Recipe, mixed_dtype: torch.dtype | None = None
) -> MixedPrecisionPolicy:
    if recipe.precision == "fp32":
        return MixedPrecisionPolicy()
    half = mixed_dtype or (torch.float16 if recipe.precision == "fp16" else torch.bfloat16)
    wide_gradients = recipe.gradient_precision == "fp32"
    return MixedPrecisionPolicy(half, reduce_dtype=torch.float32 if wide_gradients else half)


def _check_attention(root: nn.Module, plan: ShardingPlan) -> None:
    implementation = getattr(getattr(root, "config", None), "_attn_implementation", None)
    priced, run = plan.job.recipe.attention, plan.job.attention_under(implementation)
    if run != priced:
        warnings.warn(
            f"The plan prices {priced} attention, but with attn_implementation={implementation!r} "
            f"this model keeps more, and may pass the cap. Plan again with attention {run}.",
            stacklevel=4,
        )


def _places(module: nn.Module) -> list[tuple[nn.Module, str]]:
    """Each module and name under which a parameter is held."""
    return [
        (part, name)
        for part in module.modules()
        for name, _ in part.named_parameters(recurse=False, remove_duplicate=False)
    ]


def _keep_together(modules: Sequence[Any]) -> None:
    """`FSDPMemTracker` hooks each module anew, and for good, as if it were a group by itself. Each
    would then free the whole message, and the next would gather it again."""
    state = modules[0]._get_fsdp_state()
    after_forward = state._post_forward

    def after_last(module: nn.Module, inputs: Any, output: Any) -> Any:
        return output if module in modules[:-1] else after_forward(module, inputs, output)

    state._post_forward = after_last


def _set_timing(groups: Sequence[Any], plan: ShardingPlan) -> None:
    """`groups` has a wrapped module of each message."""
    messages: Sequence[Message] = plan.messages
    chain = plan.job.chain
    # Nothing would unpack such a message's gather, and its buffer would stay until backward ends.
    idle = chain.without_backward if isinstance(chain, FoldedGraph) else set()
    for at, group in enumerate(groups):
        later = range(at + 1, len(groups))
        forward = [groups[m] for m in later if messages[m].forward_prefetch == m - at]
        earlier = [m for m in reversed(range(at)) if not idle.issuperset(messages[m].units)]
        backward = [groups[m] for m in earlier if messages[m].backward_prefetch == at - m]
        group.set_modules_to_forward_prefetch(forward)
        # An empty list would bring back FSDP2's own guess. Prefetching oneself does nothing.
        group.set_modules_to_backward_prefetch(backward or [group])
    if hasattr(groups[0], "set_reduce_scatter_max_input_buffers"):
        groups[0].set_reduce_scatter_max_input_buffers(plan.reduce_buffers)
    elif plan.reduce_buffers > 1:
        warnings.warn(
            f"The plan keeps {plan.reduce_buffers} reductions in flight, but PyTorch "
            f"{torch.__version__} keeps one, so steps may be slower. 2.13 follows the plan.",
            stacklevel=4,
        )
