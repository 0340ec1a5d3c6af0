"""The file that a plan is saved as: what the user said, and what the planner decided."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from shardwright.errors import InputError
from shardwright.files.catalogue import Catalogue
from shardwright.files.checked import Checked, Count
from shardwright.files.envelope import load_document, save_document
from shardwright.files.text import PathLike
from shardwright.hardware import GPUS, Calibration, Hardware, OpTimes, load_hardware
from shardwright.hardware.cost_model import UsedCostModel
from shardwright.job.framework import FRAMEWORKS, Framework, load_framework
from shardwright.job.given import SOURCES
from shardwright.job.job import Job
from shardwright.models.checkpoint import Checkpoint
from shardwright.models.graph import LayerGraph
from shardwright.models.loading import AnyModel
from shardwright.models.model import Model
from shardwright.models.transformer import Transformer
from shardwright.plans import version1

PLANNERS = ("layout", "burst", "sharding")

_Job = TypeVar("_Job", bound=Job)


class _SavedPool(Checked):
    gpu: str | dict[str, Any]
    count: Count


class _SavedJob(Checked):
    settings: dict[str, Any]
    gpu: str | dict[str, Any] | None = None
    mixed_cluster: tuple[_SavedPool, ...] = ()
    """In place of `gpu`."""
    framework: str | dict[str, Any] | None = None
    default_framework: str | dict[str, Any] | None = None
    """Each is a built-in name, or keys as in its own kind of file."""
    calibration: Calibration | None = None
    op_times: OpTimes | None = None
    cost_model: UsedCostModel = None
    teacher: dict[str, Any] | None = None
    """A transformer or units, under the key that the model would have."""
    model: Transformer | None = None
    units: Model | None = None
    graph: dict[str, Any] | None = None
    checkpoint: Checkpoint | None = None


class SavedPlan(NamedTuple):
    planner: str
    inputs: Mapping[str, Any]
    decisions: Mapping[str, Any]
    """The keys that only its planner knows."""
    source: object

    def job(self, kind: type[_Job]) -> _Job:
        saved = _SavedJob.parse(self.inputs, self.source)
        try:
            for name in saved.settings.keys() & set(SOURCES):
                raise InputError(f"{name} is no setting; put it beside settings.")
            sources = {name: getattr(saved, name) for name in SOURCES}
            sources["gpu"] = _from_saved(saved.gpu, GPUS, Hardware)
            if saved.mixed_cluster:
                sources["gpu"] = _mixed_cluster(saved)
            sources["framework"] = _from_saved(saved.framework, FRAMEWORKS, Framework)
            if saved.teacher is not None:
                sources["teacher"] = _model_of(_SavedJob(**{**saved.teacher, "settings": {}}))
            usual = _from_saved(saved.default_framework, FRAMEWORKS, Framework)
            job = kind(_model_of(saved), {}, usual and load_framework(usual))
            return job.changed(**saved.settings, **sources)
        except InputError as error:
            raise InputError(f"{self.source}: {error}") from None


def read_plan(path: PathLike, *planners: str) -> SavedPlan:
    """A plan in any version of the format, by one of these planners."""
    kind, version, body = load_document(path, *(f"{name}-plan" for name in planners or PLANNERS))
    planner = kind.removesuffix("-plan")
    if version == 1:
        body = version1.migrated(planner, body, path)
    body.pop("prediction", None)
    inputs = {key: body.pop(key) for key in _SavedJob.model_fields if key in body}
    return SavedPlan(planner, inputs, body, path)


def save_plan(
    path: PathLike,
    planner: str,
    job: Job,
    decisions: Mapping[str, Any],
    prediction: Mapping[str, Any],
) -> None:
    given = job.given
    # A name stays as it was spelt, so that adamw stays adamw.
    said = {
        name: given[name] if isinstance(given[name], str) and isinstance(value, str) else value
        for name, value in job.values.items()
        if name in given
    }
    body: dict[str, Any] = {"settings": said}
    if job.mix:
        pools = job.mix.pools
        body["mixed_cluster"] = [{"gpu": _to_saved(gpu, GPUS), "count": n} for gpu, n in pools]
        said.pop("gpus")
    elif "gpu" in given:
        body["gpu"] = _to_saved(load_hardware(given["gpu"]), GPUS)
    if (named := given.get("framework")) is not None:
        body["framework"] = named if isinstance(named, str) else _to_saved(named, FRAMEWORKS)
    elif job.default_framework:
        body["default_framework"] = _to_saved(job.default_framework, FRAMEWORKS)
    body |= {**decisions, "prediction": prediction}
    for name in sorted(given.keys() & {"calibration", "op_times"}):
        body[name] = given[name].model_dump(mode="json", exclude_defaults=True)
    if "teacher" in given:
        body["teacher"] = _model_keys(given["teacher"])
    if job.cost_model is not None:
        body["cost_model"] = {"name": job.cost_model.name}
    save_document(path, f"{planner}-plan", body | _model_keys(job.model))


def _mixed_cluster(saved: _SavedJob) -> dict[Any, int]:
    if saved.gpu is not None:
        raise InputError("it has both gpu and mixed_cluster; keep one.")
    counts: Counter[Any] = Counter()
    for pool in saved.mixed_cluster:
        counts[_from_saved(pool.gpu, GPUS, Hardware)] += pool.count
    return counts


def _model_keys(model: AnyModel) -> dict[str, Any]:
    if isinstance(model, LayerGraph):
        return {"graph": model.to_dict()}
    key = "model" if isinstance(model, Transformer) else "units"
    keys = {key: model.model_dump(mode="json", exclude_defaults=True)}
    known = {name: value for name, value in vars(model.checkpoint).items() if value}
    if numerics := model.checkpoint.numerics:
        known["numerics"] = numerics.model_dump(mode="json", exclude_defaults=True)
    return keys | {"checkpoint": known} if known else keys


def _model_of(saved: _SavedJob) -> AnyModel:
    graph = None if saved.graph is None else LayerGraph.from_dict(saved.graph, "graph")
    models = [model for model in (saved.model, saved.units, graph) if model is not None]
    if len(models) != 1:
        raise InputError("it must have either a graph or a model, or a model's units.")
    if saved.checkpoint and not isinstance(models[0], LayerGraph):
        return models[0].replace(checkpoint=saved.checkpoint)
    return models[0]


def _to_saved(value: Hardware | Framework, catalogue: Catalogue) -> Any:
    """Only what the user changed of a built-in entry, so that the rest follows new releases."""
    fields = value.model_dump(mode="json")
    if value.name not in catalogue.names():
        return fields
    built_in = type(value)(**catalogue.fields(value.name)).model_dump(mode="json")
    return version1.over_base(value.name, fields, built_in)


def _from_saved(saved: Any, catalogue: Catalogue, kind: type[Checked]) -> Any:
    """A name is never taken for a path."""
    if isinstance(saved, dict):
        name = str(saved.get("name", saved.get("base", "custom")))
        return kind.parse(catalogue.over_base(saved, name), catalogue.noun)
    is_other_trainer = kind is Framework and not str(saved).lower().endswith(".toml")
    if saved is None or catalogue.find(saved) or is_other_trainer:
        return saved
    raise InputError(catalogue.unknown(saved))
