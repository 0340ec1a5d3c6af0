"""Captures, profiles and shards PyTorch models. PyTorch is imported only when it is needed."""

from shardwright.pytorch.sources import from_torch, resolve_graph

__all__ = ["from_torch", "resolve_graph"]
