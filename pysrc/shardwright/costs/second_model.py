"""A reference or a teacher, as part of the units of the model that it serves.

It runs forward once for each micro-batch. Its blocks are shared out evenly among the student's, so
that they are gathered, and placed on pipeline stages, a block's worth at a time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from shardwright.costs.units import UnitCost
from shardwright.job.settings import Recipe
from shardwright.models.model import Model
from shardwright.models.parts import Kernels, ParameterGroup
from shardwright.models.tuned import unit_groups


def with_second_pass(
    costs: Sequence[UnitCost],
    second: Sequence[UnitCost],
    models: tuple[Model, Model],
    recipe: Recipe,
) -> list[UnitCost]:
    """`second` has the forward-only costs of the second of `models`."""
    joined = []
    for cost, shares in zip(costs, _shares(*models), strict=True):
        parts_s = dict(cost.parts_s)
        added = {name: getattr(cost, name) for name in ("forward", "tensor_collectives")}
        for at, share in shares.items():
            added = {name: own + share * getattr(second[at], name) for name, own in added.items()}
            for name, seconds in second[at].parts_s.items():
                parts_s[name] = parts_s[name] + share * seconds
        launches = sum(share * second[at].launches for at, share in shares.items())
        joined.append(replace(cost, **added, parts_s=parts_s, launches=cost.launches + launches))

    # It runs while the student holds all that it saved. A chunked loss never has all the logits.
    head = joined[1]
    held = [c.forward_working for at, c in enumerate(second) if at != 1 or recipe.loss != "chunked"]
    copies = 2 if recipe.objective == "distill" else 1  # both distributions meet in its loss
    peak = np.maximum(copies * head.outer_forward_working, np.max(held, axis=0))
    joined[1] = replace(head, logits=copies * head.logits, outer_forward_working=peak)
    return joined


def second_groups(own: Model, second: Model, kernels: Kernels) -> Iterator[list[ParameterGroup]]:
    """For each of `own.units`."""
    routes = bool(own.cuts("experts"))
    for shares in _shares(own, second):
        yield [
            group._replace(
                size=group.size * share,
                routed=group.routed and routes,
                matrices=tuple((rows, values * share) for rows, values in group.matrices),
            )
            for at, share in shares.items()
            for group in unit_groups(second.units[at], kernels)
            if own.tied_embeddings or not group.tied
        ]


def _shares(own: Model, second: Model) -> list[dict[int, float]]:
    """For each of `own.units`, how much of each of `second.units` it takes on."""
    if own.layer_unit == second.layer_unit:
        return [{at: 1.0} for at in range(len(own.units))]
    mean = {at: copies / own.layers for at, copies in enumerate(second.copies) if at >= 2}
    return [{0: 1.0}, {1: 1.0}, *[mean] * (len(own.units) - 2)]
