"""What a planner's keywords accept, read from its signature, and the checking of one value."""

import math
import os
import reprlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, get_type_hints

import numpy as np

from shardwright.errors import InputError
from shardwright.job.declaring import parts_of

MAX_LIST = 1 << 16

_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@dataclass(frozen=True)
class Input:
    scalar: type
    takes_list: bool = False
    objects: tuple[type, ...] = ()
    """Loaded values, such as a `Hardware`, that may stand in for a name."""

    def checked(self, name: str, value: Any) -> Any:
        """One spelling for each value, so that 400 and 400.0 are the same point."""
        if value is None or isinstance(value, self.objects):
            return value
        if not (self.takes_list and isinstance(value, list | tuple | range | np.ndarray)):
            return self._scalar(name, value)
        if len(value[: MAX_LIST + 1]) > MAX_LIST:
            raise InputError(f"{name} lists over {MAX_LIST:,} values; shorten it.")
        return tuple(self._scalar(name, entry) for entry in value)

    def _scalar(self, name: str, value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, bool):
            if self.scalar is bool:
                return value
        elif isinstance(value, str | os.PathLike):
            if self.scalar is str or str in self.objects:
                return os.fspath(value)
        elif isinstance(value, int | float):
            if self.scalar is int and abs(value) < 2**63 and value % 1 == 0:
                return int(value)
            if self.scalar is float and (abs(value) < 1e300 or value == math.inf):
                return float(value)
        fix = " To try several values, list them under [grid]." * isinstance(value, list)
        raise InputError(
            f"{name} is {reprlib.repr(value)}; it must be {_WANTED[self.scalar]}.{fix}"
        )


def inputs_of(*sources: Callable[..., Any], without: Iterable[str] = ()) -> dict[str, Input]:
    """The keywords of functions, and the fields of classes."""
    hints = {name: hint for source in sources for name, hint in get_type_hints(source).items()}
    skipped = {"return", "options", *without}
    return {name: _input(hint) for name, hint in hints.items() if name not in skipped}


def _input(hint: Any) -> Input:
    parts = list(parts_of(hint))
    scalar = next((kind for kind in (bool, int, float) if kind in parts), str)
    own = [p for p in parts if isinstance(p, type) and p.__module__.startswith("shardwright")]
    text = [str] * (scalar is not str and str in parts)
    return Input(scalar, Iterable in parts or Sequence in parts, (*own, *text))
