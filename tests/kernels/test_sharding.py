from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.errors import ArrayError
from shardwright.kernels.sharding import (
    CUT_PARTS,
    Choice,
    Choices,
    Limits,
    Mode,
    Passes,
    Tables,
    Weights,
    least_bytes,
    least_seconds,
    price,
    search,
)


def random_tables(seed, units, **regime):
    """Sizes and times of a plausible kind, but with no tidy relation between them."""
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 40, units) * 4.0
    passes = rng.integers(0, 120, (units, 2, len(Passes._fields))).astype(float)
    passes[..., :4] = rng.uniform(0, 1, (units, 1, 4)) * [40, 5, 5, 80] * rng.choice([0.1, 1, 3])
    passes[:, 1, 3] += passes[:, 1, 0]
    passes[:, 1, 4] //= 4
    passes[..., 5:] += passes[..., 4:5]
    passes[..., -2:] = rng.uniform(0, 2, (units, 2, 2))
    gradients = size * (np.arange(units) != seed % 7)  # Some tables have a frozen unit.
    part = seed % 3 / 2
    weights = [
        [
            Weights(3 * s, 0, s, g, g, g, 0, 2 * s, s / 40, part * s, part * g),
            Weights(s, s, s, g, g, g / 4, 0, s, s / 90, part * s / 2, part * g),
        ]
        for s, g in zip(size, gradients, strict=True)
    ]
    total = np.array([[size[i : i + n + 1].sum() for n in range(units)] for i in range(units)])
    parts = np.arange(1, CUT_PARTS + 1) / CUT_PARTS
    copies, hybrid = rng.uniform(0, 1, 2) * rng.choice([0, 1]), rng.choice([0, 0.3])
    replicated = [0, 0.02, 0.04, 0, copies[1], *parts * 0, *parts]
    sharded = [0.5, 0.02, 0.02, *copies, *parts / 2, *parts * hybrid]
    rates = np.array([replicated, sharded]) * rng.uniform(0.2, 2)
    transfers = total[..., None, None] * rates + (rates > 0.1) * rng.uniform(0, 20)
    transfers *= rng.uniform(0.9, 1.1, transfers.shape)
    freedom = rng.random((units, 3)) < 0.85
    passes = np.repeat(passes[:, None], len(Mode), axis=1)
    passes[..., :4] *= rng.uniform(1, 1.2, (units, len(Mode), 1, 1))
    return Tables(
        passes=passes,
        weights=np.array(weights)[:, [0, 1, 1]] * [[1], [1.25], [1]],
        transfers=transfers[:, :, [0, 1, 1]] * [[1], [0.9], [1]],
        freedom=freedom,
        resident_bytes=10.0,
        **regime,
    )


def every_plan(tables, limits):
    """The whole space, with no bound and no shortcut but that unused settings stay 0."""
    leads = range(limits.lead + 1)
    delays = [(0, 0), *product(range(1, limits.reduce_delay + 1), range(CUT_PARTS))]
    plans = [()]
    for at, (may_regather, may_recompute, may_join) in enumerate(tables.freedom.tolist()):
        recomputes = range(1 + may_recompute)
        fresh = [
            Choice(mode, recompute, 0, forward, backward, *delay)
            for mode in range(tables.least_mode, 2 + may_regather)
            for recompute in recomputes
            for forward in (leads if mode != Mode.REPLICATE else [0])
            for backward in (leads if mode == Mode.REGATHER else [0])
            for delay in delays
        ]
        plans = [(*plan, choice) for plan in plans for choice in fresh] + [
            (*plan, plan[-1]._replace(joins=1, recompute=recompute))
            for plan in plans
            if at > tables.flat_buffers
            and may_join
            and (may_regather or plan[-1].mode != Mode.REGATHER)
            for recompute in recomputes
        ]
    settings = list(product(range(1, limits.reduce_buffers + 1), range(limits.stays_gathered + 1)))
    return [Choices(plan, *own) for plan in plans for own in settings]


def replicated(units, least_mode=Mode.REPLICATE):
    return [Choices((Choice(least_mode),) * units)]


def fastest_within(found, cap):
    return found.step_time_s[found.peak_bytes <= cap].min()


def test_a_step_worked_by_hand():
    """Two regathered units. Each gathers in 3 s, reduces in 5 s, and computes for 2 s and 4 s."""
    passes = Passes(2, 0, 0, 4, 100, 100, 100, 100, 100, 100, 100, 110)
    weights = Weights(7, 10, 10, 10, 20, 5, 0, 5, 0.5)
    tables = Tables(
        passes=[[[passes] * 2] * 3] * 2,
        weights=[[weights] * 3] * 2,
        transfers=[[[[3, 0, 0, 0, 0, *[5] * 4, *[0] * 4]] * 3]] * 2,
        freedom=np.ones((2, 3)),
        resident_bytes=0,
    )
    late, early = price(
        tables, [Choices((Choice(Mode.REGATHER, backward_lead=lead),) * 2) for lead in (0, 1)]
    )
    # Gathers end at 3 and 6, so forward ends at 8. Then 3 + 4 + 5 twice over, and the update.
    assert late.step_time_s == 8 + 24 + 1
    # The first unit's second gather now hides behind backward, and its backward behind a reduction.
    assert early.step_time_s == 8 + 3 + 4 + 5 + 5 + 1
    # State, both units' activations, and the last one's weights and gradient.
    assert late.peak_bytes == 14 + 200 + 10 + 10
    assert early.peak_bytes == late.peak_bytes + 10


