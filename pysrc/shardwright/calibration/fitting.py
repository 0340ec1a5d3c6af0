"""A robust fit of a few constants, pulled toward their defaults."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shardwright.kernels.arrays import Floats

NOISE = 0.04
"""How much a typical run differs from the model for reasons that no constant explains."""

_MOST_ROUNDS = 12
_MOST_SPREADS_AWAY = 5


def fit_factors(
    log_errors: Callable[[dict[str, float]], Floats],
    spreads: Mapping[str, float],
    weights: Any = 1.0,
) -> dict[str, float]:
    """The factors, 1 by default, that best explain the measurements.

    `log_errors` gives log(predicted / measured) under some factors. Each factor has a log-normal
    prior of the given spread. Errors count as squares up to NOISE and linearly beyond it, so one
    bad run cannot drag the fit.
    """
    from scipy.optimize import least_squares

    sizes = np.array(list(spreads.values()))

    def factors(steps: Floats) -> dict[str, float]:
        return dict(zip(spreads, np.exp(steps * sizes).tolist(), strict=True))

    def residuals(shifted: Floats) -> Floats:
        errors = log_errors(factors(shifted - origin)) / NOISE
        softened = errors * np.sqrt(2 * weights / (1 + np.hypot(1, errors)))
        return np.concatenate([softened, shifted - origin])

    # SciPy scales its first step and its differences by the size of the start, so that is not 0.
    origin = np.ones(len(sizes))
    bounds = (origin - _MOST_SPREADS_AWAY, origin + _MOST_SPREADS_AWAY)
    best = least_squares(
        residuals, origin, bounds=bounds, diff_step=1e-3, ftol=1e-3, max_nfev=_MOST_ROUNDS
    )
    return factors(best.x - origin)


def folds(count: int, most: int = 5) -> list[Any]:
    """Masks of the rows that each fold holds out. The same count gives the same folds."""
    fold_of = np.random.default_rng(0).permutation(count) % most
    return [fold_of == fold for fold in range(min(most, count))]


def error_range(log_errors: Floats) -> float:
    """The share such that nine in ten runs lie within a factor of one plus it.

    The quantile is the one that covers a new run too, so a few runs give a wider range.
    """
    count = len(log_errors)
    level = min(np.ceil(0.9 * (count + 1)) / count, 1)
    return float(np.expm1(np.quantile(np.abs(log_errors), level, method="inverted_cdf")))
