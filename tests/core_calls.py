"""A small, random, valid call for each entry point of the extension."""

import copy
import ctypes
import dataclasses
import inspect

import numpy as np

from shardwright import _core
from shardwright.errors import ArrayError
from shardwright.kernels.pipeline import (
    BEST_SPLIT,
    COMPUTE_FIELDS,
    COMPUTE_STEP_FIELDS,
    EVEN_SPLIT,
    SAME_GPUS,
    SCHEDULES,
    STATE_FIELDS,
    STATE_STEP_FIELDS,
    PipelineJob,
)
from shardwright.kernels.sharding import TRANSFER_FIELDS, Choice, Passes, Weights
from shardwright.kernels.tape.running import OPERATIONS


def indices(values):
    return np.array(values, np.int32)


def number(rng, least, most):
    return int(rng.integers(least, most + 1))


def flag(rng, chance=0.5):
    return bool(rng.random() < chance)


def task_graph(rng):
    tasks = number(rng, 2, 12)
    src, dst = np.nonzero(np.triu(rng.random((tasks, tasks)) < 0.3, 1))
    return {
        "duration": rng.random(tasks),
        "resource": indices(rng.integers(0, 3, tasks)),
        "edge_src": indices(src),
        "edge_dst": indices(dst),
    }


def traced_task_graph(rng):
    return task_graph(rng) | {"trace": flag(rng)}


def memory_changes(rng):
    start = rng.random(5)
    return {
        "task": indices(rng.integers(0, 5, 9)),
        "device": indices(rng.integers(0, 3, 9)),
        "bytes": rng.normal(size=9),
        "start": start,
        "finish": start + rng.random(5),
        "devices": 3,
    }


def chain(rng):
    layers, choices = number(rng, 1, 5), number(rng, 1, 9)
    return {
        "node_cost": rng.random((layers, choices)),
        "edge_cost": rng.random((layers - 1, choices, choices)),
    }


def branches(rng):
    lengths, choices = rng.integers(1, 4, number(rng, 1, 4)), number(rng, 1, 3)
    return {
        "step_cost": [rng.random((length, choices, choices)) for length in lengths],
        "width": [indices(rng.integers(1, 5, (length, choices))) for length in lengths],
        "exit_cost": [rng.random(choices) for _ in lengths] if flag(rng) else None,
        "gpus": 4,
        "work_cap": 2000,
    }


def layer_graph(rng):
    tasks, choices, routes = number(rng, 2, 7), number(rng, 1, 3), number(rng, 1, 3)
    edges = {(task, number(rng, 0, task - 1)) for task in range(1, tasks)}
    edges |= {(number(rng, task + 1, tasks - 1), task) for task in range(tasks - 1)}
    dst, src = zip(*sorted(edges), strict=True)
    return {
        "width": indices(np.tile(2 ** np.arange(choices), (tasks, 1))),
        "own": rng.random((tasks, choices)),
        "src": indices(src),
        "dst": indices(dst),
        "transfer": rng.random((len(edges), routes, choices, choices)) / 4,
        "gpus": number(rng, 4, 8),
        "domain_size": number(rng, 2, 8),
        "work_cap": 2000,
    }


def layer_prices(rng):
    tasks, choices, routes = number(rng, 3, 6), number(rng, 1, 3), number(rng, 1, 3)
    layers, edges = tasks + 2, number(rng, 1, 6)
    return {
        "tasks": tasks,
        "task": indices(rng.integers(1, tasks - 1, layers)),
        "seconds": rng.random((layers, choices)),
        "gpus": rng.integers(1, 5, (layers, choices)),
        "budget": 3 * rng.random(layers),
        "dst": indices(np.sort(rng.integers(1, tasks, edges))),
        "move": rng.integers(0, 2, edges),
        "crossings": indices(rng.integers(0, 3, edges)),
        "send": rng.random((2, routes, choices, choices)),
    }


