"""Find the best way to split training over GPUs, and predict step time and memory."""

from shardwright.burst import BurstPlan, plan_burst
from shardwright.calibration.calibrating import calibrate
from shardwright.calibration.validation import validate
from shardwright.costs import Collective, CostModel
from shardwright.errors import InputError, NothingFitsError, ShardwrightError
from shardwright.export import Export, Plan, PlanComparison, compare_plans, export_plan, load_plan
from shardwright.hardware import Calibration, Hardware, OpTimes, load_calibration, load_hardware
from shardwright.layouts import Layout, LayoutPlan, LayoutSearch, plan, simulate, simulate_many
from shardwright.models.graph import GraphBuilder, LayerGraph, load_graph
from shardwright.models.transformer import Transformer, load_model
from shardwright.pytorch import from_torch, profile_layers, taking_factories
from shardwright.pytorch.apply import apply_sharding
from shardwright.report import plot, write_report
from shardwright.sharding import (
    MemoryTimeline,
    ShardingPlan,
    memory_timeline,
    plan_sharding,
)
from shardwright.sharding.memory import counts_in_half
from shardwright.sharding.planner import plans_in_half
from shardwright.sweeps import Sweep, run_sweep
from shardwright.timeline import TaskGraph, Timeline
from shardwright.version import VERSION

__version__ = VERSION

plan_burst = taking_factories(plan_burst)
plan_sharding = taking_factories(plan_sharding, plans_in_half)
memory_timeline = taking_factories(memory_timeline, counts_in_half)

__all__ = [
    "BurstPlan",
    "Calibration",
    "Collective",
    "CostModel",
    "Export",
    "GraphBuilder",
    "Hardware",
    "InputError",
    "LayerGraph",
    "Layout",
    "LayoutPlan",
    "LayoutSearch",
    "MemoryTimeline",
    "NothingFitsError",
    "OpTimes",
    "Plan",
    "PlanComparison",
    "ShardingPlan",
    "ShardwrightError",
    "Sweep",
    "TaskGraph",
    "Timeline",
    "Transformer",
    "apply_sharding",
    "calibrate",
    "compare_plans",
    "export_plan",
    "from_torch",
    "load_calibration",
    "load_graph",
    "load_hardware",
    "load_model",
    "load_plan",
    "memory_timeline",
    "plan",
    "plan_burst",
    "plan_sharding",
    "plot",
    "profile_layers",
    "run_sweep",
    "simulate",
    "simulate_many",
    "validate",
    "write_report",
]
