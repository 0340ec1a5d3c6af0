"""Runs plain Python and NumPy formulas once on traced values, and then in C++ for other numbers.

A `Recorder` notes each operation on a traced number. Where the code branches on one, or takes its
value, it notes a guard too. For any inputs that pass the guards, the tape gives what the code
would, to the last bit.

>>> import numpy as np
>>> with Recorder() as recorder:
...     x = recorder.input(3.0)
...     y = np.maximum(x * x, 10) if x > 0 else 0
>>> rows = np.array([[2.0, 5.0, -1.0]])
>>> Tape(recorder, {"y": y, "holds": recorder.guards_hold()}).run(rows)
{'y': array([10., 25., 10.]), 'holds': array([1., 1., 0.])}
"""

from shardwright.kernels.tape.formulas import RepeatedFormula
from shardwright.kernels.tape.recorder import Recorder
from shardwright.kernels.tape.running import Tape, Text
from shardwright.kernels.tape.values import Traced, TracedArray, is_traced

__all__ = ["Recorder", "RepeatedFormula", "Tape", "Text", "Traced", "TracedArray", "is_traced"]
