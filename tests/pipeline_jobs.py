"""Pipelines with made-up costs, and a slow replay that shares no code with the core."""

import re

import numpy as np

from shardwright.kernels.pipeline import (
    BEST_SPLIT,
    COMPUTE_FIELDS,
    COMPUTE_STEP_FIELDS,
    SAME_GPUS,
    SCHEDULES,
    STATE_FIELDS,
    STATE_STEP_FIELDS,
    PipelineJob,
)
from shardwright.planners.layouts.validity.order import names_by_rank

NAMED = SCHEDULES[:-2]
UNIT_FIELDS = COMPUTE_FIELDS + STATE_FIELDS
STEP_FIELDS = COMPUTE_STEP_FIELDS + STATE_STEP_FIELDS
SIZES = (
    COMPUTE_FIELDS[COMPUTE_FIELDS.index("inputs") :] + STATE_FIELDS[STATE_FIELDS.index("weights") :]
)


def exists(name, ranks, virtual, micro_batches):
    in_rounds = virtual > 1 and micro_batches % max(micro_batches // ranks, 1) == 0
    return {
        "zb1p": virtual == 1 and ranks > 1,
        "interleaved": virtual > 1,
        "interleaved_zb": in_rounds,
        "looped_bfs": virtual > 1,
        "zbv": virtual == 2,
        "dualpipev": virtual == 2 and micro_batches >= 2 * ranks,
        "auto": True,
    }.get(name, virtual == 1)


def job_of(units, steps, layers, pipelines, split=(), rank_kinds=()):
    """Each pipeline, (name, ranks, virtual stages, micro-batches, blocking), runs every row.

    `layers` is a count or each layer's unit. With `rank_kinds`, the rows are one setting's GPUs.
    """
    rows = np.arange(len(steps), dtype=np.int32).repeat(2)
    rows = rows.reshape((1, -1, 2) if len(rank_kinds) else (-1, 1, 2))
    offsets = (0 if len(split) else BEST_SPLIT, 0 if len(rank_kinds) else SAME_GPUS)
    shapes = [
        (SCHEDULES.index(n), p, v, m, 0, len(rows), block, *offsets)
        for n, p, v, m, block in pipelines
    ]
    compute, state = np.split(units, [len(COMPUTE_FIELDS)], axis=-1)
    compute_steps, state_steps = np.split(steps, [len(COMPUTE_STEP_FIELDS)], axis=-1)
    return PipelineJob(
        compute=compute,
        compute_steps=compute_steps,
        state=state,
        state_steps=state_steps,
        rows=rows,
        layer_unit=np.array([2] * layers if np.isscalar(layers) else layers, np.int32),
        pipelines=np.array(shapes, np.int32),
        splits=np.array(split, np.int32),
        forward_only=False,
        rank_kinds=np.array(rank_kinds, np.int32),
    )


def costs_of(embedding=(), head=(), blocks=((),), **step):
    """One row from fields by name. A send among `step` holds for every unit."""
    step = {"memory_limit": 1e9} | step
    units = [step | dict(unit) for unit in (embedding, head, *blocks)]
    return (
        np.array([[[unit.get(name, 0) for name in UNIT_FIELDS] for unit in units]], float),
        np.array([[step.get(name, 0) for name in STEP_FIELDS]], float),
    )


def plain_job(name, ranks, virtual, micro_batches, times=(1, 1, 1), split=None, **step):
    """A layer takes `times` for F, I and W, and holds one byte from its F to its last gradient."""
    split = split or [1] * (ranks * virtual)
    block = dict(zip(("forward", "input_gradient", "weight_gradient"), times, strict=True))
    costs = costs_of(blocks=[block | {"activations": 1, "deferred": 1}], **step)
    return job_of(*costs, sum(split), [(name, ranks, virtual, micro_batches, 0)], split)


def random_costs(rng, settings, limit, blocks=1):
    """Every field is at random, and often zero, so that each matters alone in some case."""
    units = rng.random((settings, 2 + blocks, len(UNIT_FIELDS)))
    units[..., 3:] *= rng.random(len(UNIT_FIELDS) - 3) < 0.5
    units[:, :2] *= rng.choice([0, 0.5, 3], (1, 2, 1))
    units[:, 2:, UNIT_FIELDS.index("activations")] = rng.random((settings, blocks))
    sizes = np.isin(UNIT_FIELDS, SIZES)
    units[..., sizes] = np.rint(100 * units[..., sizes])
    steps = rng.random((settings, len(STEP_FIELDS))) * (rng.random(len(STEP_FIELDS)) < 0.5)
    steps[:, STEP_FIELDS.index("stages_per_domain")] = 2
    steps[:, STEP_FIELDS.index("memory_limit")] = limit
    return units, steps


def order_of(job):
    return names_by_rank(job.first_order())


def slow_replay(rows, times=(1, 1, 1), split=None):
    """The makespan, and the most layers × micro-batches that each rank holds."""
    forward, inputs, weights = times
    length = {"F": forward, "I": inputs, "W": weights, "B": inputs + weights}
    queues = [[_passes_in(cell) for cell in row] for row in rows]
    every = [one for queue in queues for cell in queue for one in cell]
    last = max(stage for _, stage, _ in every)
    finish = {("F", -1, i): 0 for _, _, i in every}
    clock, held, peak = ([0] * len(rows) for _ in range(3))

    def needs(work, stage, i):
        gradient = ("F", stage, i) if stage == last else ("I", stage + 1, i)
        return {"F": ("F", stage - 1, i), "W": ("I", stage, i)}.get(work, gradient)

    def run(rank, cell):
        inputs = {needs(*one) for one in cell} - set(cell)
        if not inputs <= finish.keys():
            return False
        clock[rank] = max(clock[rank], *(finish[one] for one in inputs))
        for work, stage, _ in cell:
            layers = split[stage] if split else 1
            clock[rank] += layers * length[work]
            held[rank] += layers * {"F": 1, "I": 0}.get(work, -1)
            peak[rank] = max(peak[rank], held[rank])
        finish.update({(work.replace("B", "I"), stage, i): clock[rank] for work, stage, i in cell})
        return True

    while any(queues):
        ran = [queue.pop(0) for rank, queue in enumerate(queues) if queue and run(rank, queue[0])]
        assert ran, "deadlock"
    return max(clock), peak


def _passes_in(cell):
    """A pair waits for both inputs, and hands on both results at its end."""
    found = re.findall(r"(\d+)([FBIW])(\d+)", cell)
    return [(work, int(stage), int(i)) for stage, work, i in found]
