"""What a forward pass assigns to its modules' attributes. An exported pass assigns nothing."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class Attributes:
    """As they are now, to compare with later. Each goes by its dotted name."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._leaves = {name: tree_leaves(value) for name, value in _attributes(module)}

    def new_tensors(self) -> list[tuple[str, torch.Tensor]]:
        return [
            (name, leaf)
            for name, value in _attributes(self._module)
            for leaf in tree_leaves(value)
            if torch.is_tensor(leaf) and all(leaf is not old for old in self._leaves.get(name, ()))
        ]

    def replaced_tensors(self) -> list[torch.Tensor]:
        now = {id(leaf) for _, value in _attributes(self._module) for leaf in tree_leaves(value)}
        before = (leaf for leaves in self._leaves.values() for leaf in leaves)
        return [leaf for leaf in before if torch.is_tensor(leaf) and id(leaf) not in now]

    def remove_new(self) -> None:
        """Export puts the others back by itself."""
        for name in dict(_attributes(self._module)).keys() - self._leaves.keys():
            delattr(*place_of(self._module, name))

    def new_values(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in _attributes(self._module)
            if is_plain(value) and repr([value]) != repr(self._leaves.get(name))
        }


def is_plain(value: object) -> bool:
    return isinstance(value, int | float | str)


def assign(module: nn.Module, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(*place_of(module, name), value)


def place_of(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The submodule that a dotted name leads to, and the name within it."""
    path, _, attribute = name.rpartition(".")
    return module.get_submodule(path), attribute


def _attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, part in module.named_modules():
        for name, value in (vars(part) | part._buffers).items():
            if name not in _OF_EVERY_MODULE:
                yield f"{path}.{name}".removeprefix("."), value
