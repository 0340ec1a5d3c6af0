"""A recorder's nodes as steps over registers, and the loop that runs them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright import _core
from shardwright.kernels.arrays import Counts, Floats, Indices
from shardwright.kernels.tape.recorder import CONSTANT, INPUT, MARK, Recorder

OPERATIONS: tuple[Any, ...] = (
    *(np.add, np.subtract, np.multiply, np.divide, np.maximum, np.minimum),
    *(np.less, np.less_equal, np.equal, np.not_equal, np.where),
    *(np.sqrt, np.floor, np.ceil, np.rint),
)
"""In the order of csrc/tape. Any other function is left to NumPy, whose last bit may be its own."""
_CODES = {function: code for code, function in enumerate(OPERATIONS)}

_ROWS_AT_ONCE = 256
"""So that the registers stay in the cache."""


class _Call(NamedTuple):
    """One NumPy function, for many nodes at once."""

    function: Any
    dtype: type
    operands: list[Any]
    """For each, its registers, or a number for all."""
    results: Counts


class _Stage(NamedTuple):
    calls: list[_Call]
    steps: Indices


class Tape:
    """Works out some traced numbers and arrays again, for other inputs."""

    def __init__(self, recorder: Recorder, outputs: Mapping[str, Any]) -> None:
        self._spans: list[tuple[str, slice, tuple[int, ...]]] = []
        wanted: list[int] = []
        for name, output in outputs.items():
            array = np.asarray(output)
            self._spans.append((name, slice(len(wanted), len(wanted) + array.size), array.shape))
            wanted += map(recorder.node_of, array.ravel().tolist())
        program = _Program(recorder, wanted)
        self._stages, self._registers = program.stages, program.registers
        self._constants = np.array(program.constants, np.float64)[:, None]
        self._outputs = np.array([program.places[node] for node in wanted], np.int64)
        self._inputs = recorder.inputs

    def run(self, inputs: Floats) -> dict[str, Floats]:
        """`inputs` is [input, row]. Each output has the row as its first axis."""
        rows = inputs.shape[1]
        found = {name: np.empty((rows, *shape)) for name, _, shape in self._spans}
        registers = self._fresh(min(rows, _ROWS_AT_ONCE))
        for start in range(0, rows, _ROWS_AT_ONCE):
            count = min(rows - start, _ROWS_AT_ONCE)
            registers[: self._inputs, :count] = inputs[:, start : start + count]
            self._run(registers)
            outputs = registers.take(self._outputs, 0)[:, :count].T
            for name, span, shape in self._spans:
                found[name][start : start + count] = outputs[:, span].reshape(count, *shape)
        return found

    def run_one(self, inputs: Sequence[float]) -> dict[str, Any]:
        """For one row. An output that was a number is a float."""
        registers = self._fresh(1)
        registers[: self._inputs, 0] = inputs
        self._run(registers)
        found = registers.take(self._outputs)
        return {
            name: found[span].reshape(shape) if shape else found.item(span.start)
            for name, span, shape in self._spans
        }

    def run_each(self, inputs: Sequence[Any], shape: tuple[int, ...]) -> Floats:
        """The first output, for each entry of some small arrays that broadcast to `shape`."""
        registers = self._fresh(prod(shape))
        shaped = registers.reshape(-1, *shape)
        for at, numbers in enumerate(inputs):
            shaped[at] = numbers
        self._run(registers)
        result: Floats = shaped[self._outputs.item(0)].copy()
        return result

    def _fresh(self, rows: int) -> Floats:
        registers = np.empty((self._registers, rows))
        registers[self._inputs : self._inputs + len(self._constants)] = self._constants
        return registers

    def _run(self, registers: Floats) -> None:
        for calls, steps in self._stages:
            for function, dtype, operands, results in calls:
                # A row that fails a guard may leave a function's domain.
                with np.errstate(all="ignore"):
                    registers[results] = function(
                        *[
                            registers.take(x, 0).astype(dtype, copy=False) if x.ndim else x
                            for x in operands
                        ]
                    )
            _core.run_steps(steps, registers)


class _Program:
    """Registers hold the inputs, then the constants, then results for as long as they are read."""

    def __init__(self, recorder: Recorder, wanted: list[int]) -> None:
        self._nodes, self._whole = recorder.nodes, recorder.whole
        self.constants: list[float] = []
        self.places: dict[int, int] = {}
        self._reads = self._count_reads(wanted)
        stage_of: dict[int, int] = {}
        stages: dict[int, list[int]] = defaultdict(list)
        for node in sorted(self._reads):
            function, *operands = self._nodes[node]
            stage_of[node] = 0
            if function is INPUT:
                self.places[node] = operands[0]
            elif function is CONSTANT:
                self.places[node] = recorder.inputs + len(self.constants)
                self.constants.append(operands[0])
            else:
                stage_of[node] = max(map(stage_of.__getitem__, operands)) + (function not in _CODES)
                stages[stage_of[node]].append(node)
        self._lasting = self.registers = recorder.inputs + len(self.constants)
        self._free: list[int] = []
        self.stages = [self._stage(stages[index]) for index in sorted(stages)]

    def _count_reads(self, wanted: list[int]) -> dict[int, int]:
        """Of the nodes that the outputs need. An output has one read that never comes."""
        reads = dict.fromkeys(wanted, 1)
        waiting = list(reads)
        while waiting:
            function, *operands = self._nodes[waiting.pop()]
            for operand in () if function is INPUT or function is CONSTANT else operands:
                if operand not in reads:
                    reads[operand] = 0
                    waiting.append(operand)
                reads[operand] += 1
        return reads

    def _stage(self, nodes: list[int]) -> _Stage:
        alike: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for node in (node for node in nodes if self._nodes[node][0] not in _CODES):
            function, *operands = self._nodes[node]
            constants = (x if self._nodes[x][0] is CONSTANT else None for x in operands)
            alike[function, node in self._whole, *constants].append(node)
        calls = [self._call(own) for own in alike.values()]
        steps = []
        for node in nodes:
            if (code := _CODES.get(self._nodes[node][0])) is not None:
                places = self._place(node)
                steps.append([code, *places, places[1], places[1]][:5])
        return _Stage(calls, np.array(steps, np.int32).reshape(-1, 5))

    def _call(self, nodes: list[int]) -> _Call:
        function, *first = self._nodes[nodes[0]]
        dtype = np.int64 if nodes[0] in self._whole else np.float64
        results, *places = np.array([self._place(node) for node in nodes]).T
        operands = [
            dtype(self._nodes[x][1]) if self._nodes[x][0] is CONSTANT else own
            for x, own in zip(first, places, strict=True)
        ]
        return _Call(function, dtype, operands, results)

    def _place(self, node: int) -> list[int]:
        """Finds it a register. Returns that, and its operands'."""
        if not self._free:
            self._free.append(self.registers)
            self.registers += 1
        places = [self._free.pop()]
        self.places[node] = places[0]
        for operand in self._nodes[node][1:]:
            places.append(place := self.places[operand])
            self._reads[operand] -= 1
            if not self._reads[operand] and place >= self._lasting:
                self._free.append(place)
        return places


class Text:
    """A string in which traced numbers were formatted."""

    def __init__(self, recorder: Recorder, text: str) -> None:
        pieces = text.split(MARK)
        shown = [recorder.shown[int(index)] for index in pieces[1::2]]
        self._words = pieces[::2]
        self._formats = [(type(number.value), spec) for number, spec in shown]
        self._tape = Tape(recorder, {"numbers": [number for number, _ in shown]})

    def run(self, inputs: Floats) -> NDArray[Any]:
        """For each row."""
        if not self._formats:
            return np.full(inputs.shape[1], self._words[0], object)
        distinct, which = np.unique(self._tape.run(inputs)["numbers"], axis=0, return_inverse=True)
        return np.array([self._filled(numbers) for numbers in distinct], object)[which]

    def _filled(self, numbers: Floats) -> str:
        text = self._words[0]
        for number, (kind, spec), words in zip(
            numbers, self._formats, self._words[1:], strict=True
        ):
            text += format(kind(number), spec) + words
        return text
