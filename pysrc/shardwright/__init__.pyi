from . import kernels
from .calibration.calibrating import calibrate
from .calibration.validation import validate
from .checking.result import LaunchCheck
from .checking.suggestions import Suggestion
from .costs import Collective, CostModel
from .errors import InputError, NothingFitsError, ShardwrightError
from .explorer.server import explore
from .frameworks.result import Export
from .hardware import Calibration, Hardware, OpTimes, load_calibration, load_hardware
from .job.job import Job
from .job.layout import Layout
from .models import parts
from .models.graph import GraphBuilder, LayerGraph, load_graph
from .models.model import Model, Unit
from .models.transformer import Transformer
from .planners.burst import BurstPlan
from .planners.layouts import LayoutPlan, LayoutSearch
from .planners.loading import compare_plans, load_plan
from .planners.sharding import MemoryTimeline, ShardingPlan
from .plans.comparison import PlanComparison
from .plans.plan import Plan
from .pytorch import from_torch, from_transformers, profile_layers
from .pytorch.apply import accumulate, apply_burst, apply_sharding, clip_grad_norm_
from .pytorch.configs.sources import load_model
from .pytorch.launches import check
from .pytorch.layouts import plan, simulate, simulate_many
from .pytorch.measuring.measurement import Measurement, measure
from .pytorch.planners import memory_timeline, plan_burst, plan_sharding
from .sweeps import Sweep, run_sweep
from .timeline import TaskGraph, Timeline
from .views.export import export_plan
from .views.plotting import plot
from .views.report import write_report

__version__: str

__all__ = [
    "BurstPlan",
    "Calibration",
    "Collective",
    "CostModel",
    "Export",
    "GraphBuilder",
    "Hardware",
    "InputError",
    "Job",
    "LaunchCheck",
    "LayerGraph",
    "Layout",
    "LayoutPlan",
    "LayoutSearch",
    "Measurement",
    "MemoryTimeline",
    "Model",
    "NothingFitsError",
    "OpTimes",
    "Plan",
    "PlanComparison",
    "ShardingPlan",
    "ShardwrightError",
    "Suggestion",
    "Sweep",
    "TaskGraph",
    "Timeline",
    "Transformer",
    "Unit",
    "accumulate",
    "apply_burst",
    "apply_sharding",
    "calibrate",
    "check",
    "clip_grad_norm_",
    "compare_plans",
    "explore",
    "export_plan",
    "from_torch",
    "from_transformers",
    "kernels",
    "load_calibration",
    "load_graph",
    "load_hardware",
    "load_model",
    "load_plan",
    "measure",
    "memory_timeline",
    "parts",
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
