"""What each pipeline schedule asks of a layout."""

from typing import Literal, NamedTuple, TypeAlias

from shardwright.kernels.pipeline import SCHEDULES

ScheduleName: TypeAlias = Literal["gpipe", "1f1b", "interleaved"]


class Traits(NamedTuple):
    looped: bool
    """Each rank holds two or more chunks."""
    whole_rounds: bool
    """pp must divide the number of micro-batches."""


_TRAITS = {
    "gpipe": Traits(looped=False, whole_rounds=False),
    "1f1b": Traits(looped=False, whole_rounds=False),
    "interleaved": Traits(looped=True, whole_rounds=True),
}
TRAITS = tuple(_TRAITS[name] for name in SCHEDULES)
"""In the order of the core's schedule numbers."""
