"""Options that `memory` and `shard` share."""

from typing import Annotated, TypeAlias

from typer import Option

from shardwright.models.graph import Precision as PrecisionName
from shardwright.sharding.training import Optimizer as OptimizerName

TRAINING = "Training"

InputShape: TypeAlias = Annotated[
    str | None, Option("--input", help="One sample's shape, such as 3x224x224.")
]
Precision: TypeAlias = Annotated[
    PrecisionName,
    Option(help="mixed computes in 16 bits, from fp32 weights.", rich_help_panel=TRAINING),
]
Optimizer: TypeAlias = Annotated[
    OptimizerName, Option(help="momentum is SGD with momentum.", rich_help_panel=TRAINING)
]
FusedOptimizer: TypeAlias = Annotated[
    bool,
    Option(
        "--fused-optimizer",
        help="The optimizer has fused=True, so its step needs no temporaries.",
        rich_help_panel=TRAINING,
    ),
]
KeepGradients: TypeAlias = Annotated[
    bool,
    Option(
        "--keep-gradients",
        help="Gradients stay between steps, as with zero_grad(set_to_none=False).",
        rich_help_panel=TRAINING,
    ),
]
Wrap: TypeAlias = Annotated[
    list[str] | None,
    Option(
        help="Modules to treat as units, such as 'blocks.*.mlp'. Repeatable. Default: the blocks.",
        rich_help_panel=TRAINING,
    ),
]
