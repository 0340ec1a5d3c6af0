"""How high a block in plain PyTorch ops rises, as its passes go through its parts in turn."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwright.costs.ops import Numbers
from shardwright.models.parts import Kernels, Norm, Part
from shardwright.models.parts.norm import norm_bytes

_STREAMS_AT_EXIT = 5
"""The input, the sum after the first branch, the second's input and output, and their sum."""
_STREAMS_BESIDE_A_BRANCH = 3


class Peaks(NamedTuple):
    """Bytes, with all that the block has saved by then."""

    forward: Numbers
    checkpointed_forward: Numbers
    backward: Numbers
    """Less the weights' gradients that are yet to be written, and the output's gradient."""


def block_peaks(
    parts: Sequence[tuple[Part, Mapping[str, Any]]],
    kernels: Kernels,
    values: Numbers,
    writes_gradients: Numbers,
) -> Peaks:
    """`parts` come with their own totals. `values` are those of the residual stream.

    No op holds more in the forward pass than in the backward, which so bounds both.
    """
    stream = values * kernels.value_bytes
    saved: Numbers = 0.0
    unwritten: Numbers = 0.0
    trailing: Numbers = 0.0
    forward, alone, backward = [], [], []
    for at, (part, totals) in enumerate(parts, start=1):
        working = totals["largest_working"]
        if isinstance(part, Norm) and part.count:
            each = norm_bytes(part.form, kernels)
            working = values * (each.backward - each.saved)
            # A norm that follows its branch has saved no output for the next product.
            trailing = (working + stream) * (part.count == 2 or part.place == "after")
        # Behind the last branch, the stream has a second gradient.
        residual = stream * (at < len(parts))
        # A part's last product writes all its gradients, while it holds that of its output twice.
        backward.append(saved + 2 * totals["largest_output"] + residual - unwritten)
        saved = saved + totals["saved"]
        forward.append(saved + working)
        alone.append(totals["saved"] + working)
        unwritten = unwritten + totals["gradient"] * writes_gradients
        first = totals["largest_gradient"] * writes_gradients
        backward.append(saved + working + residual - unwritten + first)
    forward.append(saved + np.maximum(_STREAMS_AT_EXIT * stream, trailing))
    backward.append(saved + trailing - unwritten)
    passing = _highest(alone) + _STREAMS_BESIDE_A_BRANCH * stream
    return Peaks(_highest(forward), passing, _highest(backward))


def _highest(levels: Sequence[Numbers]) -> Numbers:
    return np.max(np.broadcast_arrays(*levels), axis=0)
