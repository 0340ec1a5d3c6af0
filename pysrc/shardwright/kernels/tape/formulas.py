"""An element-wise formula that is called again and again with small arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shardwright.kernels.arrays import Floats
from shardwright.kernels.tape.recorder import Recorder
from shardwright.kernels.tape.running import Tape

_PLAIN_CALLS = 8
"""Recording takes about as long as so many."""
_MOST_ENTRIES = 4096
"""With more, NumPy's loops outweigh its calls."""


class RepeatedFormula:
    """Runs plainly at first, and then from a tape.

    Like any formula over arrays it does not branch on its arguments, and it must be finite at 1.

    >>> hypotenuse = RepeatedFormula(lambda a, b: np.sqrt(a * a + b * b))
    >>> {tuple(hypotenuse(np.array([3, 0]), 4).tolist()) for _ in range(20)}
    {(5.0, 4.0)}
    """

    def __init__(self, formula: Callable[..., Floats]) -> None:
        self._formula, self._calls = formula, 0
        self._tape: Tape | None = None

    def __call__(self, *numbers: Any) -> Floats:
        self._calls += 1
        entries = np.broadcast(*numbers)
        if self._calls <= _PLAIN_CALLS or not 0 < entries.size <= _MOST_ENTRIES:
            return self._formula(*numbers)
        if self._tape is None:
            with Recorder() as recorder:
                inputs = [recorder.input(np.float64(1)) for _ in numbers]
                self._tape = Tape(recorder, {"result": self._formula(*inputs)})
        return self._tape.run_each(numbers, entries.shape)
