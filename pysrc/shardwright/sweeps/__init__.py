"""Runs a planner over many points, in parallel, into a table that can be resumed and grown."""

from shardwright.sweeps.result import Sweep
from shardwright.sweeps.run import run_sweep

__all__ = ["Sweep", "run_sweep"]
