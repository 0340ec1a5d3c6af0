"""No argument can crash the core. scripts/sanitize runs these tests under the sanitizers."""

import copy
import os
import re
from pathlib import Path

import numpy as np
import pytest

from core_calls import C_CALLS, CALLS, entry_points
from shardwright.errors import ArrayError

SEEDS = range(int(os.environ.get("SHARDWRIGHT_HOSTILE_SEEDS", 400)))

FLOATS = (np.nan, np.inf, -np.inf, -1.0, -0.0, 0.0, 5e-324, 1e-300, 1e15, 1e30, 1e100, 1.7e308)
INTEGERS = (*range(-3, 10), 64, 65, 2**24 + 1, 2**30, 2**31 - 2, 2**31 - 1, -(2**31))
DTYPES = (bool, "i1", "i8", "u8", "f2", "f4", "f8", "g", "c16", ">f8", ">i4", "U3", "M8[s]", object)


def pick(rng, values):
    return values[rng.integers(len(values))]


def hostile_values(rng, value):
    """Keeps the shape and the type, so that the call gets past the first checks."""
    if isinstance(value, bool | None):
        return value
    values = FLOATS if np.asarray(value).dtype.kind == "f" else INTEGERS
    if not isinstance(value, np.ndarray):
        return pick(rng, values)
    changed = value.copy()
    if value.size:
        one = tuple(rng.integers(value.shape))
        places = (one, one, one, one[:1], (..., one[-1]), ..., rng.random(value.shape) < 0.3)
        changed[pick(rng, places)] = pick(rng, values)
    return changed


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def hostile_form(rng, value):
    if not isinstance(value, np.ndarray) or rng.random() < 0.05:
        return pick(rng, (None, "8", 1.5, 2**31, 2**63 - 1, -(2**63), 2**64, [], [[1], []], {}))
    axis = rng.integers(value.ndim)
    forms = (
        lambda: np.delete(value, slice(None), axis),
        lambda: np.delete(value, slice(1), axis),
        lambda: np.repeat(value, 2, axis),
        lambda: np.repeat(value, 2, -1)[..., ::2],
        lambda: np.flip(value, axis),
        lambda: np.asfortranarray(value),
        lambda: np.broadcast_to(value[:1], value.shape),
        lambda: value[None],
        lambda: value.T,
        lambda: value.ravel(),
        lambda: value.sum(axis, value.dtype),
        lambda: value.astype(pick(rng, DTYPES)),
        lambda: np.empty((2**40, 0, 0, 0)[: max(value.ndim, 2)], value.dtype),
        lambda: np.empty((0, 2**28, 2**28, 1)[: value.ndim], value.dtype),
        lambda: misaligned(value),
    )
    return pick(rng, forms)()


def spoil(rng, arguments, change):
    for name in rng.permutation(list(arguments))[: pick(rng, (1, 1, 2, 3))]:
        value = arguments[name]
        if isinstance(value, list):
            at = rng.integers(len(value))
            value[at] = change(rng, value[at])
        else:
            arguments[name] = change(rng, value)


def hostile_calls(make, change):
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        arguments = make(rng)
        spoil(rng, arguments, change)
        yield seed, arguments


def has_nan(result):
    if isinstance(result, tuple | list):
        return any(map(has_nan, result))
    return result is not None and np.isnan(result).any()


def test_every_entry_point_has_a_call():
    header = (Path(__file__).parents[2] / "csrc/bindings/c_api.h").read_text()
    assert set(CALLS) == set(entry_points())
    assert list(C_CALLS) == [f"C_API.{name}" for name in re.findall(r"\(\*(\w+)\)", header)]


@pytest.mark.parametrize("name", CALLS | C_CALLS)
def test_the_calls_are_valid_before_they_are_spoilt(name):
    call, make = (CALLS | C_CALLS)[name]
    for seed in SEEDS[::10]:
        assert not has_nan(call(**make(np.random.default_rng(seed)))), seed


@pytest.mark.parametrize("name", CALLS | C_CALLS)
def test_hostile_values_are_refused_or_answered(name):
    call, make = (CALLS | C_CALLS)[name]
    answered = 0
    for seed, arguments in hostile_calls(make, hostile_values):
        before = copy.deepcopy(arguments)
        try:
            result = call(**arguments)
        except ArrayError:
            continue
        answered += 1
        assert not has_nan(result), seed
        np.testing.assert_equal(arguments, before)
    assert 0 < answered < len(SEEDS)


@pytest.mark.parametrize("name", CALLS)
def test_hostile_shapes_types_and_strides_are_refused_or_answered(name):
    call, make = CALLS[name]
    answered = 0
    for seed, arguments in hostile_calls(make, hostile_form):
        try:
            result = call(**arguments)
        except (ArrayError, TypeError):
            continue
        answered += 1
        assert not has_nan(result), seed
    assert 0 < answered < len(SEEDS)
