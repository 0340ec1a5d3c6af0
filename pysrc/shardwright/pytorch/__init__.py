"""Captures, profiles and shards PyTorch models. PyTorch is imported only when it is needed."""

from shardwright.pytorch.profiler import profile_block, profile_collectives, profile_layers
from shardwright.pytorch.sources import from_torch, resolve_graph, taking_factories

__all__ = [
    "from_torch",
    "profile_block",
    "profile_collectives",
    "profile_layers",
    "resolve_graph",
    "taking_factories",
]
