"""Loads what a study names, once and on the caller's machine, so workers need none of its files."""

import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwright.errors import InputError
from shardwright.hardware import load_calibration
from shardwright.hardware.cost_model import CostModel
from shardwright.hardware.mixed import load_cluster
from shardwright.hardware.spec import has_counts
from shardwright.job.framework import load_framework
from shardwright.models.loading import load_any_model
from shardwright.models.transformer import MODELS
from shardwright.pytorch.configs.sources import resolve_config
from shardwright.pytorch.sources import is_factory, plans_in_half, resolve_graph

# The inputs that settle each loaded value together. Every other input stands alone.
_READ_TOGETHER = {
    "burst": ("graph", "input_shape", "seq_len"),
    "shard": ("model", "input_shape", "seq_len", "precision"),
}
_FILE_SUFFIXES = (".toml", ".json", ".py")


class Sources:
    """`folder` is where relative paths start."""

    def __init__(self, planner: str, folder: Path, *, allow_code: bool) -> None:
        self._planner, self._folder, self._allow_code = planner, folder, allow_code
        self._subject = _READ_TOGETHER.get(planner, ("model",))
        self._known: dict[tuple[Any, ...], dict[str, Any]] = {}

    @property
    def groups(self) -> list[tuple[str, ...]]:
        """The inputs that may name a file."""
        alone = ("gpu", "calibration", "framework", "teacher", "cost_model")
        return [self._subject, *((name,) for name in alone)]

    def loaded(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The planner's keywords for a point, with values in place of names and paths."""
        keywords = dict(given)
        for names in self.groups:
            if names[0] not in given:
                continue
            part = {name: keywords.pop(name) for name in names if name in given}
            # A study holds each of its distinct values once, for as long as it runs.
            key = tuple((name, id(value)) for name, value in part.items())
            if key not in self._known:
                source = self._located(part.pop(names[0]))
                part[names[0]] = self._load(names[0], source, part)
                part.pop("input_shape", None)
                self._known[key] = part
            keywords |= self._known[key]
        return keywords

    def gpus_in(self, gpu: Any) -> int | None:
        """Of a cluster that is written with its counts."""
        return load_cluster(source)[1] if has_counts(source := self._located(gpu)) else None

    def _load(self, name: str, source: Any, others: Mapping[str, Any]) -> Any:
        if name == "gpu":
            return load_cluster(source)[0]
        if name == "calibration":
            return load_calibration(source)
        if name == "cost_model":
            return self._cost_model(source) if isinstance(source, str) else source
        if name == "teacher":
            return load_any_model(resolve_config(source), has_seq_len=True)
        if name == "framework":
            is_file = isinstance(source, str) and source.lower().endswith(".toml")
            return load_framework(source) if is_file else source
        shape, of_layouts = others.get("input_shape"), self._planner not in _READ_TOGETHER
        if of_layouts or not is_factory(source):
            has_seq_len = of_layouts or "seq_len" in others
            return load_any_model(resolve_config(source), shape, has_seq_len=has_seq_len)
        half = name == "model" and plans_in_half(**others)
        return resolve_graph(source, input_shape=shape, allow_code=self._allow_code, half=half)

    def _cost_model(self, source: str) -> CostModel:
        """The file is run, not imported, so its functions travel whole to the workers."""
        path, _, name = source.rpartition(":")
        if not path.endswith(".py") or not Path(path).is_file():
            raise InputError(
                f"cost_model is {source!r}; give a CostModel, or a Python file that exists and "
                "the name of one in it, such as costs.py:fabric."
            )
        if not self._allow_code:
            raise InputError(f"{source!r} would run code. If you trust it, pass --allow-code.")
        try:
            model = runpy.run_path(path).get(name)
        except Exception as error:
            raise InputError(f"{path} failed: {type(error).__name__}: {error}") from error
        if not isinstance(model, CostModel):
            raise InputError(f"{path} has no CostModel named {name}; define one there.")
        return model

    def _located(self, source: Any) -> Any:
        if not isinstance(source, str) or MODELS.find(source):
            return source
        if has_counts(source) and source.rpartition(":")[2].strip().isdecimal():
            pools = (part.rpartition(":") for part in source.split("+"))
            return "+".join(f"{self._located(kind.strip())}{colon}{n}" for kind, colon, n in pools)
        path = self._folder / source
        file = source.rpartition(":")[0] if is_factory(source) else source
        is_path = file.lower().endswith(_FILE_SUFFIXES) or (path / "config.json").is_file()
        return str(path) if is_path or path.is_file() else source
