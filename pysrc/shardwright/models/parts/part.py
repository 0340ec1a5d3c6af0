"""What every part says of itself."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeAlias

from pydantic import Field, model_validator

from shardwright.errors import InputError
from shardwright.files.checked import Checked
from shardwright.models.parts.ops import Branch, Kernels, Ops
from shardwright.models.parts.sizes import TP, Size, as_size
from shardwright.models.storage import Storage

Width = Annotated[int, Field(ge=1, le=1 << 24)]
WidthOrZero = Annotated[int, Field(ge=0, le=1 << 24)]

Matrices: TypeAlias = tuple[tuple[int, float], ...]
"""The rows of each, and the values in a row."""


class Parameters(NamedTuple):
    """Parameter counts, by how parallelism divides them."""

    split: int
    """Divided among tensor-parallel ranks."""
    replicated: int
    """Whole on each of them: norms, routers, biases added after a reduction."""
    routed: int = 0
    """Routed experts, divided among expert-parallel ranks."""


class ParameterGroup(NamedTuple):
    """Parameters that are stored, trained and sharded alike."""

    size: Size
    """Values on one GPU, before data-parallel sharding."""
    multiplied: Size = as_size(0)
    """In one weight of each shape that a matrix product reads."""
    quantised: bool = False
    """Its products run in the recipe's precision, even below 16 bits."""
    trainable: bool = True
    routed: bool = False
    """It is shared by the ranks that hold the same experts."""
    tied: bool = False
    """It is the embedding's table again, so only another pipeline stage holds it."""
    shapes: tuple[tuple[int, int], ...] = ()
    """Each tensor's rows and values, where they are known."""
    storage: Storage | None = None
    """Of frozen weights and of adapters. None is the recipe's, for weights that train."""
    matrices: Matrices = ()
    """Its large tensors, where `shapes` is not known. FSDP2 pads their rows."""


class Cuts(NamedTuple):
    """The sizes that parallel degrees must divide. 0 is none."""

    heads: int = 0
    kv_heads: int = 0
    width: int = 0
    """What else tp splits."""
    experts: int = 0
    expert_width: int = 0
    expert_bias: bool = False
    sinks: bool = False
    window: bool = False
    latent: bool = False
    scan_heads: int = 0
    """What tp × cp splits."""
    head_groups: int = 0
    captured: bool = False
    """Nothing says how its ops mix tokens, so it cannot be split along the sequence."""
    no_tp_plan: bool = False


class Part(Checked):
    """A piece of a unit. A subclass gives its dimensions as fields, its parameters and its ops."""

    kinds: ClassVar[dict[str, type["Part"]]] = {}
    """Every subclass, by the name that saved plans know it by."""
    note: ClassVar[str] = ""
    """What every result must say of how it is priced."""
    branch: ClassVar[Branch] = "other"

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        Part.kinds[cls.kind()] = cls

    @classmethod
    def kind(cls) -> str:
        """A part from outside has its module's name too, so that it replaces no other."""
        built_in = cls.__module__.startswith(f"{__package__}.")
        return cls.__name__ if built_in else f"{cls.__module__}.{cls.__qualname__}"

    @model_validator(mode="after")
    def _can_be_a_key(self) -> Self:
        for name in (name for name, value in self if isinstance(value, list | dict | set)):
            raise InputError(f"{name} must not change, so declare it as a tuple.")
        return self

    @property
    @abstractmethod
    def parameters(self) -> Parameters: ...

    @abstractmethod
    def write(self, ops: Ops) -> None:
        """Adds its kernels, its traffic and the tensors that it saves."""

    @property
    def cuts(self) -> Cuts:
        return Cuts()

    @property
    def matrices(self) -> Matrices:
        """As transformers stores them. Any that are left out are taken to divide evenly."""
        return ()

    def groups(self, kernels: Kernels) -> Iterator[ParameterGroup]:
        count = self.parameters.split / TP + self.parameters.replicated
        yield ParameterGroup(count, multiplied=count, quantised=True, matrices=self.matrices)

    def flops(self, tokens: Any, encoder_tokens: Any) -> Any:
        """For one sample."""
        return tokens * self.flops_per_token(tokens)

    def flops_per_token(self, seq_len: Any) -> Any:
        """Of the forward pass's matrix products."""
        return 2.0 * (self.parameters.split + self.parameters.replicated)