def step_tables(rng):
    graph = layer_graph(rng)
    tasks, edges = len(graph["own"]), len(graph["src"])
    return {name: graph[name] for name in graph.keys() - {"own", "work_cap"}} | {
        "passes": rng.random((*graph["own"].shape, 10)),
        "bucket": indices(np.sort(rng.integers(0, 3, tasks))),
        "tensor": graph["src"].copy(),
        "returns": indices(rng.integers(0, 2, edges)),
    }


def propose_placements(**arguments):
    return _core.propose_placements(**arguments, dealers=_core.Dealers())


def proposing(rng):
    limits = {"limits": np.array([2, 0.9]), "most_held": 3.0, "cutoff": 50.0, "work_cap": 10**5}
    return dict(sorted(step_tables(rng).items())) | limits | {"room": 4}


def bounding(rng):
    return dict(sorted(step_tables(rng).items())) | {"limit": 0.9, "most_held": 3.0, "known": 50.0}


def uniform_steps(rng):
    tables = step_tables(rng)
    return {"passes": tables["passes"], "bucket": tables["bucket"]}


def curves(rng):
    rows, queries = number(rng, 1, 6), number(rng, 1, 4)
    parts = np.column_stack([np.ones((rows, 4), np.int64), 2 * np.arange(1, rows + 1)])
    asked = [[0, rows, 1, 1, number(rng, 1, 2), 1, number(rng, 1, 15)] for _ in range(queries)]
    timings = np.column_stack([parts, rng.random((rows, 2)).view(np.int64)])
    return {"timings": timings, "queries": np.array(asked)}


def tensor_moves(rng):
    moves = rng.integers(1, 9, (number(rng, 1, 3), 13))
    moves[:, [1, 5, 6, 11, 12]] %= 2
    return {"moves": moves, "splits": rng.integers(1, 4, (2, number(rng, 1, 3), 5))}


def sharding_problem(rng):
    units = number(rng, 1, 4)
    return {
        "passes": rng.random((units, 3, 2, len(Passes._fields))),
        "weights": rng.random((units, 3, len(Weights._fields))),
        "transfers": rng.random((units, number(rng, 1, units), 3, len(TRANSFER_FIELDS))),
        "freedom": indices(rng.random((units, 3)) < 0.8),
        "resident": 1.0,
        "regime": indices([number(rng, 1, 3), 0, number(rng, 0, 1)]),
    }


def sharding_plans(rng):
    problem, plans = sharding_problem(rng), number(rng, 1, 2)
    choices = np.zeros((plans, len(problem["passes"]), len(Choice._fields)), np.int32)
    choices[..., 0] = rng.integers(0, 2, choices.shape[:2])
    return problem | {"choices": choices, "settings": indices([[1, number(rng, 0, 1)]] * plans)}


def sharding_limits(rng):
    limits = [number(rng, 0, 1), number(rng, 1, 2), number(rng, 0, 1), number(rng, 0, 1)]
    return {"cap": rng.uniform(2, 9), "limits": indices(limits)}


def sharding_bound(rng):
    return sharding_problem(rng) | sharding_limits(rng)


def sharding_search(rng):
    work = {"work_cap": 2000, "scouting": bool(number(rng, 0, 1))}
    return sharding_plans(rng) | sharding_limits(rng) | work


def problem_method(name):
    def call(passes, weights, transfers, freedom, resident, regime, **arguments):
        problem = _core.ShardingProblem(passes, weights, transfers, freedom, resident, regime)
        return getattr(problem, name)(**arguments)

    return call


def listed_order(ranks, virtual_stages, micro_batches):
    """Every forward, then every backward."""
    chunks = range(ranks * virtual_stages)
    return indices(
        [
            (rank, work, chunk, micro_batch, 0)
            for rank in range(ranks)
            for work, walk in enumerate((chunks, chunks[::-1]))
            for chunk in walk
            if chunk % ranks == rank
            for micro_batch in range(micro_batches)
        ]
    )


def order_and_shape(rng):
    shape = {name: number(rng, 1, 3) for name in ("ranks", "virtual_stages", "micro_batches")}
    return {"order": listed_order(**shape)} | shape


