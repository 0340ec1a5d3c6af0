"""What a plan puts off until a step's last micro-batch."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from shardwright.errors import InputError
from shardwright.planners.sharding import ShardingPlan

_ATTRIBUTE = "_shardwright_accumulation"


class Accumulation:
    def __init__(self, groups: Sequence[Any], plan: ShardingPlan) -> None:
        """`groups` has a wrapped module of each message."""
        self._groups = list(zip(groups, plan.messages, strict=True))
        self._reshards, self._no_sync = plan.reshard_after_backward, plan.job.recipe.no_sync
        # Until its all-reduce, FSDP2 would keep a partial sum on the GPU, offloaded or not.
        self._always_all_reduces = "weights" in plan.job.recipe.offloads

    def attach(self, root: nn.Module) -> None:
        vars(root)[_ATTRIBUTE] = self

    @staticmethod
    def of(root: nn.Module) -> "Accumulation":
        found = getattr(root, _ATTRIBUTE, None)
        if not isinstance(found, Accumulation):
            raise InputError(
                f"{type(root).__name__} runs no sharding plan; pass what apply_sharding returned."
            )
        return found

    def prepare(self, *, is_last: bool) -> None:
        for group, message in self._groups:
            defers = self._no_sync and message.mode != "replicate"
            group.set_requires_gradient_sync(is_last or not defers, recurse=False)
            group.set_requires_all_reduce(is_last or self._always_all_reduces, recurse=False)
            stays = not self._reshards and message.mode != "regather"
            group.set_reshard_after_backward(is_last or not stays, recurse=False)
