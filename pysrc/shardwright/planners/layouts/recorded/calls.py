"""Notices calls of `simulate` that differ only in their numbers, and prices them on a tape."""

from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shardwright.errors import InputError
from shardwright.files.cache import Cache
from shardwright.hardware import Calibration, Hardware
from shardwright.hardware.mixed import load_cluster
from shardwright.job.edits import GPU_NUMBERS, GROUPED, OWN_DIMENSIONS
from shardwright.job.given import SOURCES, loaded
from shardwright.models.loading import AnyModel
from shardwright.models.transformer import Transformer
from shardwright.planners.layouts.prediction import LayoutPlan
from shardwright.planners.layouts.recorded.inputs import (
    GPU,
    KEYWORD,
    MODEL,
    NUMERIC_KEYWORDS,
    Call,
    Number,
)

if TYPE_CHECKING:
    from shardwright.planners.layouts.recorded.recording import Recording

_MOST_FAMILIES, _MOST_RECORDINGS = 64, 16
_NUMBERS = frozenset((int, float, np.int32, np.int64, np.float64))
_PLAIN = _NUMBERS | {str, bool, np.str_, np.bool_}


class _Budget:
    """Keeps the time that goes into recordings below a third of that of the plain calls, but for
    the first few and for those that have paid for themselves. Its unit is a plain call."""

    RECORDING, PLAIN_CALL, MOST = 12, 1 / 3, 60

    def __init__(self) -> None:
        self.left: float = self.MOST

    def earn(self, calls: float) -> None:
        self.left = min(self.left + calls, self.MOST)

    def spend(self) -> bool:
        if self.left < self.RECORDING:
            return False
        self.left -= self.RECORDING
        return True


class _Recorded(NamedTuple):
    recording: "Recording"
    inputs: list[int]
    fixed: list[tuple[int, Any]]
    """The places, among a call's numbers, of the tape's inputs and of its constants."""


class _Family:
    """The calls with the same kind of model, the same GPU's name, and the same named settings."""

    def __init__(self, call: Call, numbers: Sequence[Any]) -> None:
        # This keeps alive the objects whose ids are in the family's key.
        self._first_call, self._first = call, numbers
        self._recorded: tuple[_Recorded, ...] = ()
        self._varying = {Number(KEYWORD, "seq_len")}
        self._calls, self._failures = 0, 0

    def recorded_plan(self, call: Call, numbers: Sequence[Any]) -> LayoutPlan | None:
        for recording, inputs, fixed in self._recorded:
            if all([numbers[at] == value for at, value in fixed]):  # noqa: C419 - a list is faster
                own = [numbers[at] for at in inputs]
                if plan := recording.plan(call.model, call.gpu, own):
                    return plan
        return None

    def learn(self, call: Call, numbers: Sequence[Any], plan: LayoutPlan) -> None:
        """Takes note of a call that no tape held for. Only what has varied becomes an input."""
        named = dict(zip(_names(call), numbers, strict=True))
        changed = {n for n, first in zip(named, self._first, strict=True) if named[n] != first}
        # Whoever changes one dimension of a model soon changes the others.
        if any(number.of == MODEL for number in changed):
            changed.update(number for number in named if number.of == MODEL)
        self._varying = varying = self._varying | changed
        self._calls += 1
        if self._calls < 2 or self._failures > 1 or not _BUDGET.spend():
            return
        from shardwright.planners.layouts.recorded.recording import record

        traced = {n: value for n, value in named.items() if n in varying and value is not None}
        if (recording := record(call, traced, plan)) is None:
            self._failures += 1
            return
        inputs = [at for at, number in enumerate(named) if number in traced]
        fixed = [(at, v) for at, v in enumerate(numbers) if at not in inputs and v is not None]
        self._recorded = (_Recorded(recording, inputs, fixed), *self._recorded)[:_MOST_RECORDINGS]


_FAMILIES: Cache[_Family] = Cache(_MOST_FAMILIES)
_OF_TABLES: "Cache[tuple[Call, deque[Recording]]]" = Cache(_MOST_FAMILIES)
"""The call keeps alive the objects whose ids are in the key."""
_BUDGET = _Budget()


