"""How far off a job's prediction may be, from held-out runs of its kind."""

import csv
import math
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

from shardwright.hardware import Fit, Hardware
from shardwright.job.framework import GENERAL_FRAMEWORK, GRAPH_FRAMEWORK, Framework
from shardwright.job.settings import Recipe
from shardwright.models.graph.folding import FoldedGraph
from shardwright.models.model import Model

HELD_OUT = Path(__file__).with_name("held_out.csv")
"""Written by scripts/ranges.py."""
GRAPH = "a layer graph"

_WIDER = 1.25
"""On the errors of the nearest kinds, for each step from them to one that was never measured."""
_GRAPH_TIME_ERROR = 0.37
"""From scripts/fit_graphs.py: of plain PyTorch on Ampere, with each network left out."""
_SMALL_PARAMETERS = 1e9
"""Smaller models mostly wait for the host, whose speed varies far more than a GPU's."""
_LARGE = "1B or more"
_BITS = {"fp32": "32 bits", "bf16": "16 bits", "fp16": "16 bits"}
_GENERATIONS = {
    "sm_70": "Volta",
    "sm_75": "Turing",
    **dict.fromkeys(("sm_80", "sm_86"), "Ampere"),
    "sm_89": "Ada",
    "sm_90": "Hopper",
    **dict.fromkeys(("sm_100", "sm_103"), "Blackwell"),
    "sm_120": "RTX Blackwell",
}


class Kind(NamedTuple):
    """What the runs have in common whose errors say something of one another."""

    framework: str
    model: str
    size: str
    precision: str
    generation: str

    @classmethod
    def of(
        cls, framework: Framework, chain: Model | FoldedGraph, recipe: Recipe, gpu: Hardware
    ) -> Self:
        if not isinstance(chain, Model):
            model = GRAPH
        elif recipe.forward_only:
            model = "forward only"
        else:
            model = "experts" if chain.cuts("experts") else "dense"
        return cls(
            framework.measured_as,
            model,
            "under 1B" if chain.parameters < _SMALL_PARAMETERS else _LARGE,
            _BITS.get(recipe.precision, "8 or 4 bits"),
            _GENERATIONS.get(gpu.architecture or "", gpu.architecture or "an unknown GPU"),
        )

    def distance(self, other: "Kind") -> int:
        """The traits that differ, the framework aside. Size counts as three."""
        differing = sum(mine != theirs for mine, theirs in zip(self[1:], other[1:], strict=True))
        return differing + 2 * (self.size != other.size)

    def __str__(self) -> str:
        framework = "other frameworks" if self.framework == GENERAL_FRAMEWORK else self.framework
        return ", ".join(trait for trait in (framework, *self[1:]) if trait != _LARGE)


class HeldOut(NamedTuple):
    """Of one kind. Nine in ten runs are within a factor of one plus the time's error.

    As many need no more memory than that factor of the memory's allows, and as many no less.
    """

    runs: int
    layouts: int
    models: int
    time_error: float
    memory_runs: int
    memory_error: float


class Errors(NamedTuple):
    time: float
    memory: float
    basis: str
    """What the time's rests on, in a line."""
    is_measured: bool
    """False if no measured run is like the job."""


def errors_of(kind: Kind, framework: Framework, gpu: Hardware, fit: Fit | None) -> Errors:
    """A calibration's error, or else a user's profile's, replaces that of the built-in runs."""
    errors, own = errors_among(kind, held_out(), framework.name), framework.constants.time_error
    if kind.model == GRAPH and framework.name == GRAPH_FRAMEWORK:
        errors = _of_graphs(kind, errors.memory)
    if fit and not fit.outdated and fit.error is not None and fit.framework == framework.name:
        basis = f"The range rests on the calibration's {fit.runs:,} runs, cross-validated."
        return Errors(fit.error, errors.memory, basis, is_measured=True)
    if own is not None and (own > errors.time or gpu.name in (framework.fitted_on or [gpu.name])):
        errors = Errors(
            own, errors.memory, "The range is the profile's time_error.", is_measured=True
        )
    if fit and fit.correction:
        # A few runs show how far off the prediction was, but not why, nor for which other layouts.
        time = math.expm1(math.hypot(math.log1p(errors.time), math.log(fit.correction)))
        wider = f"It is widened, as the calibration has only {_counted(fit.runs, 'run')}."
        return errors._replace(time=time, basis=f"{errors.basis} {wider}")
    return errors


def _of_graphs(kind: Kind, memory_error: float) -> Errors:
    basis = "The range rests on 14 held-out steps of 3 convolutional networks on Ampere"
    if kind.generation == "Ampere":
        return Errors(_GRAPH_TIME_ERROR, memory_error, f"{basis}.", is_measured=True)
    basis += f", and is wider for {kind.generation}."
    return Errors(_WIDER * _GRAPH_TIME_ERROR, memory_error, basis, is_measured=False)


def errors_among(kind: Kind, kinds: dict[Kind, HeldOut], name: str = "") -> Errors:
    """`name` is the job's own framework, which may go by another's runs."""
    if alike := kinds.get(kind):
        runs = f"{_counted(alike.runs, 'held-out run')} of {_counted(alike.models, 'model')}"
        basis = f"The range rests on {runs}: {kind}."
        return Errors(alike.time_error, alike.memory_error, basis, is_measured=True)
    away = {other: kind.distance(other) for other in kinds if other.framework == kind.framework}
    if not away:
        return errors_among(kind._replace(framework=GENERAL_FRAMEWORK), kinds)
    least = min(away.values())
    nearest = [kinds[other] for other in away if away[other] == least]
    layouts = [each.layouts for each in nearest]
    own = kind._replace(framework=name or kind.framework)
    return Errors(
        _WIDER**least * fmean([each.time_error for each in nearest], layouts),
        _WIDER * fmean([each.memory_error for each in nearest], layouts),
        f"No held-out run is like this one ({own}), so its range is wider.",
        is_measured=False,
    )


@cache
def held_out() -> dict[Kind, HeldOut]:
    with HELD_OUT.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    types = HeldOut.__annotations__
    return {
        Kind(*map(row.__getitem__, Kind._fields)): HeldOut(*(types[n](row[n]) for n in types))
        for row in rows
    }


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
