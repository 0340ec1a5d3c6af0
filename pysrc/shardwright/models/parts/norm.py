"""What surrounds each half of a block."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from shardwright.models.parts.ops import FP32_BYTES, MASK_BYTES, Kernels, Ops
from shardwright.models.parts.part import Parameters, Part, Width
from shardwright.models.parts.sizes import Amount, Size

NormForm: TypeAlias = Literal[
    "rms", "rms_fp32", "rms_unweighted", "layer", "layer_unbiased", "layer_unweighted", "layer_fp32"
]


class _Form(NamedTuple):
    weights: int
    """For each value."""
    one_kernel: bool
    """Even in eager PyTorch."""
    fp32_copies: int = 0
    """What eager PyTorch saves, if that is not what Llama's or GPT-2's norm does."""


FORMS: dict[NormForm, _Form] = {
    "rms": _Form(1, False),
    "rms_fp32": _Form(1, False, 2),  # weighted before the cast back, as in Gemma
    "rms_unweighted": _Form(0, False, 1),
    "layer": _Form(2, True),
    "layer_unbiased": _Form(1, True),
    "layer_unweighted": _Form(0, True, 1),  # OLMo's, in fp32
    "layer_fp32": _Form(1, False, 3),  # Cohere's: no bias, and written out op by op
}
_RMS_BACKWARD_BYTES = 6 * FP32_BYTES
"""The input, its gradient through the scaling, and four steps of that through the square."""


def write_norm(ops: Ops, module: str, values: Amount, form: NormForm) -> None:
    weights, one_kernel, copies = FORMS[form]
    ops.norm(module, values, rms=not one_kernel)
    if copies and ops.kernels.plain_norms:
        frozen = not ops.trains(module) and not one_kernel
        usual: Amount = ops.value_bytes * (not frozen) + FP32_BYTES * (not one_kernel)
        usual += ops.kernels.stream_widening * (module != "qkv" and not frozen)
        copies -= frozen * weights
        ops.count("saved", module, values * (copies * FP32_BYTES - usual))


class NormBytes(NamedTuple):
    """For each value. The peaks include what is saved."""

    saved: float
    forward: float
    backward: float


def norm_bytes(form: NormForm, kernels: Kernels) -> NormBytes:
    width, (_, one_kernel, copies) = kernels.value_bytes, FORMS[form]
    if not kernels.plain_norms or (one_kernel and not copies):
        return NormBytes(2 * width, 2 * width, 3 * width)
    saved = copies * FP32_BYTES or FP32_BYTES + width
    return NormBytes(saved + width, saved + FP32_BYTES + 2 * width, _RMS_BACKWARD_BYTES)


def save_statistics(ops: Ops, module: str, rows: Amount, width: int, form: NormForm) -> None:
    """Eager PyTorch keeps each row's scale, a layer norm's mean, and Gemma's 1 + weight."""
    if ops.kernels.plain_norms:
        values = rows * (1 + form.startswith("layer")) + width * (form == "rms_fp32")
        ops.save(module, values, FP32_BYTES)


class Norm(Part):
    """The norms of one residual branch, with its dropout and its addition."""

    hidden: Width
    module: str = "norm"
    form: NormForm = "rms"
    count: Literal[0, 1, 2] = 1
    """With 0, the branch reads the other one's norm. With 2, a second norm follows it."""
    dropout: bool = False
    place: Literal["before", "after", "beside"] = "before"
    """A lone norm may follow its branch, or stand beside the other branch's, on the same input."""

    @property
    def parameters(self) -> Parameters:
        return Parameters(0, self.count * self.hidden * FORMS[self.form].weights)

    def write(self, ops: Ops) -> None:
        values = ops.own_tokens * self.hidden
        # Beside another, it saves its output but not its input.
        outputs = values * (self.count > 0 and self.place != "beside")
        # Megatron's norm is part of the next linear layer, unless several layers read it.
        apart = ops.branch in ("latent_attention", "experts")
        apart |= not ops.kernels.transformer_engine
        name = "layernorm" if apart else "mlp" if ops.branch == "mlp" else ""
        with ops.checkpoint(name, inputs=values * self.count):
            for _ in range(self.count):
                write_norm(ops, self.module, values, self.form)
                save_statistics(ops, self.module, ops.own_tokens, self.hidden, self.form)
            (ops.save_input if apart else ops.save_operand)(self.module, outputs)
            # A product that hides its gather keeps only its own share.
            plainly = 1 - Size.of(np.sign, Size.axis("tp_overlap"))
            gathers = self.count > 0 and self.place != "beside" and ops.branch != "experts"
            ops.save_gathered(self.module, self.hidden, plainly * gathers)
        ops.elementwise(self.module, 3 * values, 3 * values)  # the residual add
        if self.dropout:
            ops.elementwise(self.module, 0.5 * values, 2.5 * values)
            ops.save(self.module, values, MASK_BYTES)
