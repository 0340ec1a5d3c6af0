"""The array API over the C++ core."""

from shardwright.kernels.engine import Replay, Watermark, simulate, watermark

__all__ = ["Replay", "Watermark", "simulate", "watermark"]
