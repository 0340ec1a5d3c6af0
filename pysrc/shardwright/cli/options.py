"""Options that several commands share, so that one idea has one flag."""

from pathlib import Path
from typing import Annotated, TypeAlias

from typer import Argument, Option

CLUSTER = "Cluster"
OUTPUT = "Output"
SEARCH = "Search"
TRAINING = "Training"

GPU = Option(help="A built-in GPU (a100, h100, b200, ...) or a TOML file.", rich_help_panel=CLUSTER)
GPUS = Option(help="How many GPUs.", rich_help_panel=CLUSTER)

Gpu: TypeAlias = Annotated[str, GPU]
Gpus: TypeAlias = Annotated[int, GPUS]
GpusPerNode: TypeAlias = Annotated[
    int | None, Option(help="GPUs in one machine.", rich_help_panel=CLUSTER)
]
NetworkGbps: TypeAlias = Annotated[
    float | None,
    Option(help="Network speed for each GPU, in gigabits a second.", rich_help_panel=CLUSTER),
]
LatencyUs: TypeAlias = Annotated[
    float | None, Option(help="Network latency, in microseconds.", rich_help_panel=CLUSTER)
]
MemoryGib: TypeAlias = Annotated[
    float | None, Option(help="Memory of each GPU, in GiB.", rich_help_panel=CLUSTER)
]
CalibrationFile: TypeAlias = Annotated[
    Path | None,
    Option("--calibration", help="A file from `shardwright calibrate`.", rich_help_panel=CLUSTER),
]

GLOBAL_BATCH = Option(help="Samples, or sequences, in one optimizer step over all GPUs.")
SEQ_LEN = Option(help="Tokens in a transformer's sequence.")

SavedPlan: TypeAlias = Annotated[
    Path, Argument(help="A plan saved with --out by plan, simulate, burst or shard.")
]

Json: TypeAlias = Annotated[
    bool, Option("--json", help="Print one JSON value and nothing else.", rich_help_panel=OUTPUT)
]
Out: TypeAlias = Annotated[
    Path | None, Option(help="Save the plan to this JSON file.", rich_help_panel=OUTPUT)
]