def pipeline_job(rng, splits=(0, EVEN_SPLIT)):
    schedule = number(rng, 0, len(SCHEDULES) - 1)
    stages = {"gpipe": 1, "1f1b": 1, "zb1p": 1}.get(SCHEDULES[schedule], 2)
    ranks = number(rng, 2, 3)
    shape = (ranks, stages, ranks * number(rng, 2, 4))
    split = rng.integers(1, 3, ranks * stages)
    units = number(rng, 3, 5)
    steps = rng.random((2, len(COMPUTE_STEP_FIELDS))) / 4
    steps[:, COMPUTE_STEP_FIELDS.index("memory_limit")] = rng.choice([30, 1e3])
    pipelines = [
        (schedule, *shape, 0, 2, flag(rng), rng.choice(splits), kinds) for kinds in (0, SAME_GPUS)
    ]
    return {
        "compute": rng.random((2, units, len(COMPUTE_FIELDS))),
        "compute_steps": steps,
        "state": rng.random((2, units, len(STATE_FIELDS))),
        "state_steps": rng.integers(0, 3, (2, len(STATE_STEP_FIELDS))).astype(float),
        "rows": indices([[[0, 1], [1, 0]], [[1, 1], [0, 0]]]),
        "layer_unit": indices(rng.integers(2, units, split.sum())),
        "pipelines": indices(pipelines),
        "splits": indices(split),
        "forward_only": flag(rng, 0.2),
        "order": listed_order(*shape),
        "rank_kinds": indices(rng.integers(0, 2, ranks)),
        "leading_layers": number(rng, 0, split.sum()),
        "plain_rows": indices(rng.integers(0, 2, 2)),
        "recomputed": indices(rng.integers(-1, 3, 2)),
    }


def pipeline_run(rng):
    return pipeline_job(rng, (0, EVEN_SPLIT, BEST_SPLIT)) | {"threads": number(rng, 1, 2)}


def pipeline_evaluation(rng):
    return pipeline_run(rng) | {"headroom": 10 * rng.random()}


def pipeline_search(rng):
    return pipeline_run(rng) | {
        "weight": rng.uniform(1, 2, 2),
        "identity": indices(rng.integers(0, 2, 2)),
        "family": indices(rng.integers(0, 2, 2)),
        "top": number(rng, 1, 3),
        "needed": number(rng, 0, 2),
        "families": number(rng, 0, 2),
        "least_memory": flag(rng, 0.2),
        "exhaustive": flag(rng),
        "cutoff": rng.uniform(0, 1000),
        "budget": number(rng, 0, 1) * 10_000,
        "reach": rng.uniform(1, 2),
        "work_cap": rng.choice([100, 2**62]).item(),
        "report": None,
    }


def pipeline_cutoffs(rng):
    return pipeline_run(rng) | {"cutoff": rng.uniform(0, 300, 2), "reach": rng.uniform(1, 2)}


def job_method(name):
    def call(**arguments):
        tables = [arguments.pop(field.name) for field in dataclasses.fields(PipelineJob)]
        return getattr(_core.PipelineJob(*tables), name)(**arguments)

    return call


def call_c(slot, *arguments):
    """Calls a function of the table in csrc/bindings/c_api.h."""
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )(_core.C_API)
    table = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )(_core.C_API, name)
    values = [a.ctypes.data_as(ctypes.c_void_p) if hasattr(a, "ctypes") else a for a in arguments]
    error = ctypes.create_string_buffer(4096)
    if ctypes.CFUNCTYPE(ctypes.c_int)(table[slot])(*values, error) != 0:
        raise ArrayError(error.value.decode())


def c_simulate(duration, resource, edge_src, edge_dst):
    tasks, edges = ctypes.c_size_t(len(duration)), ctypes.c_size_t(len(edge_src))
    found = np.zeros_like(duration), np.zeros_like(duration), np.zeros(1)
    call_c(0, tasks, duration, resource, edges, edge_src, edge_dst, *found)
    return found


def c_solve_chain(node_cost, edge_cost):
    found = np.zeros(len(node_cost), np.int32), np.zeros(1)
    call_c(1, *map(ctypes.c_size_t, node_cost.shape), node_cost, edge_cost, *found)
    return found


