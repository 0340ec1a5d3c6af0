"""A layer graph as a chain of units."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from shardwright.errors import InputError
from shardwright.models.graph.graph import LayerGraph, Precision
from shardwright.models.graph.layer import Parameter
from shardwright.models.parts import ParameterGroup
from shardwright.models.parts.sizes import as_size

if TYPE_CHECKING:
    from shardwright.models.graph.liveness import Liveness
    from shardwright.models.graph.modules import ModuleTree, Span


class FoldedGraph:
    """The root, then each block and each layer outside a block. It reads as a `Model` does."""

    tied_embeddings = False

    def __init__(self, graph: LayerGraph, wrap: Sequence[str] = ()) -> None:
        self.graph, self._wrap = graph, wrap

    @cached_property
    def tree(self) -> "ModuleTree":
        from shardwright.models.graph.modules import ModuleTree

        return ModuleTree(self.graph)

    @cached_property
    def spans(self) -> list["Span"]:
        return self.tree.spans(self._wrap)

    @cached_property
    def owned(self) -> list[list[Parameter]]:
        """Each span's parameters. The root owns those of every layer outside a unit."""
        layers, spans = self.graph.layers, self.spans
        loose = [at for span in spans for at in span.outer if at < len(layers)]
        owned = [loose, *(span.inner for span in spans[1:])]
        return [[p for at in own for p in layers[at].parameters] for own in owned]

    @cached_property
    def groups(self) -> list[tuple[ParameterGroup, ...]]:
        return list(map(groups_of, self.owned))

    @cached_property
    def can_join(self) -> list[bool]:
        """For each span, whether it may share a message with the one before.

        A message's backward pass is announced by the gradient of its last output.
        """
        needs_gradient = self.graph.needs_gradient
        return [at > 1 and needs_gradient[span.inner[-1]] for at, span in enumerate(self.spans)]

    @cached_property
    def without_backward(self) -> set[str]:
        """The units that no gradient reaches, such as a frozen embedding."""
        needs_gradient = self.graph.needs_gradient
        return {s.name for s in self.spans[1:] if not any(needs_gradient[at] for at in s.inner)}

    def liveness(
        self, batch: int, precision: Precision, *, recompute: bool, wrapped: bool = True
    ) -> "Liveness":
        from shardwright.models.graph.liveness import Liveness

        spans = [s.inner for s in self.spans if recompute and self.tree.can_recompute(s.inner)]
        return Liveness(self.tree, batch, precision, spans, self.spans if wrapped else ())

    @property
    def layers(self) -> int:
        return max(len(self.spans) - 1, 1)

    @property
    def layer_unit(self) -> tuple[int, ...]:
        return tuple(range(2, 2 + self.layers))

    @property
    def copies(self) -> tuple[int, ...]:
        return (1,) * (2 + self.layers)

    @property
    def parameters(self) -> int:
        return self.graph.parameter_count

    def forward_flops_per_token(self, seq_len: Any) -> Any:
        """A sample counts as one token."""
        return self.graph.flops

    def cuts(self, name: str) -> list[int]:
        return []

    def check_trainable(self) -> None:
        if not any(self.graph.needs_gradient):
            raise InputError(f"{self.graph.name} has no trainable parameters, so nothing to shard.")


@dataclass(frozen=True)
class _Identity:
    """Hashing a graph's layers would take as long as folding them."""

    address: int
    graph: LayerGraph = field(compare=False)


def folded(graph: LayerGraph) -> FoldedGraph:
    """By its own blocks. Jobs of one graph share this, and so what is worked out from it."""
    return _folded(_Identity(id(graph), graph))


@lru_cache(maxsize=16)
def _folded(key: _Identity) -> FoldedGraph:
    return FoldedGraph(key.graph)


def groups_of(parameters: Iterable[Parameter]) -> tuple[ParameterGroup, ...]:
    shapes: dict[bool, list[tuple[int, int]]] = {}
    for parameter in parameters:
        rows = parameter.shape[0] if parameter.shape else 1
        shapes.setdefault(parameter.trainable, []).append((rows, parameter.values))
    return tuple(
        ParameterGroup(as_size(sum(n for _, n in own)), trainable=trainable, shapes=tuple(own))
        for trainable, own in shapes.items()
    )
