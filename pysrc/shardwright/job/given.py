"""What the user said of a job, and what jobs that say the same can share."""

import os
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar, Generic, TypeVar

from shardwright.errors import InputError, suggestion
from shardwright.files.cache import Cache
from shardwright.files.checked import Checked
from shardwright.hardware import Hardware
from shardwright.hardware.calibration import shared_calibration
from shardwright.hardware.mixed import MixedCluster, load_cluster
from shardwright.job.framework import Framework, resolve_framework
from shardwright.job.layout import JobSize
from shardwright.job.settings import ALIASES, Cluster, Recipe, Restated
from shardwright.models.loading import AnyModel
from shardwright.models.model import Model
from shardwright.models.transformer import Transformer, load_model

SOURCES = ("gpu", "framework", "calibration", "op_times", "cost_model", "teacher")
"""Inputs that are files or objects, not plain values."""

COMMON = dict.fromkeys(
    (
        *JobSize.model_fields,
        *SOURCES,
        *Cluster.model_fields,
        *Restated.model_fields,
        *Recipe.model_fields,
    )
)
"""The keywords of every planner."""
SAME_FIGURE = {"network_gbps": "node_network_gbps", "node_network_gbps": "network_gbps"}

_PLAIN = frozenset((int, float, str, bool))
_FROZEN = frozenset((Hardware, Framework, Transformer, Model))
_KEPT: Cache[tuple[dict[str, Any], object]] = Cache(32)
"""Each with the objects whose ids are in its key, which it keeps alive."""

_Value = TypeVar("_Value")


@dataclass(frozen=True, eq=False)
class Given:
    model: AnyModel
    given: Mapping[str, Any]
    """Keywords as they were given, with what their files held."""
    default_framework: Framework | None = None
    """Stands in while none is named. An old plan may hold the default one with changes."""

    own_settings: ClassVar[tuple[type[Checked], ...]] = ()

    @property
    def defaults(self) -> Mapping[str, Any]:
        """The planner's, where they are not those of the settings or the framework."""
        return {}

    def stated(self, group: type[Checked]) -> dict[str, Any]:
        """The fields of `group` that the user or the planner gave."""
        known = {**self.defaults, **self.given}
        return {name: known[name] for name in _names_in(group) if name in known}

    def _given_with(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        given = dict(self.given)
        own = _names_in(*self.own_settings)
        for spelt, value in changes.items():
            name = ALIASES.get(spelt, spelt)
            if name not in COMMON and name not in own:
                raise InputError(f"unknown option {spelt!r}. {suggestion(spelt, [*COMMON, *own])}")
            if name != spelt and changes.get(name) is not None:
                raise InputError(f"{spelt} is another name for {name}; give only one of them.")
            if value is not None and (other := SAME_FIGURE.get(name)):
                if changes.get(other) is not None:
                    raise InputError(f"{name} and {other} give the same figure; keep one of them.")
                given.pop(other, None)
            if name == "gpu" and value is not None:
                given[name], count = load_cluster(value)
                if count is not None:
                    given["gpus"] = counted(changes.get("gpus"), count)
            elif name == "gpus" and value is None and isinstance(given.get("gpu"), MixedCluster):
                continue
            elif value is not None or name not in COMMON:
                given[name] = loaded(name, value)
            elif name in self.given:
                given.pop(name, None)
        return given

    @cached_property
    def _of_software(self) -> dict[str, Any]:
        return self._kept(_names_in(JobSize, Cluster, *self.own_settings))

    @cached_property
    def _of_hardware(self) -> dict[str, Any]:
        return self._kept(_names_in(JobSize, *self.own_settings))

    def _kept(self, apart_from: Container[str]) -> dict[str, Any]:
        """One dict for the jobs that differ only in these keywords."""
        key: list[Any] = [type(self), id(apart_from), id(self.model), id(self.default_framework)]
        for said in (defaults := self.defaults, self.given):
            key.append(None)
            for name, value in said.items():
                if name in apart_from:
                    continue
                if (kind := type(value)) not in _PLAIN and kind not in _FROZEN:
                    return {}  # a calibration, a list or a function may have been edited since
                key += name, kind, value if kind in _PLAIN else id(value)
        alive = self.model, self.given, self.default_framework, defaults
        return _KEPT.get(tuple(key), lambda: ({}, alive))[0]


class of_software(Generic[_Value]):
    """A cached property that holds for any size, cluster figures and settings of the planner's."""

    _kept_in = "_of_software"

    def __init__(self, work_out: Callable[[Any], _Value]) -> None:
        self._work_out, self._name, self.__doc__ = work_out, work_out.__name__, work_out.__doc__

    def __get__(self, job: Given | None, _: type | None = None) -> _Value:
        if job is None:
            return self  # type: ignore[return-value]
        kept: dict[str, _Value] = getattr(job, self._kept_in)
        if self._name not in kept:
            kept[self._name] = self._work_out(job)
        value = vars(job)[self._name] = kept[self._name]
        return value


class of_hardware(of_software[_Value]):
    """The same for one that depends on the cluster's figures."""

    _kept_in = "_of_hardware"


@cache
def _names_in(*groups: type[Checked]) -> dict[str, None]:
    return {name: None for group in groups for name in group.model_fields}


def counted(gpus: Any, count: int) -> int:
    if gpus not in (None, count):
        raise InputError(
            f"gpus is {gpus!r}, but the counts in gpu add up to {count}; leave it out."
        )
    return count


def loaded(name: str, value: Any) -> Any:
    """What a job keeps of a keyword."""
    if name == "calibration":
        return shared_calibration(value)
    if name == "teacher":
        if not isinstance(value, Transformer | Model | str | os.PathLike):
            raise InputError(f"teacher is {value!r}; give a transformer, by name or as a config.")
        return load_model(value)
    if name == "framework":
        framework, doubts = resolve_framework(value)
        return value if doubts else framework
    return value