def c_schedule_branches(step_cost, width, exit_cost, gpus, work_cap):
    layers = indices([len(branch) for branch in width])
    exits = exit_cost and np.array(exit_cost)
    costs = np.concatenate(step_cost), np.concatenate(width), exits
    found = np.zeros(layers.sum(), np.int32), np.zeros(layers.sum()), np.zeros(1), indices([0])
    sizes = ctypes.c_size_t(len(layers)), layers, ctypes.c_size_t(width[0].shape[1])
    call_c(2, *sizes, *costs, ctypes.c_int32(gpus), ctypes.c_int64(work_cap), *found)
    return found


def tape_steps(rng):
    steps = indices(rng.integers(0, 6, (number(rng, 1, 9), 5)))
    steps[:, 0] = rng.integers(0, len(OPERATIONS), len(steps))
    return {"steps": steps, "registers": rng.random((6, number(rng, 1, 5)))}


def run_steps(steps, registers):
    """It writes to its registers, and any number may come of a step."""
    _core.run_steps(steps, copy.copy(registers))


def table_of_counts(rng):
    rows = number(rng, 1, 9)
    return {"columns": list(rng.integers(0, 3, (number(rng, 1, 4), rows))), "rows": rows}


def weighted_rows(rng):
    ends = indices(np.cumsum(rng.integers(0, 4, number(rng, 1, 5))))
    terms = {"rows": indices(rng.integers(0, 6, ends[-1])), "weights": rng.random(ends[-1])}
    values = rng.random((6, number(rng, 1, 5)))
    return {"values": values, "ends": ends, **terms, "largest": bool(rng.integers(2))}


def combine_rows(**arguments):
    """A sum with a NaN in it is NaN."""
    _core.combine_rows(**arguments)


CALLS = {
    "distinct_rows": (_core.distinct_rows, table_of_counts),
    "combine_rows": (combine_rows, weighted_rows),
    "run_steps": (run_steps, tape_steps),
    "simulate": (_core.simulate, traced_task_graph),
    "watermark": (_core.watermark, memory_changes),
    "solve_chain": (_core.solve_chain, chain),
    "schedule_branches": (_core.schedule_branches, branches),
    "read_curves": (_core.read_curves, curves),
    "moved_values": (_core.moved_values, tensor_moves),
    "propose_placements": (propose_placements, proposing),
    "bound_placements": (_core.bound_placements, bounding),
    "replay_uniform": (_core.replay_uniform, uniform_steps),
    "tables_within_budgets": (_core.tables_within_budgets, layer_prices),
    "plan_graph": (_core.plan_graph, layer_graph),
    "ShardingProblem.price": (problem_method("price"), sharding_plans),
    "ShardingProblem.least_bytes": (problem_method("least_bytes"), sharding_problem),
    "ShardingProblem.least_seconds": (problem_method("least_seconds"), sharding_bound),
    "ShardingProblem.search": (problem_method("search"), sharding_search),
    "check_order": (_core.check_order, order_and_shape),
    "PipelineJob.evaluate": (job_method("evaluate"), pipeline_evaluation),
    "PipelineJob.search": (job_method("search"), pipeline_search),
    "PipelineJob.memory_by_category": (job_method("memory_by_category"), pipeline_job),
    "PipelineJob.promising": (job_method("promising"), pipeline_cutoffs),
    "PipelineJob.order": (job_method("order"), pipeline_job),
    "PipelineJob.lower": (job_method("lower"), pipeline_job),
}
# C takes bare pointers, so their callers answer for shapes and types, and the core for values.
C_CALLS = {
    "C_API.simulate": (c_simulate, task_graph),
    "C_API.solve_chain": (c_solve_chain, chain),
    "C_API.schedule_branches": (c_schedule_branches, branches),
}


def entry_points():
    for name, member in vars(_core).items():
        if inspect.isclass(member):
            yield from (f"{name}.{method}" for method in vars(member) if method[0] != "_")
        elif callable(member):
            yield name
