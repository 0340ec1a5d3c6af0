"""Feed-forward layers, dense or as routed experts."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from shardwright.errors import InputError
from shardwright.models.parts.dispatch import Routed, buffered_tokens, write_dispatch, write_waiting
from shardwright.models.parts.ops import FP32_BYTES, INDEX_BYTES, Branch, Kernels, Ops, Targets
from shardwright.models.parts.part import (
    Cuts,
    Matrices,
    ParameterGroup,
    Parameters,
    Part,
    Width,
    WidthOrZero,
)
from shardwright.models.parts.sizes import EP, EXPERT_TP, TP, Amount, Size, is_split

ActivationTensors = Annotated[float, Field(ge=-1, le=16)]


class Mlp(Part):
    """Beside `RoutedExperts`, it is the shared expert."""

    branch: ClassVar[Branch] = "mlp"

    hidden: Width
    ffn: Width
    """The width of one matrix."""
    gated: bool = True
    bias: bool = False
    activation_tensors: ActivationTensors = 0
    """How many more tensors its activation saves in eager PyTorch than SiLU does."""
    squared: bool = False
    """Its activation ends in a square, whose backward pass has three temporaries."""
    scalars: WidthOrZero = 0
    """Parameters outside the products, such as a learned activation's or a router's offsets."""
    fused_gate: bool = False
    """Gate and up are one module, so they share an adapter."""

    @property
    def parameters(self) -> Parameters:
        inputs = 1 + self.gated
        matrices = (inputs + 1) * self.hidden * self.ffn
        whole = self.bias * self.hidden + self.scalars
        return Parameters(matrices + self.bias * inputs * self.ffn, whole)

    @property
    def cuts(self) -> Cuts:
        return Cuts(width=self.ffn)

    @property
    def matrices(self) -> Matrices:
        first = [2 * self.ffn] if self.fused_gate else [self.ffn] * (1 + self.gated)
        return (*((rows, self.hidden) for rows in first), (self.hidden, self.ffn))

    def write(self, ops: Ops) -> None:
        shared = ops.branch == "experts"
        with ops.checkpoint("moe" * shared), ops.checkpoint("shared_experts" if shared else "mlp"):
            products = self._feed_forward(ops, "shared" if shared else "mlp", ops.tokens, TP, 1)
            ops.tensor_exchange(self.hidden, products)

    def _feed_forward(self, ops: Ops, name: str, rows: Size, tp: Size, count: Amount) -> list[int]:
        width, inputs = self.ffn / tp, 1 + self.gated
        inner, activation, products = count * rows * width, f"{name}_activation", []
        plain = ops.kernels.plain_ops
        apart = self.gated and plain
        for outputs, targets in self._first_products(ops, name, width):
            products += ops.linear(
                f"{name}_up", rows, self.hidden, outputs, count=count, targets=targets
            )
        ops.save(activation, inputs * inner)
        with ops.checkpoint("moe_act" if name == "experts" else ""):
            if apart and not ops.kernels.triton:  # the activated gate is a tensor of its own
                ops.elementwise(activation, 5 * inner, 7.5 * inner, launches=2)
            elif not (name == "experts" and ops.kernels.fused_grouped_mlp):
                ops.elementwise(activation, (inputs + 1) * inner, (2 * inputs + 1) * inner)
            ops.save(activation, (apart + self.activation_tensors * plain) * inner)
            # Megatron weights an expert's activation by the router, in one kernel only if gated.
            weighted_apart = name == "experts" and ops.kernels.transformer_engine and not self.gated
            ops.save(activation, inner * (weighted_apart and not ops.kernels.fused_grouped_mlp))
            ops.save_operand(activation, inner)
        # The last product's input is freed when its gradient is made, if it was saved at all.
        working = (inputs + (not ops.keeps_input("down"))) * inner / ops.calls(name, count)
        if plain and not self.gated:
            # ReLU's output stays, and an activation of several ops has two gradients at once.
            more = 2 if self.squared else bool(self.activation_tensors)
            working += more * inner / ops.calls(name, count)
        if name == "experts" and plain and ops.kernels.runs_peft:
            working -= 2 * count * rows * self.hidden  # the saved outputs have been freed by then
        ops.needs(working)
        return products + ops.linear(
            f"{name}_down", rows, width, self.hidden, count=count, targets="down"
        )

    def _first_products(self, ops: Ops, name: str, width: Size) -> list[tuple[Size, Targets]]:
        if not self.gated:
            return [(width, "up")]
        shared = self.fused_gate or (name == "experts" and ops.kernels.merges_adapters)
        if shared and ops.kernels.tuning.adapters:
            return [(2 * width, "gate up")]
        if ops.kernels.plain_ops:
            return [(width, "gate"), (width, "up")]
        return [(2 * width, {"gate": width, "up": width})]


class RoutedExperts(Mlp):
    """`count` MLPs and their router. A shared expert is an `Mlp` beside it."""

    branch: ClassVar[Branch] = "experts"

    count: Width
    top_k: Width
    shared_gate: bool = False
    """A learned scalar gate on the shared expert."""
    fp32_router: bool = False
    """Eager PyTorch casts the router's input, and saves the copy."""
    sorted_tokens: bool = True
    """Eager PyTorch sorts them by expert. Llama 4 repeats them, and weights an expert's input."""
    expert_groups: Width = 1
    top_groups: Width = 1
    """A token picks its experts from this many of the groups."""

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        check_top_k(self.top_k, self.count)
        return self

    @property
    def parameters(self) -> Parameters:
        router = self.count * (self.hidden + self.bias) + self.shared_gate * self.hidden
        one = sum(super().parameters) - self.scalars
        return Parameters(0, router + self.scalars, self.count * one)

    @property
    def cuts(self) -> Cuts:
        return Cuts(experts=self.count, expert_width=self.ffn, expert_bias=self.bias)

    @property
    def matrices(self) -> Matrices:
        return ((self.count, self.hidden),)  # the router

    def groups(self, kernels: Kernels) -> Iterator[ParameterGroup]:
        yield from super().groups(kernels)
        one = self.parameters.routed / self.count / EXPERT_TP
        # A grouped kernel reads tensors that have an expert in each row.
        stacked = ((self.count, self.parameters.routed / self.count),) * kernels.grouped_gemm
        yield ParameterGroup(
            self.count / EP * one, multiplied=one, quantised=True, routed=True, matrices=stacked
        )

    def flops_per_token(self, seq_len: Any) -> Any:
        used = self.parameters.routed * self.top_k / self.count
        return super().flops_per_token(seq_len) + 2 * used

    def write(self, ops: Ops) -> None:
        with ops.checkpoint("moe"):
            self._route(ops)

    def _route(self, ops: Ops) -> None:
        hidden, tokens = self.hidden, ops.own_tokens
        ops.linear("router", tokens, hidden, self.count, full_precision=True)
        ops.save("router", (1 if ops.kernels.plain_ops else 2) * tokens * self.count, FP32_BYTES)

        routed = Routed(hidden, self.count, self.top_k, self.expert_groups, self.top_groups)
        first_row, arriving = len(ops.rows), write_dispatch(ops, routed)
        rows = arriving * EXPERT_TP
        ops.save_operand("routing", rows * hidden)
        if ops.kernels.plain_ops:  # unsorting and weighting the outputs each save them
            copies = 1 + self.sorted_tokens
            ops.save("routing", (copies * arriving + self.shared_gate * tokens) * hidden)
            # Each choice has its expert, its token, its place, and its weight twice.
            ops.save("routing", arriving * self.sorted_tokens, 3 * INDEX_BYTES + 2 * FP32_BYTES)
            ops.save("router", tokens, FP32_BYTES)  # the sum of a token's weights
            ops.save("router", self.fp32_router * tokens * hidden, FP32_BYTES)
        for _ in ("dispatched", "combined"):
            ops.count("output", "expert", rows * hidden * ops.value_bytes * is_split(EP))
        ops.needs((2 * rows + buffered_tokens(ops)) * hidden)

        local = self.count / EP
        self._feed_forward(ops, "experts", rows / local, EXPERT_TP, count=local)
        if self.bias and ops.kernels.transformer_engine and not ops.kernels.fused_grouped_mlp:
            # Megatron adds the weighted bias and, for gpt-oss, clamps the gate in plain PyTorch.
            inner = self.gated * self.ffn / EXPERT_TP
            moved = (rows * (6 * hidden + 8 * inner), rows * (10 * hidden + 12 * inner))
            ops.elementwise("experts_activation", *moved, launches=6)
        write_waiting(ops, first_row)


def check_top_k(top_k: int, count: int) -> None:
    if top_k > count:
        raise InputError(f"top_k ({top_k}) must not exceed count ({count}).")
