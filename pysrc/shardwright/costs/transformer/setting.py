"""All that a block's cost depends on, besides the model and the hardware."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias, get_args

import numpy as np

from shardwright.costs.ops import Dtype, Numbers

Recompute: TypeAlias = Literal["none", "selective", "selective_op", "full"]
RECOMPUTE: tuple[Recompute, ...] = get_args(Recompute)

Attention: TypeAlias = Literal["flash", "unfused"]
Loss: TypeAlias = Literal["plain", "fused", "chunked"]


@dataclass(frozen=True, kw_only=True)
class BlockSetting:
    """Each field is a number, or an array with one entry per setting."""

    seq_len: Numbers
    micro_batch: Numbers
    recompute: Numbers = 0
    """An index into RECOMPUTE."""
    tp: Numbers = 1
    cp: Numbers = 1
    ep: Numbers = 1
    expert_tp: Numbers = 1
    sequence_parallel: Numbers = False
    all_to_all_cp: Numbers = False

    # How many NVLink domains each group spans.
    tp_domains: Numbers = 1
    cp_domains: Numbers = 1
    ep_domains: Numbers = 1
    expert_tp_domains: Numbers = 1

    @cached_property
    def tokens(self) -> Numbers:
        """Tokens that a GPU's matrix products see."""
        return 1.0 * self.micro_batch * self.seq_len / self.cp

    @cached_property
    def own_tokens(self) -> Numbers:
        """Tokens that it holds between them: fewer, with sequence parallelism."""
        return self.tokens / np.where(self.sequence_parallel, self.tp, 1)


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """How the training software computes. The defaults are well-fused bf16 kernels."""

    linear_dtype: Dtype = "bf16"
    attention: Attention = "flash"
    loss: Loss = "plain"
    vocab_multiple: int = 1
    """Each GPU's part of the vocabulary is padded to a multiple of this."""
    routing_imbalance: float = 1.0
    """Tokens at the busiest expert-parallel rank, over the mean."""
    routing_stall_s: float = 0.0
    """Idle time in each pass, while the host reads the token counts and starts the experts."""
    tp_overlap: float = 0.0
    """Share of the tensor-parallel traffic that hides behind the neighbouring product."""
    backward_tp_overlap: float = 0.0
    """The share that hides in backward even without that, behind the weight gradient."""
    overlap_cost: float = 0.0
    """Compute time lost for each second of traffic that runs beside it."""
    elementwise_traffic: float = 1.0
    """Bytes that norms, activations and the like move, over what fused kernels would."""
    score_traffic: float = 1.0
    """The same for the stored scores of unfused attention."""
    loss_traffic_bytes: float = 40.0
    """Bytes that a plain loss moves for each logit, forward and backward together."""
    logit_bytes: float = 12.0
    """Bytes that it holds for each logit at its peak."""
    accumulation_bytes: float = 0.0
    """Bytes moved for each parameter to add a micro-batch's gradient, outside the product."""
