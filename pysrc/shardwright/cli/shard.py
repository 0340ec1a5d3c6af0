"""`shardwright shard`."""

from typing import Annotated

from typer import Argument, Context, Option

from shardwright.cli import options, training_options
from shardwright.cli.output import show
from shardwright.errors import InputError
from shardwright.files.text import read_json
from shardwright.pytorch.sources import taking_factories
from shardwright.sharding import SHARDING_KIND, load_sharding_plan, plan_sharding
from shardwright.sharding.job import DEFAULT_WORK
from shardwright.sharding.planner import plans_in_half

SEARCH = "Search"


def shard(
    context: Context,
    model: Annotated[
        str, Argument(help="A graph, a transformer (with --seq-len), or a saved plan to price.")
    ],
    gpus: Annotated[
        int | None, Option(help="How many GPUs.", rich_help_panel=options.CLUSTER)
    ] = None,
    global_batch: Annotated[int | None, Option(help="Samples in one optimizer step.")] = None,
    cap_gib: Annotated[
        float | None, Option(help="The most to allocate on each GPU. Default: 90% of its memory.")
    ] = None,
    seq_len: Annotated[int | None, Option(help="Tokens in a transformer's sequence.")] = None,
    input_shape: training_options.InputShape = None,
    precision: training_options.Precision = "mixed",
    optimizer: training_options.Optimizer = "adam",
    fused_optimizer: training_options.FusedOptimizer = False,
    keep_gradients: training_options.KeepGradients = False,
    wrap: training_options.Wrap = None,
    fsdp_only: Annotated[
        bool,
        Option(
            "--fsdp-only/--any-runtime",
            help="Search only what FSDP2 can run, or also cut and delay reductions.",
            rich_help_panel=SEARCH,
        ),
    ] = True,
    work_cap: Annotated[
        int, Option(help="Stop after pricing this many units.", rich_help_panel=SEARCH)
    ] = DEFAULT_WORK,
    gpu: options.Gpu = "h100",
    gpus_per_node: options.GpusPerNode = None,
    network_gbps: options.NetworkGbps = None,
    latency_us: options.LatencyUs = None,
    memory_gib: options.MemoryGib = None,
    calibration: options.CalibrationFile = None,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Choose what each layer replicates, shards, prefetches and recomputes under a memory cap.

    \b
    Examples:
      shardwright shard resnet152 --gpus 8 --global-batch 512 --cap-gib 3
      shardwright shard llama-3.1-8b --gpus 16 --global-batch 16 --seq-len 8192 --out plan.json
      shardwright shard plan.json --network-gbps 100
    """
    # Only the flags that were typed, so that a saved plan keeps its other values.
    flags = {
        name: value
        for name, value in context.params.items()
        if name not in ("model", "input_shape", "out", "as_json") and _was_given(context, name)
    }
    if _is_saved_plan(model):
        if input_shape is not None:
            raise InputError(f"{model} is a saved plan, which fixes its graph; leave out --input.")
        plan = load_sharding_plan(model, **flags)
    elif gpus is None or global_batch is None:
        raise InputError("planning needs both --gpus and --global-batch; add what is missing.")
    else:
        plan = taking_factories(plan_sharding, plans_in_half)(
            model, input_shape=input_shape, **flags
        )
    if out is not None:
        plan.save(out)
    show(plan, as_json=as_json)


def _was_given(context: Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def _is_saved_plan(source: str) -> bool:
    document = read_json(source) if source.lower().endswith(".json") else None
    return isinstance(document, dict) and document.get("kind") == SHARDING_KIND