def price_call(
    model: AnyModel, keywords: Mapping[str, Any], plain: Callable[[], LayoutPlan]
) -> LayoutPlan:
    """What `plain` gives. Only the tape is kept between calls: the core times each job anew."""
    family: _Family | None
    try:
        call, key, numbers = _taken_apart(model, keywords)
        family = _FAMILIES.get(key, lambda: _Family(call, numbers))
        plan = family.recorded_plan(call, numbers)
    except (InputError, OverflowError, _Unusual):
        family = plan = None  # the plain code says which of several things is wrong
    _BUDGET.earn(1 if plan else _Budget.PLAIN_CALL)
    if plan is None:
        plan = plain()
        if family:
            family.learn(call, numbers, plan)
    return plan


def kept_recordings(call: Call, inputs: Mapping[Number, Hashable]) -> "deque[Recording]":
    """Those of earlier tables that differed from this one only in `inputs`, which have these types.

    The caller adds its own.
    """
    names = {name for _, name in inputs}
    given = {name: value for name, value in call.keywords.items() if name not in names}
    try:
        call, key, numbers = _taken_apart(call.model, given | {"gpu": call.gpu})
    except (InputError, _Unusual):
        return deque()
    key = (key, call.model.name, *numbers, *inputs.items())
    return _OF_TABLES.get(key, lambda: (call, deque(maxlen=_MOST_RECORDINGS)))[1]


def forget_calls() -> None:
    """The next call is priced as the first of a process is."""
    _FAMILIES.clear()
    _OF_TABLES.clear()
    _BUDGET.earn(_Budget.MOST)


class _Unusual(Exception):
    """A call that has no family."""


def _taken_apart(model: AnyModel, given: Mapping[str, Any]) -> tuple[Call, Hashable, list[Any]]:
    """The call, all in it that is no number, and its numbers in the order of `_names`."""
    if "gpu" not in given:
        raise _Unusual
    gpu, count = load_cluster(given["gpu"])
    if not isinstance(gpu, Hardware) or count is not None:
        raise _Unusual
    kind, numbers = _of_model(model)
    numbers += _GPU_NUMBERS(gpu)
    keywords, key = {}, [kind, _GPU_KIND(gpu)]
    for name, value in given.items():
        if name in NUMERIC_KEYWORDS and type(value) in _NUMBERS:
            numbers.append(value)
            key.append(name)
        elif name == "gpu":
            value = gpu
        elif name in SOURCES:
            value = loaded(name, value)
            key.append((name, _identity(value)))
        else:
            value = _frozen(value)
            key.append((name, type(value), value))
        keywords[name] = value
    return Call(model, gpu, keywords), (*key, *map(type, numbers)), numbers


def _identity(source: Any) -> Hashable:
    if isinstance(source, Calibration):  # its dicts can be edited in place
        figures: list[Mapping[Any, Any]] = [source.hardware, *(fit.factors for fit in source.fits)]
        return id(source), *(tuple(own.items()) for own in figures)
    return source if isinstance(source, str) else id(source)


def _frozen(value: Any) -> Hashable:
    if type(value) in _PLAIN:
        return value  # type: ignore[no-any-return]
    if type(value) in (list, tuple) and {int, str}.issuperset(map(type, value)):
        return tuple(value)
    raise _Unusual


_GPU_NUMBERS = attrgetter(*GPU_NUMBERS)
_GPU_KIND = attrgetter(*(name for name in Hardware.model_fields if name not in GPU_NUMBERS))
_DIMENSIONS = attrgetter(*OWN_DIMENSIONS)
_APART = (*OWN_DIMENSIONS, *GROUPED, "name", "notes", "tower", "checkpoint")
_MODEL_KIND = attrgetter(
    *(name for name in Transformer.model_fields if name not in _APART), "checkpoint.model_type"
)


def _of_model(model: AnyModel) -> tuple[Any, list[Any]]:
    if type(model) is not Transformer:
        return id(model), []
    kind, numbers = [_MODEL_KIND(model), id(model.tower)], list(_DIMENSIONS(model))
    for group, names in GROUPED.items():
        if (own := getattr(model, group)) is None:
            kind.append(None)
        else:
            others = dict(own)
            numbers += [others.pop(name) for name in names.values()]
            kind.append(tuple(others.values()))
    return tuple(kind), numbers


def _names(call: Call) -> list[Number]:
    names, model = list[str](), call.model
    if type(model) is Transformer:
        names += OWN_DIMENSIONS
        names += (name for group in GROUPED if getattr(model, group) for name in GROUPED[group])
    numeric = (n for n, v in call.keywords.items() if n in NUMERIC_KEYWORDS and type(v) in _NUMBERS)
    return [
        *(Number(MODEL, name) for name in names),
        *(Number(GPU, name) for name in GPU_NUMBERS),
        *(Number(KEYWORD, name) for name in numeric),
    ]
