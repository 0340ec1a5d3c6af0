"""The array API over the C++ core."""

from shardwright.kernels.branches import BranchSchedule, schedule_branches
from shardwright.kernels.chain import ChainSolution, solve_chain
from shardwright.kernels.engine import Replay, Watermark, simulate, watermark

__all__ = [
    "BranchSchedule",
    "ChainSolution",
    "Replay",
    "Watermark",
    "schedule_branches",
    "simulate",
    "solve_chain",
    "watermark",
]
