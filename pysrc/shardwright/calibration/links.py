"""Fits a cluster's link constants to timed collectives."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.costs import Collective, Costs
from shardwright.errors import InputError
from shardwright.hardware import Hardware

_NVLINK = ("nvlink_gb_per_s", "nvlink_latency_us", "nvlink_hop_us", "nvlink_ramp")
_NETWORK = ("network_gbps", "network_latency_us")
_DELAYS = (*_NVLINK[1:], *_NETWORK[1:])
_EFFICIENCY_OF = {"nvlink_gb_per_s": "nvlink_efficiency", "network_gbps": "network_efficiency"}

_PRIOR_WEIGHT = 0.003
"""Holds a constant that the samples say nothing about at its present value."""
_SMALL_BYTES = 2**20
"""Training moves most of its bytes in larger messages, so smaller ones count for less."""
_HEADROOM = 1.25
"""How far a link's limit may lie above the best rate seen."""
_MOST_RAMP = 3.0
_FOLDS = 5


class LinkSample(NamedTuple):
    """One timed collective. `size_bytes` is the whole buffer, as in nccl-tests."""

    collective: Collective
    size_bytes: float
    ranks: int
    nodes: int
    seconds: float


def fit_links(samples: Sequence[LinkSample], hardware: Hardware) -> dict[str, float]:
    """Fields of `Hardware` for the links that the samples cross. See also `held_out_error`."""
    found = _fit(_table(samples), hardware)
    # A nominal rate stays as it is, unless more than that was delivered.
    for rate, efficiency in _EFFICIENCY_OF.items():
        if rate in found:
            delivered = found[rate] * getattr(hardware, efficiency)
            found[rate] = max(getattr(hardware, rate), delivered)
            found[efficiency] = delivered / found[rate]
    return found


def held_out_error(samples: Sequence[LinkSample], hardware: Hardware) -> float | None:
    """The mean relative error on message sizes left out of the fit. None for too few sizes."""
    table = _table(samples)
    sizes, size_index = np.unique(table[:, 1], return_inverse=True)
    if len(sizes) < _FOLDS:
        return None
    errors = []
    for fold in range(_FOLDS):
        held = size_index % _FOLDS == fold
        fitted = hardware.replace(**_fit(table[~held], hardware))
        errors.append(np.abs(_predict(table[held], fitted) / table[held, 4] - 1))
    return float(np.concatenate(errors).mean())


def _table(samples: Sequence[LinkSample]) -> NDArray[np.float64]:
    if not samples:
        raise InputError("there are no timed collectives to fit. Time some on two ranks or more.")
    for sample in samples:
        _, size_bytes, ranks, nodes, seconds = sample
        if not (0 < size_bytes < np.inf and 0 < seconds < np.inf and 1 <= nodes <= ranks > 1):
            raise InputError(
                f"{sample} cannot be fitted: bytes and seconds must be above 0, with two ranks "
                "or more and no more nodes than ranks."
            )
    return np.array(samples, dtype=float)


def _domains(table: NDArray[np.float64], hardware: Hardware) -> NDArray[np.float64]:
    nodes_in_domain = max(1, hardware.domain_size // hardware.gpus_per_node)
    fewest = np.maximum(table[:, 2] / hardware.domain_size, table[:, 3] / nodes_in_domain)
    return np.asarray(np.ceil(fewest))


def _predict(table: NDArray[np.float64], hardware: Hardware) -> NDArray[np.float64]:
    kinds, size_bytes, ranks = table[:, :3].T
    costs, domains = Costs.on(hardware), _domains(table, hardware)
    times = [costs.collective(kind, size_bytes, ranks, domains) for kind in Collective]
    return np.asarray(np.select([kinds == kind for kind in Collective], times))


def _ceilings(table: NDArray[np.float64], hardware: Hardware) -> dict[str, float]:
    """Noise in short messages must not pass for a link that is faster than its rating."""
    links = dict.fromkeys(_EFFICIENCY_OF, 1e30) | dict.fromkeys(_DELAYS, 0.0)
    ceilings = {"nvlink_ramp": _MOST_RAMP}
    for rate, efficiency in _EFFICIENCY_OF.items():
        # With this link alone at a rate of 1, a time over the measured one is the rate reached.
        alone = hardware.model_copy(update=links | {rate: 1.0, efficiency: 1.0})
        reached = float((_predict(table, alone) / table[:, 4]).max())
        most = max(getattr(hardware, rate), _HEADROOM * reached)
        ceilings[rate] = most / getattr(hardware, efficiency)
    return ceilings


def _fit(table: NDArray[np.float64], hardware: Hardware) -> dict[str, float]:
    from scipy.optimize import least_squares

    domains = _domains(table, hardware)
    # Between domains the network hides the NVLink's part, so only runs inside one measure it.
    keys = _NVLINK * bool((domains == 1).any()) + _NETWORK * bool((domains > 1).any())
    prior = np.log([max(getattr(hardware, key), 1e-3) for key in keys])
    weight = np.minimum(table[:, 1] / _SMALL_BYTES, 1) ** 0.1

    def fields(logs: NDArray[np.float64]) -> dict[str, float]:
        return dict(zip(keys, np.exp(logs).tolist(), strict=True))

    def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        ratio = _predict(table, hardware.model_copy(update=fields(logs))) / table[:, 4]
        return np.concatenate([weight * np.log(ratio), _PRIOR_WEIGHT * (logs - prior)])

    # A network that starts out faster than the NVLink has no say in any time, so no slope.
    start = prior - 3 * np.equal(keys, "network_gbps")
    ceiling = _ceilings(table, hardware)
    most = np.log([ceiling.get(key, np.inf) for key in keys]).clip(prior + 1e-9, prior + 15)
    bounds = (prior - 15, most)
    return fields(least_squares(residuals, start, bounds=bounds, loss="soft_l1", f_scale=0.1).x)
