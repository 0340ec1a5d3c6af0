"""The recipes that a search tries on a job."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import product
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from shardwright.errors import InputError
from shardwright.files.checked import split_list
from shardwright.job.job import Job
from shardwright.job.settings import Recipe, partial_recipe
from shardwright.planners.layouts.listing.catalog import Catalog
from shardwright.planners.layouts.listing.space import Axes, list_layouts
from shardwright.planners.layouts.pricing.priced_rows import PricedRows
from shardwright.planners.layouts.searching.switch_sets import SWITCHES, expert_sets

FRAMEWORK_LISTS = {"offload": "offload", "loss": "losses", "kernels": "kernels"}
"""These leave what is learned as it is, so they are tried unasked. Each has its list in `Rules`."""
SEARCHED = (*FRAMEWORK_LISTS, "precision", "weight_precision", "optimizer")

_STATE_READS = attrgetter(*Recipe.model_fields.keys() - {"loss", "kernels", *SWITCHES})

Choices: TypeAlias = tuple[tuple[str, tuple[Any, ...]], ...]
"""The settings that the user gave several values, with those values."""


@dataclass(frozen=True, eq=False)
class RecipeJob:
    """It keeps what searches price, so they should share one."""

    job: Job
    chosen: tuple[str, ...] = ()
    """The settings in which the search moved it from the default."""
    priced: PricedRows = field(default_factory=PricedRows)
    catalogs: dict[Axes, Catalog] | None = None
    """Those of earlier searches, if it was told to keep them."""
    reliefs: dict[Any, dict[str, Any]] = field(default_factory=dict)
    """The switches that it can have, for each relief that has been asked about."""
    most_bytes: float = math.inf
    """No rank may allocate more, whatever its GPU has."""
    _switched: dict[Any, "RecipeJob"] = field(default_factory=dict)

    def catalog(self, axes: Axes) -> Catalog:
        if self.catalogs is None:
            return list_layouts(self.job, axes)
        if axes not in self.catalogs:
            self.catalogs[axes] = list_layouts(self.job, axes)
        return self.catalogs[axes]

    def with_switches(self, switches: Mapping[str, Any]) -> "RecipeJob":
        if (key := tuple(switches.items())) not in self._switched:
            job, chosen = self.job.changed(**switches), dict.fromkeys((*self.chosen, *switches))
            self._switched[key] = RecipeJob(job, tuple(chosen), _priced_for(job, [self]))
        return self._switched[key]


class Recipes(NamedTuple):
    jobs: list[RecipeJob]
    """Fewest changes first, as the earlier one wins a tie."""
    notes: tuple[str, ...]


def listed(name: str, given: Any) -> tuple[Any, ...]:
    """A setting's checked values, each once, from a list or from words with commas between.

    >>> listed("offload", "none, optimizer+weights"), listed("optimizer", ["adamw", "adam"])
    (('none', 'weights+optimizer'), ('adamw',))
    """
    values = split_list(name, given) if isinstance(given, str) and "," in given else given
    if isinstance(values, str) or not isinstance(values, Iterable):
        partial_recipe({name: values})
        return (values,)
    distinct: dict[Any, Any] = {}
    for value in values:
        checked = getattr(partial_recipe({name: value}), name)
        # A job tells `mixed` from `bf16`, and `adamw` from `adam`, by how they were spelt.
        distinct.setdefault(checked, value if name in ("precision", "optimizer") else checked)
    if not distinct:
        raise InputError(f"{name} lists no value; give one, or leave it out.")
    return tuple(distinct.values())


def split_choices(options: Mapping[str, Any]) -> tuple[dict[str, Any], Choices]:
    """The options that have one value, and those that have several."""
    lists = {name: listed(name, options[name]) for name in SEARCHED if name in options}
    single = {name: values[0] if len(values) == 1 else None for name, values in lists.items()}
    return {**options, **single}, tuple(item for item in lists.items() if len(item[1]) > 1)


def recipes_of(job: Job, choices: Choices = ()) -> Recipes:
    """Those that cannot exist are left out. If that is all of them, it raises InputError."""
    lists = dict(choices)
    for name, key in FRAMEWORK_LISTS.items():
        if name not in (*lists, *job.given, *job.without_effect):
            offered = (getattr(job.recipe, name), *getattr(job.framework.rules, key))
            lists[name] = tuple(dict.fromkeys(offered))

    jobs, refusals = list[RecipeJob](), {}
    for values in product(*lists.values()):
        tried = dict(zip(lists, values, strict=True))
        try:
            changed, moved = _with(job, tried, unasked=lists.keys() - dict(choices).keys())
            jobs.append(RecipeJob(changed, moved, _priced_for(changed, jobs)))
        except InputError as error:
            refusals[tuple(tried.items())] = error
    if not jobs:
        raise next(iter(refusals.values()))

    notes = []
    for name, values in choices:
        for value in values:
            errors = [error for tried, error in refusals.items() if (name, value) in tried]
            if len(errors) * len(values) == len(jobs) + len(refusals):
                notes.append(f"{name} {value} was left out: {errors[0]}")
    jobs += [each.with_switches(own) for each in jobs for own in expert_sets(each.job)]
    return Recipes(sorted(jobs, key=lambda each: len(each.chosen)), tuple(notes))


def _with(job: Job, tried: Mapping[str, Any], unasked: set[str]) -> tuple[Job, tuple[str, ...]]:
    """What nobody asked for stays unsaid if it is the default."""
    said = {n: v for n, v in tried.items() if n not in unasked or v != getattr(job.recipe, n)}
    changed = job.changed(**said) if said else job
    moved = [name for name in said if getattr(changed.recipe, name) != getattr(job.recipe, name)]
    return changed, tuple(moved)


def _priced_for(job: Job, others: Iterable[RecipeJob]) -> PricedRows:
    """It shares the rows of state with another recipe of the job, if those are the same."""
    for other in others:
        if _STATE_READS(other.job.recipe) == _STATE_READS(job.recipe) and all(
            a.constants == b.constants for a, b in zip(job.by_gpu, other.job.by_gpu, strict=True)
        ):
            return PricedRows(state=other.priced.state)
    return PricedRows()
