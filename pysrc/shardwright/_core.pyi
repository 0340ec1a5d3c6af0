from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float64]
_Indices: TypeAlias = NDArray[np.int32]

# c_api
C_API: object

# burst
DEFAULT_WORK_CAP: int
MAX_TABLE_ENTRIES: int

def solve_chain(node_cost: _Floats, edge_cost: _Floats) -> tuple[float, _Indices]: ...
def schedule_branches(
    step_cost: list[_Floats],
    width: list[_Indices],
    exit_cost: list[_Floats] | None,
    gpus: int,
    work_cap: int,
) -> tuple[float, list[_Indices], list[_Floats], bool, float]: ...
def read_curves(
    timings: NDArray[np.int64], queries: NDArray[np.int64]
) -> tuple[_Floats, _Indices]: ...
def moved_values(moves: NDArray[np.int64], splits: NDArray[np.int64]) -> _Floats: ...

class _Pybind11Type(type): ...

class Dealers(metaclass=_Pybind11Type):
    def __init__(self) -> None: ...

def propose_placements(
    width: _Indices,
    passes: _Floats,
    bucket: _Indices,
    src: _Indices,
    dst: _Indices,
    tensor: _Indices,
    returns: _Indices,
    transfer: _Floats,
    gpus: int,
    domain_size: int,
    room: int,
    limits: _Floats,
    most_held: float,
    cutoff: float,
    work_cap: int,
    dealers: Dealers,
) -> tuple[_Floats, _Indices, int]: ...
def bound_placements(
    width: _Indices,
    passes: _Floats,
    bucket: _Indices,
    src: _Indices,
    dst: _Indices,
    tensor: _Indices,
    returns: _Indices,
    transfer: _Floats,
    gpus: int,
    domain_size: int,
    limit: float,
    most_held: float,
    known: float,
) -> float: ...
def replay_uniform(passes: _Floats, bucket: _Indices) -> _Floats: ...
def tables_within_budgets(
    tasks: int,
    task: _Indices,
    seconds: _Floats,
    gpus: NDArray[np.int64],
    budget: _Floats,
    dst: _Indices,
    move: NDArray[np.int64],
    crossings: _Indices,
    send: _Floats,
) -> tuple[_Indices, _Floats, _Floats]: ...
def plan_graph(
    width: _Indices,
    own: _Floats,
    src: _Indices,
    dst: _Indices,
    transfer: _Floats,
    gpus: int,
    domain_size: int,
    work_cap: int,
) -> tuple[_Indices, float, float, float, bool, bool]: ...

# distinct
def distinct_rows(
    columns: list[NDArray[np.int64]], rows: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]: ...
def combine_rows(
    values: _Floats, ends: _Indices, rows: _Indices, weights: _Floats, largest: bool
) -> _Floats: ...

# engine
MAX_TASKS: int

def simulate(
    duration: _Floats, resource: _Indices, edge_src: _Indices, edge_dst: _Indices, trace: bool
) -> tuple[_Floats, _Floats, float, _Indices]: ...
def watermark(
    task: _Indices, device: _Indices, bytes: _Floats, start: _Floats, finish: _Floats, devices: int
) -> tuple[_Indices, _Floats, _Floats, _Floats]: ...

# sharding
MAX_SHARDING_UNITS: int
MAX_SHARDING_DEPTH: int
MOST_SHARDING_CYCLES: int
CUT_PARTS: int

class ShardingProblem(metaclass=_Pybind11Type):
    def __init__(
        self,
        passes: _Floats,
        weights: _Floats,
        transfers: _Floats,
        freedom: _Indices,
        resident: float,
        regime: _Indices,
    ) -> None: ...
    def price(self, choices: _Indices, settings: _Indices) -> tuple[_Floats, _Floats]: ...
    def least_bytes(self) -> float: ...
    def least_seconds(self, cap: float, limits: _Indices) -> float: ...
    def search(
        self,
        choices: _Indices,
        settings: _Indices,
        cap: float,
        limits: _Indices,
        work_cap: int,
        scouting: bool,
    ) -> tuple[_Indices, _Indices, float, bool, int]: ...

# pipeline
MAX_CHUNKS: int
MAX_PASSES: int

_Outcomes: TypeAlias = tuple[_Indices, _Floats, _Indices]

def check_order(order: _Indices, ranks: int, virtual_stages: int, micro_batches: int) -> None: ...

class PipelineJob(metaclass=_Pybind11Type):
    def __init__(
        self,
        compute: _Floats,
        compute_steps: _Floats,
        state: _Floats,
        state_steps: _Floats,
        rows: _Indices,
        layer_unit: _Indices,
        pipelines: _Indices,
        splits: _Indices,
        forward_only: bool,
        order: _Indices,
        rank_kinds: _Indices,
        leading_layers: int,
        plain_rows: _Indices,
        recomputed: _Indices,
    ) -> None: ...
    def order(self) -> _Indices: ...
    def evaluate(self, threads: int, headroom: float) -> _Outcomes: ...
    def search(
        self,
        weight: _Floats,
        identity: _Indices,
        family: _Indices,
        top: int,
        needed: int,
        families: int,
        least_memory: bool,
        exhaustive: bool,
        cutoff: float,
        budget: int,
        reach: float,
        work_cap: int,
        threads: int,
        report: Callable[[float], object] | None,
    ) -> tuple[_Outcomes, int, float]: ...
    def promising(self, cutoff: _Floats, reach: float, threads: int) -> _Indices: ...
    def memory_by_category(self) -> _Floats: ...
    def lower(
        self,
    ) -> tuple[
        _Floats, _Indices, _Indices, _Indices, _Indices, _Indices, _Indices, _Indices, _Floats
    ]: ...

# tape
def run_steps(steps: _Indices, registers: _Floats) -> None: ...
