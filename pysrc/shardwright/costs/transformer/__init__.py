"""What a transformer's embedding, blocks and head cost one GPU, for many settings at once."""

from shardwright.costs.transformer.setting import RECOMPUTE, BlockSetting, Kernels, Recompute
from shardwright.costs.transformer.units import UnitCost, price_units

__all__ = ["RECOMPUTE", "BlockSetting", "Kernels", "Recompute", "UnitCost", "price_units"]
