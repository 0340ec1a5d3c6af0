"""The layouts at many sizes at once, listed and priced when they are needed."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from shardwright.errors import NoValidLayoutError
from shardwright.job.job import Job
from shardwright.kernels.arrays import Floats, Indices
from shardwright.planners.layouts.columns import Columns
from shardwright.planners.layouts.listing import space
from shardwright.planners.layouts.listing.catalog import Space
from shardwright.planners.layouts.listing.space import Axes
from shardwright.planners.layouts.searching.ranking import Ranker
from shardwright.planners.layouts.searching.recipes import RecipeJob

Sizes: TypeAlias = Sequence[tuple[int, int]]
"""Pairs of a GPU count and a length."""

FEW_SETTINGS = 20_000
"""So many can be listed with all their variants."""

_MOST_SETTINGS_KEPT = 4_000_000
_NO_RULE_READS = ("loss", "kernels", "gpu_hour_price")
"""Nor does any read the kind of GPU, so jobs that differ only in these share a listing."""


class Listing:
    def __init__(self, job: Job, axes: Axes, sizes: Sizes) -> None:
        self._axes, self._rankers = axes, dict[RecipeJob, Ranker]()
        gpus, seq_len = np.array(sizes).T
        self._keys = seq_len << 32 | gpus
        self._catalog = catalog = space.list_at_sizes(job, axes, gpus, seq_len)
        self._batch_places = self.places_of(catalog.batches)
        has_splits = (catalog.pipelines.pp * catalog.pipelines.virtual_stages > 1).any()
        self._variants: Space | None = None
        if not has_splits and catalog.sizes.sum() <= FEW_SETTINGS:
            whole = catalog.whole
            if space.varies_experts(job, axes):
                whole = space.list_expert_variants(job, axes, whole)
            self._variants = space.list_variants(job, axes, whole)

    @property
    def is_complete(self) -> bool:
        """It has every variant, and no layout has a choice of splits."""
        return self._variants is not None

    @property
    def rows_held(self) -> int:
        spaces = {id(ranker.space): ranker.space for ranker in self._rankers.values()}
        return len(self._batch_places) + sum(len(each.settings) for each in spaces.values())

    def places_of(self, settings: Columns) -> Indices:
        """For each setting, the place of its size."""
        order = np.argsort(self._keys).astype(np.int32)
        return order[np.searchsorted(self._keys[order], settings.seq_len << 32 | settings.gpus)]

    def count(self, paces: Floats) -> int:
        """The settings at the places whose pace is above 0."""
        if self._variants is not None:
            return int(np.count_nonzero(paces[self.places_of(self._variants.settings)]))
        return int(self._catalog.sizes[paces[self._batch_places] > 0].sum())

    def ranker(self, recipe: RecipeJob, paces: Floats) -> Ranker:
        """It has every setting that could meet the pace of its place."""
        each = paces[self._batch_places]
        if (ranker := self._rankers.get(recipe)) is not None:
            ranker = ranker.within(each)
        elif self._variants is not None:
            ranker = Ranker(recipe, self._axes, self._variants)
        else:
            ranker = Ranker.of(recipe, self._axes, self._catalog, each)
        self._rankers[recipe] = ranker
        return ranker


class Listings:
    """Keeps those that were used last, up to a size."""

    def __init__(self, axes: Axes) -> None:
        self.axes, self._kept = axes, dict[tuple[Any, ...], Listing | None]()

    def of(self, job: Job, sizes: Sizes) -> Listing | None:
        """None if no layout is valid."""
        ruled = tuple(value for name, value in job.recipe if name not in _NO_RULE_READS)
        key, kept = (tuple(sizes), job.mix, job.framework.name, ruled), self._kept
        if key in kept:
            kept[key] = kept.pop(key)
            return kept[key]
        while sum(each.rows_held for each in kept.values() if each) > _MOST_SETTINGS_KEPT:
            del kept[next(iter(kept))]
        try:
            kept[key] = Listing(job, self.axes, sizes)
        except NoValidLayoutError:
            kept[key] = None
        return kept[key]
