"""`shardwright memory`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from shardwright.cli import options, training_options
from shardwright.cli.output import show
from shardwright.cli.training_options import TRAINING
from shardwright.pytorch.sources import resolve_graph
from shardwright.sharding import memory_timeline
from shardwright.sharding.memory import counts_in_half
from shardwright.sharding.messages import ModeName


def memory(
    context: Context,
    graph: Annotated[
        str, Argument(help="A built-in graph, a JSON file, or package.module:factory.")
    ],
    batch: Annotated[int, Option(help="Samples on each GPU.")],
    input_shape: training_options.InputShape = None,
    precision: training_options.Precision = "fp32",
    optimizer: training_options.Optimizer = "adam",
    fused_optimizer: training_options.FusedOptimizer = False,
    keep_gradients: training_options.KeepGradients = False,
    gpus: options.Gpus = 1,
    mode: Annotated[
        ModeName,
        Option(
            help="On several GPUs: replicate the weights, shard them and keep them gathered until "
            "backward, or shard them and gather again.",
            rich_help_panel=options.CLUSTER,
        ),
    ] = "replicate",
    recompute: Annotated[
        bool, Option("--recompute", help="Checkpoint every block.", rich_help_panel=TRAINING)
    ] = False,
    wrap: training_options.Wrap = None,
    resident_mib: Annotated[
        float, Option(help="Whatever else stays on the GPU.", rich_help_panel=TRAINING)
    ] = 0,
    trace: Annotated[
        Path | None, Option(help="A measured trace to compare with: MiB, one reading a line.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(help="Write every step to this CSV file.", rich_help_panel=options.OUTPUT),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show allocated memory through a training step, layer by layer.

    \b
    Examples:
      shardwright memory resnet101 --batch 16 --input 3x80x80 --out memory.csv
      shardwright memory vit_b --batch 64 --precision mixed --gpus 8 --mode regather
    """
    timeline = memory_timeline(
        resolve_graph(graph, input_shape=input_shape, half=counts_in_half(**context.params)),
        batch=batch,
        precision=precision,
        optimizer=optimizer,
        keep_gradients=keep_gradients,
        fused_optimizer=fused_optimizer,
        gpus=gpus,
        mode=mode,
        recompute=recompute,
        wrap=wrap or (),
        resident_mib=resident_mib,
        trace=trace,
    )
    if out is not None:
        timeline.write_csv(out)
    show(timeline, as_json=as_json)
