"""What an op or a collective costs on given hardware, in seconds."""

from shardwright.costs.collectives import Collective, Links
from shardwright.costs.custom import CostModel
from shardwright.costs.model import Costs
from shardwright.costs.ops import BYTES_PER_VALUE, Dtype

__all__ = ["BYTES_PER_VALUE", "Collective", "CostModel", "Costs", "Dtype", "Links"]
