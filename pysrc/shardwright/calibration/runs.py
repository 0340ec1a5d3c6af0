"""Reads a CSV of training runs into jobs and layouts."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwright.calibration.run_columns import (
    CPU,
    PART_OF,
    READ_COLUMNS,
    REQUIRED_COLUMNS,
    STRICT_HEADINGS,
    TEXT_COLUMNS,
    Measured,
    RunRecipe,
    RunSize,
    Setup,
    Shape,
    read_runs_table,
)
from shardwright.calibration.run_models import built_by_flags, graph_of, is_named, model_of
from shardwright.errors import InputError
from shardwright.files.checked import Checked
from shardwright.files.tables import Table, parse_number
from shardwright.files.text import PathLike
from shardwright.hardware import Calibration, GpuSource, Hardware, load_hardware
from shardwright.hardware.spec import UNITS, sold_with
from shardwright.job.declaring import plain_name
from shardwright.job.framework import FrameworkSource, built_in_profile
from shardwright.job.job import Job
from shardwright.job.layout import GivenLayout
from shardwright.job.switches import SCALINGS
from shardwright.models.model import Model
from shardwright.models.transformer import Transformer
from shardwright.planners.layouts.listing.given import layout_numbers

_NO_VALUE = {"", "-", "na", "n/a", "#n/a", "nan", "null"}
_LABELS = re.compile(
    r"(shared_)?run_id|notes|assumed|source|date|recipe|network|step_time_spread|implied_tflops"
    r"|set|samples_per_s|stated_\w+|error|predicted_\w+"
)
"""Columns that name a run or follow from its measurement, with those that `validate` writes."""
_UNMODELLED = ("flags",)
"""Columns that change what a run costs, and that no prediction takes in."""
_NEEDED: dict[Any, dict[str, Any]] = {Setup: {"gpu": CPU}, RunSize: {"gpus": 1, "seq_len": 1}}
"""What a part must have, so that one more of its cells can be tried alone."""
_IN_FLAGS = (
    (re.compile("expandable_segments:true", re.IGNORECASE), "expandable_segments", "1"),
    # Megatron's name for the precision of Adam's moments, and NeMo's.
    (re.compile(r"(exp.avg.dtype|optim\.dtype)[= ]bf(loat)?16"), "optimizer", "adam_bf16"),
    (
        re.compile(r"^(?=.*recompute.method[= ]block).*recompute.num.layers[= ](\d+)"),
        "recompute_layers",
        r"\1",
    ),
)


@dataclass(frozen=True, kw_only=True)
class Run:
    job: Job
    """Runs with the same model, cluster and software share this object."""
    numbers: dict[str, int]
    """Its row of `Columns`."""
    split: tuple[int, ...] | None
    measured: Measured


@dataclass(frozen=True, kw_only=True)
class Runs:
    table: Table
    runs: tuple[Run | str, ...]
    """For each row, its run or why it could not be read."""
    notes: tuple[str, ...]
    advice: str = ""
    """For launches: what to check if their times are far from the prediction."""


def read_runs(
    path: PathLike,
    calibration: Calibration,
    framework: FrameworkSource | None = None,
    gpu: GpuSource | None = None,
) -> Runs:
    """`framework` and `gpu` replace what the rows say."""
    table = read_runs_table(path)
    if not table.rows:
        raise InputError(f"{path} has 0 runs; give one in each row below the header.")
    hardware = None if gpu is None else load_hardware(gpu)
    reader = _Reader(table, Path(path).parent, calibration, framework, hardware)
    runs: list[Run | str] = []
    for row in table.rows:
        try:
            runs.append(reader.read(row))
        except InputError as error:
            runs.append(" ".join(str(error).splitlines()))
    return Runs(table=table, runs=tuple(runs), notes=reader.notes())


class _Reader:
    def __init__(
        self,
        table: Table,
        folder: Path,
        calibration: Calibration,
        framework: FrameworkSource | None,
        gpu: Hardware | None,
    ) -> None:
        self._table, self._folder, self._calibration = table, folder, calibration
        self._framework, self._gpu = framework, gpu
        self._jobs: dict[tuple[Any, ...], Job] = {}
        self._unloaded: dict[Shape, InputError] = {}
        self._lenient = {
            name
            for name, heading in zip(table.columns, table.headings, strict=True)
            if name in READ_COLUMNS and heading not in STRICT_HEADINGS
        } - set(REQUIRED_COLUMNS)
        self._readable: dict[tuple[str, str], bool] = {}
        self._empty: Counter[str] = Counter()
        self._unmodelled: Counter[str] = Counter()
        self._unused: Counter[str] = Counter()
        self._overruled: Counter[str] = Counter()

    def read(self, row: dict[str, str]) -> Run:
        row = {name: text for name, text in row.items() if text}
        unreadable = [name for name, text in row.items() if not self._can_read(name, text)]
        row = _said_in_flags(row.get("flags", "")) | {
            name: text for name, text in row.items() if name not in unreadable
        }
        # Beside a sequence length, `graph` has long been free for remarks.
        is_graph = "graph" in row and row.get("seq_len", "").lower() in _NO_VALUE
        row = _as_graph_run(row) if is_graph else row | {"graph": ""}
        key: tuple[Any, ...] = tuple(
            part(**self._cells(row, part)) for part in (Shape, Setup, RunRecipe)
        )
        key += (built_by_flags(row.get("flags", ""), key[0]),)
        if key not in self._jobs:
            self._jobs[key] = self._job(*key)
        job = self._jobs[key]
        choice, size = (
            GivenLayout(**self._cells(row, GivenLayout)),
            RunSize(**self._cells(row, RunSize)),
        )
        numbers = layout_numbers(job, choice) | _batch_numbers(choice, size, is_graph=is_graph)

        measured = Measured(**self._cells(row, Measured))
        if measured.approximate or row.get("gpu", "").lower() == CPU:
            self._unused["approximate" if measured.approximate else "taken on a CPU"] += 1
            measured = Measured()
        if measured.step_time_s is None and measured.tokens_per_s_per_gpu is not None:
            tokens = numbers["global_batch"] * job.sample_tokens(size.seq_len) / size.gpus
            measured = measured.replace(step_time_s=tokens / measured.tokens_per_s_per_gpu)

        assumed = ["micro_batch", "zero_stage", "recompute", "precision"]
        assumed += ["optimizer"] * is_graph
        assumed += ["ffn", "kv_heads"] * (not is_named(key[0]))
        assumed += ["node_network_gbps"] * (size.gpus > job.hardware.domain_size)
        self._empty.update(name for name in assumed if row.get(name, "").lower() in _NO_VALUE)
        self._unmodelled.update(name for name in _UNMODELLED if row.get(name))
        self._unmodelled.update(unreadable)
        replicas = size.gpus // (choice.tp * choice.pp * choice.cp)
        if (
            size.grad_accum
            and replicas * numbers["micro_batch"] * size.grad_accum != numbers["global_batch"]
        ):
            self._overruled["grad_accum"] += 1
        split = choice.layers_per_stage or _even_split(job.chain.layers, numbers)
        return Run(job=job, numbers=numbers, split=split, measured=measured)

    def notes(self) -> tuple[str, ...]:
        notes = dict.fromkeys(note for w in self._jobs.values() for note in w.notes)
        unknown = [
            name
            for name in self._table.columns
            if not (name in READ_COLUMNS or name in _UNMODELLED or _LABELS.fullmatch(name))
            and any(row[name] for row in self._table.rows)
        ]
        lists = {
            "These rows' measurements are neither scored nor fitted": _with_rows(self._unused),
            "These columns change cost, but are not modelled": _with_rows(self._unmodelled),
            "These disagree with the batch sizes, so they are not used": _with_rows(
                self._overruled
            ),
            "These columns are unknown, so they were not read": ", ".join(unknown),
            "Empty cells took their defaults": _with_rows(self._empty),
        }
        return (*notes, *(f"{opening}: {names}." for opening, names in lists.items() if names))

    def _can_read(self, name: str, text: str) -> bool:
        """A strict column passes here, and gives its error later."""
        if name not in self._lenient:
            return True
        if (name, text) not in self._readable:
            part = PART_OF[name]
            try:
                part(**_NEEDED.get(part, {}), **self._cells({name: text}, part))
                self._readable[name, text] = True
            except InputError:
                self._readable[name, text] = False
        return self._readable[name, text]

    def _cells(self, row: dict[str, str], model: type[Checked]) -> dict[str, Any]:
        texts = {name: row.get(name, "") for name in model.model_fields}
        return {
            name: self._value(name, text)
            for name, text in texts.items()
            if text.lower() not in _NO_VALUE
        }

    def _value(self, name: str, text: str) -> Any:
        if name in TEXT_COLUMNS or text.lower() in ("true", "false", "yes", "no"):
            return text
        if name == "layers_per_stage":
            return re.findall(r"[^\s,;|\[\]]+", text)
        try:
            return parse_number(text)
        except InputError as error:
            raise InputError(f"{name}: {error}.") from None

    def _model(self, shape: Shape) -> Transformer | Model:
        """A name that Hugging Face does not know is asked for only once."""
        if shape not in self._unloaded:
            try:
                return model_of(shape, self._folder)
            except InputError as error:
                self._unloaded[shape] = error
        raise InputError(str(self._unloaded[shape]))

    def _job(self, shape: Shape, setup: Setup, recipe: Any, built: Transformer | None) -> Job:
        kernel = shape.attention.lower()
        unfused = kernel == "unfused" and recipe.attention_backend is None
        framework: FrameworkSource | None = self._framework or setup.framework
        if shape.graph and not framework:
            framework = None
        # Megatron-LM stored the score matrix until it took up flash attention in 2023.
        if self._framework is None and unfused and built_in_profile(setup.framework) == "megatron":
            framework = "megatron-legacy"
        # torchtitan's published runs are from before it compiled its loss, and do not name one.
        is_unsaid = recipe.loss is None and recipe.cross_entropy is None
        if is_unsaid and built_in_profile(setup.framework) == "torchtitan":
            recipe = recipe.replace(loss="plain")
        hardware = self._gpu or _hardware(setup)
        if slip := UNITS["network_gbps"].slip("node_network_gbps", setup.node_network_gbps or 0):
            raise InputError(slip)
        if recipe.packed:  # every sequence is full, so a mean says nothing more
            recipe = recipe.replace(mean_seq_len=None)
        if (scaling := SCALINGS.get(plain_name(setup.precision))) and not recipe.fp8_recipe:
            recipe = recipe.replace(fp8_recipe=scaling)
        model = graph_of(shape, self._folder) if shape.graph else built or self._model(shape)
        if shape.graph:
            recipe = recipe.replace(optimizer=recipe.optimizer or "momentum")
            if setup.memory_format and recipe.channels_last is None:
                recipe = recipe.replace(channels_last=setup.memory_format == "nhwc")
        attention = kernel if kernel in ("unfused", "efficient") else hardware.fused_attention
        return Job.of(
            model,
            gpu=hardware,
            framework=framework,
            calibration=self._calibration,
            gpus_per_node=setup.gpus_per_node or hardware.gpus_per_node,
            host_memory_gib=setup.host_memory_gib,
            node_network_gbps=setup.node_network_gbps or None,
            fsdp_mixed_precision=setup.fsdp_mixed_precision,
            precision=_precision(setup.precision or hardware.precisions[0]),
            attention=None if shape.graph else attention,
            **dict(recipe),
            headroom=0,
        )


def _said_in_flags(flags: str) -> dict[str, str]:
    """What decides whether a run fits, where it has no column of its own."""
    found = ((flag.search(flags), name, value) for flag, name, value in _IN_FLAGS)
    return {name: match.expand(value) for match, name, value in found if match}


def _as_graph_run(row: dict[str, str]) -> dict[str, str]:
    """In the words of vision benchmarks: amp is mixed precision, so a 16-bit type is pure."""
    implied = {}
    if _precision(row.get("precision", "")) in ("fp16", "bf16"):
        implied["weight_precision"] = "bf16"
    if "no_optimizer_step" in row.get("notes", ""):
        implied["optimizer"] = "none"
    return implied | row | {"seq_len": "1"}  # a sample counts as one token


def _with_rows(columns: Counter[str]) -> str:
    return ", ".join(f"{name} ({rows:,})" for name, rows in columns.items())


def _batch_numbers(choice: Any, size: RunSize, *, is_graph: bool) -> dict[str, int]:
    model_parallel = choice.tp * choice.pp * choice.cp
    if choice.dp is not None and choice.dp * model_parallel != size.gpus:
        raise InputError(
            f"dp × tp × pp × cp must equal gpus ({size.gpus}), but it is "
            f"{choice.dp * model_parallel}. Correct one of them."
        )
    dp = max(size.gpus // model_parallel, 1)
    if size.global_batch is None and size.grad_accum is None:
        raise InputError("global_batch and grad_accum are both empty; give one of them.")
    batches = size.global_batch or 0, choice.micro_batch
    is_stated = "micro_batch" in choice.model_fields_set
    if (size.grad_accum or is_graph) and not (is_stated and size.global_batch):
        batches = size.batches(dp, size.global_batch, choice.micro_batch if is_stated else None)
    numbers = dict(zip(("global_batch", "micro_batch"), batches, strict=True))
    return {"gpus": size.gpus, "seq_len": size.seq_len, **numbers}


def _even_split(layers: int, numbers: dict[str, int]) -> tuple[int, ...] | None:
    """What frameworks do unless told otherwise. None if the layers do not divide."""
    chunks = numbers["pp"] * numbers["virtual_stages"]
    return None if layers % chunks else (layers // chunks,) * chunks


def _hardware(setup: Setup) -> Hardware:
    name = setup.planned_gpu if setup.gpu.lower() == CPU else setup.gpu
    return sold_with(load_hardware(name), setup.gpu_mem_gb)


def _precision(text: str) -> str:
    """The width alone, of a name such as mxfp8 or bfloat16."""
    width = re.search(
        r"fp[48]|[bf][fp]16", text.lower().replace("float", "fp").replace("bfp", "bf")
    )
    return width[0] if width else text
