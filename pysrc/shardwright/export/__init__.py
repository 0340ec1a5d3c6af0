"""Saved plans: open them, compare them, and write them for other tools."""

from shardwright.export.loading import Plan, as_plan, load_plan

__all__ = ["Plan", "as_plan", "load_plan"]