def test_accumulation_worked_by_hand():
    """One kept unit: 3 s to gather, 2 s and 4 s to compute, 5 s to reduce and 7 s to all-reduce."""
    tables = Tables(
        passes=[[[Passes(2, 0, 0, 4, *[100] * 8)] * 2] * 3],
        weights=[[Weights(7, 10, 10, 10, 20, 5, 5, 0, 1)] * 3],
        transfers=[[[[3, 0, 0, 0, 0, *[5] * 4, *[7] * 4]] * 3]],
        freedom=np.ones((1, 3)),
        resident_bytes=0,
        micro_batches=10,
    )
    plans = [Choices((Choice(Mode.KEEP),), stays_gathered=stays) for stays in (0, 1)]
    freed, stays = price(tables, plans)
    assert freed.step_time_s == 10 * (3 + 2 + 4 + 5) + 7 + 1
    assert stays.step_time_s == 3 + 10 * (2 + 4 + 5) + 7 + 1
    # With flat buffers nothing waits for a reduction, and each ends before the next is due.
    (flat, _) = price(replace(tables, flat_buffers=True), plans)
    assert flat.step_time_s == 3 + 10 * (2 + 4) + 5 + 7 + 1


@pytest.mark.parametrize(
    ("units", "limits", "seeds", "regime"),
    [
        (1, Limits(1, 1, 0), 3, {}),
        (3, Limits(2, 2, 0), 8, {}),
        (4, Limits(1, 2, 0), 3, {}),
        (2, Limits(1, 2, 1), 6, {}),
        (3, Limits(0, 2, 1), 2, {}),
        (3, Limits(1, 2, 0, 1), 5, {"micro_batches": 5}),
        (2, Limits(1, 2, 1, 1), 3, {"micro_batches": 2, "least_mode": Mode.KEEP}),
        (3, Limits(1, 2, 0), 6, {"micro_batches": 9, "flat_buffers": True}),
    ],
)
def test_search_equals_brute_force(units, limits, seeds, regime):
    for seed in range(seeds):
        tables = random_tables(seed, units, **regime)
        start = replicated(units, tables.least_mode)
        seconds, peaks = np.array([p[1:] for p in price(tables, every_plan(tables, limits))]).T
        for cap in [*np.quantile(peaks, [0, 0.01, 0.1, 0.4]), np.inf]:
            best = seconds[peaks <= cap].min()
            found = search(tables, start, cap, limits, 10**8)
            assert least_seconds(tables, cap, limits) <= best * (1 + 1e-12)
            assert found.optimal
            assert fastest_within(found, cap) == pytest.approx(best, rel=1e-12)

        too_tight = search(tables, start, peaks.min() - 1, limits, 10**8)
        assert too_tight.optimal
        assert (
            too_tight.peak_bytes[0] == too_tight.lower_bound == peaks.min() >= least_bytes(tables)
        )


@pytest.mark.parametrize("seed", range(30))
def test_the_bounds_of_a_search_cut_short_hold(seed):
    tables, limits = random_tables(seed, 4), Limits(2, 2, 0)
    least = search(tables, replicated(4), 0, limits, 10**8)
    assert search(tables, replicated(4), 0, limits, 0).lower_bound <= least.peak_bytes[0]
    for index in range(len(least.peak_bytes)):
        start, _, cap = least.plan(index)
        exact, short = (search(tables, [start], cap, limits, work) for work in (10**8, 0))
        assert exact.optimal
        assert 0 < short.lower_bound <= exact.lower_bound * (1 + 1e-12)


@pytest.mark.parametrize("seed", range(4))
def test_a_large_search_repeats_exactly_and_keeps_to_its_work(seed):
    tables, limits = random_tables(seed, 40), Limits(3, 4, 2)
    nothing = search(tables, replicated(40), 0, limits, 300_000)
    cap = nothing.peak_bytes[0]
    first, second = (search(tables, replicated(40), cap, limits, 300_000) for _ in range(2))
    assert first.peak_bytes[0] <= cap
    assert np.array_equal(first.choices, second.choices)
    assert first.work < 330_000
    assert (np.diff(first.peak_bytes) > 0).all()
    assert (np.diff(first.step_time_s) < 0).all()


@pytest.mark.parametrize(
    ("units", "message"),
    [
        ((Choice(3), Choice(0)), "unit 0 has a mode"),
        ((Choice(0, joins=1), Choice(0)), "unit 0 may not join"),
        ((Choice(0), Choice(1, joins=1)), "unit 1 differs from the rest of its message"),
        ((Choice(0), Choice(1, forward_lead=-1)), "unit 1 has a lead"),
        ((Choice(0),), "axis 1 of choices has length 1"),
    ],
)
def test_a_bad_plan_is_named(units, message):
    tables = replace(random_tables(0, 2), freedom=np.ones((2, 3)))
    with pytest.raises(ArrayError, match=message):
        price(tables, [Choices(units)])


@settings(max_examples=200)
@given(
    field=st.sampled_from(["passes", "weights", "transfers", "freedom"]),
    value=st.sampled_from([0, -1, np.nan, np.inf, 1e30, 1e300, 2**31 - 1, 5e-324]),
    damage=st.sampled_from(["one", "all", "shorter", "empty", "flat"]),
    entry=st.integers(0, 10**4),
    cap=st.sampled_from([0, 500, np.inf, np.nan, -1]),
)
def test_no_array_crashes_the_core(field, value, damage, entry, cap):
    tables = random_tables(0, 3)
    array = np.array(getattr(tables, field), float)
    array.flat[entry % array.size if damage == "one" else slice(None)] = value
    array = {"shorter": array[:, :-1], "empty": array[:0], "flat": array.ravel()}.get(damage, array)
    try:
        found = search(replace(tables, **{field: array}), replicated(3), cap, Limits(2, 2, 1), 9999)
    except ArrayError:
        return
    assert np.isfinite([*found.step_time_s, *found.peak_bytes, found.lower_bound]).all()
