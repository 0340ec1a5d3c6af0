"""Prices the rows for many searches of a recipe at once, as a call costs as much as 500 rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardwright.job.job import Job
from shardwright.kernels.arrays import distinct_rows
from shardwright.planners.layouts.listing.catalog import Catalog, Space
from shardwright.planners.layouts.listing.space import Axes, list_at_sizes
from shardwright.planners.layouts.pricing.tables import work_key
from shardwright.planners.layouts.searching.ranking import Ranker
from shardwright.planners.layouts.searching.recipes import RecipeJob
from shardwright.planners.layouts.searching.screen import Screen

_FEWEST_SEARCHES = 8
_MOST_SETTINGS_EACH = 2000


class Outlook(NamedTuple):
    """Settings that have most of those rows between them. A search prices any that it lacks."""

    axes: Axes
    catalog: Catalog
    space: Space

    @classmethod
    def of(cls, job: Job, searches: Sequence[Axes]) -> "Outlook | None":
        """The searches differ only in their sizes. None, if few of the rows would be used."""
        if len(searches) < _FEWEST_SEARCHES or job.chain.cuts("experts") or job.recipe.uses_host:
            return None
        batches = sorted({batch for own in searches for batch in own.global_batch})
        sizes = np.array(sorted({(own.gpus, own.seq_len) for own in searches}))
        if len(batches) * len(sizes) > 2 * len(searches):
            return None
        axes = searches[0].replace(global_batch=batches)
        catalog = list_at_sizes(job, axes, *sizes.T)
        b, wanted = catalog.batches, np.zeros_like(catalog.cp_modes)
        computing = distinct_rows(*work_key(job, b), b.pp > 1)[0]
        sharding = distinct_rows(b.gpus, b.tp, b.pp, b.micro_batches == 1)[0]
        wanted[sharding, catalog.cp_modes[sharding].argmax(axis=1)] = True
        wanted[computing] = True
        if catalog.sizes[computing].sum() > _MOST_SETTINGS_EACH * len(searches):
            return None
        floored = replace(catalog, batches=b.take(np.sort(computing)))
        return cls(axes, floored, catalog.part(wanted))

    def price(self, recipe: RecipeJob) -> None:
        _ = Ranker(recipe, self.axes, self.space).tables
        if Screen.may_suit(recipe.job):
            Screen(recipe.job, self.catalog, recipe.priced)
