"""Captures, profiles and shards PyTorch models. PyTorch is imported only when it is needed."""

from shardwright.pytorch.sources import resolve_graph

__all__ = ["resolve_graph"]
