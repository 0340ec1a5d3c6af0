"""The shapes of pipeline that each schedule can run."""

from collections.abc import Iterator

import numpy as np

from shardwright.job.job import Job
from shardwright.job.schedules import TRAITS
from shardwright.kernels.arrays import Flags
from shardwright.planners.layouts.columns import NAMED_VALUES, Columns
from shardwright.planners.layouts.validity.order import Order
from shardwright.planners.layouts.validity.rule import Rule, Tier

_INTERLEAVED = NAMED_VALUES["schedule"].index("interleaved")


def shape_rules(job: Job, c: Columns) -> Iterator[Rule]:
    looped, v_shaped, any_chunks, needs_pipeline, in_rounds, needs_filling = np.array(TRAITS)[
        c.schedule
    ].T
    yield Rule(
        ~v_shaped | (c.virtual_stages == 2),
        "a V-shaped schedule needs exactly 2 virtual stages",
        "schedule virtual_stages",
        "Change one of them",
    )
    yield Rule(
        any_chunks | (looped == (c.virtual_stages > 1)),
        "a looped or interleaved schedule needs 2 or more virtual stages, and the others exactly 1",
        "schedule virtual_stages",
        "Change one of them",
    )
    yield Rule(
        (c.pp > 1) | ~(needs_pipeline | (c.virtual_stages > 1)),
        "virtual stages and zero-bubble schedules need a pipeline",
        "pp",
        "Use pp 2 or more",
    )
    yield from _round_rules(job, c, in_rounds)
    yield Rule(
        ~needs_filling | (c.micro_batches >= c.pp * c.virtual_stages),
        "this schedule needs at least 2 × pp micro-batches",
        "schedule pp micro_batches",
        "Raise the global batch, or lower micro_batch or pp",
    )


def _round_rules(job: Job, c: Columns, in_rounds: Flags) -> Iterator[Rule]:
    rules, shown = job.framework.rules, "schedule pp micro_batches"
    fix, whole = "Change the global batch, micro_batch or the schedule", c.schedule == _INTERLEAVED
    uneven = whole & rules.uneven_rounds
    yield Rule(
        ~uneven | (c.micro_batches >= c.pp),
        "this schedule needs at least pp micro-batches",
        shown,
        fix,
        Tier.FRAMEWORK,
    )
    yield Rule(
        ~in_rounds | uneven | rules.flexible_rounds | (c.micro_batches % c.pp == 0),
        "with this schedule, pp must divide the number of micro-batches",
        shown,
        fix,
        Tier.FRAMEWORK,
    )
    even = ~in_rounds | (c.micro_batches % np.maximum(c.micro_batches // c.pp, 1) == 0)
    for excused, tier in ((whole, Tier.ARITHMETIC), (uneven, Tier.FRAMEWORK)):
        yield Rule(
            even | excused,
            "with this schedule, the micro-batches must divide evenly into micro_batches // pp "
            "rounds",
            shown,
            "Make micro_batches a multiple of pp",
            tier,
        )


def order_rules(job: Job, c: Columns, order: Order | None) -> Iterator[Rule]:
    others = c.schedule != NAMED_VALUES["schedule"].index("custom")
    yield Rule(
        others == (order is None),
        "schedule custom needs an order of passes, and no other schedule takes one",
        "",
        "Give the path of a CSV file as simulate's schedule",
    )
    if order is None:
        return
    yield Rule(
        (c.pp == order.ranks) & (c.virtual_stages == order.virtual_stages),
        f"the schedule has {order.ranks} ranks with {order.virtual_stages} stages on each",
        "pp virtual_stages",
        "Leave both out",
    )
    yield Rule(
        c.micro_batches == order.micro_batches,
        f"the schedule has {order.micro_batches} micro-batches, which must be the global batch "
        "over dp × micro_batch",
        "global_batch dp micro_batch",
        lambda row: (
            "Change micro_batch, or use a global batch of "
            f"{order.micro_batches * row['dp'] * row['micro_batch']}"
        ),
    )
    yield Rule(
        others | order.trains | job.recipe.forward_only,
        "the schedule has no backward passes",
        "",
        "Add them, or use forward_only",
    )
