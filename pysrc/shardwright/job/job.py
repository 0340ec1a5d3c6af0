"""What is trained, on what, and with which software."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from pydantic import ConfigDict

from shardwright.errors import InputError
from shardwright.files.checked import Checked
from shardwright.hardware import GPUS
from shardwright.hardware.cost_model import cost_model_notes
from shardwright.hardware.mixed import Pool
from shardwright.hardware.spec import MIXED_ONLY_FOR
from shardwright.job import idle, notes
from shardwright.job.checks import (
    check_encoder,
    check_graph_recipe,
    check_seq_len,
    check_transformer_recipe,
)
from shardwright.job.fallbacks import fallback_notes, fallbacks
from shardwright.job.given import COMMON, SAME_FIGURE, counted, of_software
from shardwright.job.layout import JobSize
from shardwright.job.ranges import Errors, Kind, errors_of
from shardwright.job.room import Room
from shardwright.job.settings import Cluster, Recipe
from shardwright.job.setup import Setup
from shardwright.models.loading import AnyModel
from shardwright.models.model import Model
from shardwright.models.tuned import trainable_parameters, training_flops_per_token


class AllSettings(Checked):
    """Each of a job's settings as an attribute."""

    model_config = ConfigDict(extra="allow")


@dataclass(frozen=True, eq=False)
class Job(Setup):
    """A model and what the user said of its training. All else is worked out from those two.

    A planner subclasses it to give its defaults and its own settings.
    """

    @classmethod
    def of(cls, model: AnyModel, **keywords: Any) -> Self:
        return cls(model, {}).changed(**keywords)

    def changed(self, **changes: Any) -> Self:
        """The job with these said too. None takes back what was said of a shared setting."""
        job = type(self)(self.model, self._given_with(changes), self.default_framework)
        job.check()
        return job

    def with_said(self, keywords: Mapping[str, Any]) -> Self:
        """The same for a caller's keywords, where None says nothing of a shared setting."""
        return self.changed(
            **{k: v for k, v in keywords.items() if v is not None or k not in COMMON}
        )

    def require_training(self) -> None:
        if self.recipe.forward_only:
            raise InputError(
                "forward_only is for plan and simulate of a transformer; leave it out."
            )

    def check(self) -> None:
        """Raises InputError if a setting breaks a rule."""
        _ = self.hardware, self._checked_software
        if "encoder_tokens" in self.given and isinstance(self.chain, Model):
            check_encoder(self.chain, self._seq_len)
        if self.mix:
            counted(self.given.get("gpus"), self.mix.gpus)
            if "gpu_mem_gb" in self.given:
                raise InputError(
                    f"gpu_mem_gb is for one kind of GPU, but gpu is {self.gpu.name}. Leave it out, "
                    "and name each model, such as a100-40gb."
                )

    @of_software
    def _checked_software(self) -> None:
        _ = self.cost_model, self.recipe
        if isinstance(self.chain, Model):
            _ = self.second_model
            check_transformer_recipe(self.model.name, self.recipe)
            check_encoder(self.chain, None)
        else:
            self.require_training()
            check_graph_recipe(self.model.name, self.recipe, self.given)
        for own in self.by_gpu:
            if refusal := own.hardware.refusal(self.recipe.precision, self.recipe.attention):
                raise InputError(refusal)

    def require_no_offload(self) -> None:
        if self.recipe.uses_host:
            name = "offload" if self.recipe.offloads else "offload_layers"
            raise InputError(
                f"{name} is {getattr(self.recipe, name)!r}, but burst keeps everything on the GPU. "
                "Leave it out, or use shard or plan."
            )

    def require_one_kind(self) -> None:
        if self.mix:
            raise InputError(f"gpu is {self.gpu.name}; name one kind. {MIXED_ONLY_FOR}")

    @cached_property
    def size(self) -> JobSize:
        size, model = JobSize(**self.stated(JobSize)), self.model
        check_seq_len(model, size.seq_len)
        if (self.recipe.mean_seq_len or 0) > (size.seq_len or np.inf):
            raise InputError(
                f"mean_seq_len is {self.recipe.mean_seq_len:g}, but seq_len, the longest, is "
                f"{size.seq_len}. Give a mean of at most that."
            )
        return size

    def refused_lengths(self, lengths: Iterable[int], **size: int) -> dict[int, InputError]:
        """Such as one below mean_seq_len. `size` has what else of a size the job lacks."""
        refused = {}
        for seq_len in lengths:
            try:
                _ = self.changed(seq_len=seq_len, **size).size
            except InputError as error:
                refused[seq_len] = error
        return refused

    def sample_tokens(self, seq_len: Any) -> Any:
        """The tokens that one sample holds on average."""
        mean = self.recipe.mean_seq_len
        return self.recipe.sequences * (seq_len if mean is None else np.minimum(seq_len, mean))

    def flops_per_token(self, seq_len: Any) -> Any:
        """Of all the passes that a step needs, without any recompute."""
        chain, length = self.chain, self.sample_tokens(seq_len) / self.recipe.sequences
        if self.recipe.forward_only or not isinstance(chain, Model):
            return (1 if self.recipe.forward_only else 3) * chain.forward_flops_per_token(length)
        second = self.second_model
        added = second.forward_flops_per_token(length) if second else 0
        return training_flops_per_token(chain, length) + added

    @cached_property
    def trainable_parameters(self) -> int:
        if self.recipe.forward_only:
            return 0
        if isinstance(self.chain, Model):
            return trainable_parameters(self.chain, self.kernels)
        groups = (group for own in self.chain.groups for group in own if group.trainable)
        return sum(values for group in groups for _, values in group.shapes)

    @property
    def tower_layers(self) -> int:
        return self.chain.tower_layers if isinstance(self.chain, Model) else 0

    @property
    def _seq_len(self) -> int | None:
        """None in a search, which has it as an axis."""
        return self.size.seq_len if {"seq_len", "global_batch"} <= self.given.keys() else None

    @cached_property
    def pools(self) -> tuple[Pool, ...]:
        """Each kind of GPU, as `hardware` has it, and how many there are."""
        return self._mixed_pools if self.mix else (Pool(self.hardware, self.size.gpus),)

    @property
    def by_gpu(self) -> tuple[Self, ...]:
        """For each pool, the same software and recipe with that kind of GPU throughout."""
        return self._on_each_pool if self.mix else (self,)

    @cached_property
    def _on_each_pool(self) -> tuple[Self, ...]:
        given = {**self.given, **self._fallbacks}
        return tuple(
            replace(self, given=given | {"gpu": gpu}, default_framework=self.framework)
            for gpu in self._kinds
        )

    @property
    def cluster_title(self) -> str:
        return " + ".join(f"{size:,} × {gpu.name}" for gpu, size in self.pools)

    @property
    def kind(self) -> Kind:
        return Kind.of(self.framework, self.chain, self.recipe, self.hardware)

    @cached_property
    def errors(self) -> Errors:
        """Of held-out runs like this one. On a mixed cluster, of the GPU that is least sure."""
        if self.mix:
            return max(own.errors for own in self.by_gpu)
        return errors_of(self.kind, self.framework, self.hardware, self.fit)

    @property
    def time_error(self) -> float:
        """The share by which nine in ten predictions like this one are off, at most."""
        return self.errors.time

    @cached_property
    def room(self) -> Room:
        gpus = self.given.get("gpus", 1)
        is_own = self.gpu.host_memory_gib is not None and self.gpu.name not in GPUS.names()
        described = is_own or bool(self.given.keys() & {"host_memory_gib", "gpus_per_node"})
        software = self.framework, self.constants, self.recipe
        return Room(self.hardware, *software, gpus, not described, self.errors.memory)

    @cached_property
    def values(self) -> dict[str, Any]:
        """Every setting, after defaults."""
        keys = {name: name for name in Cluster.model_fields} | {"latency_us": "network_latency_us"}
        figures = {
            n: {getattr(own.hardware, key) for own in self.by_gpu} for n, key in keys.items()
        }
        cluster = {name: each.pop() if len(each) == 1 else None for name, each in figures.items()}
        groups = [self.recipe, *(group(**self.stated(group)) for group in self.own_settings)]
        cluster |= self._restated.model_dump(exclude_none=True)
        return {**dict(self.size), **cluster, **{k: v for group in groups for k, v in group}}

    @property
    def defaulted(self) -> dict[str, Any]:
        """What the user left unsaid and the result depends on, with the values taken."""
        taken = {"gpu": self.gpu.name, "framework": self.framework.name}
        taken |= {name: self.values[name] for name in (*Cluster.model_fields, *Recipe.model_fields)}
        left_out = {*self.given, *self.without_effect, *map(SAME_FIGURE.get, self.given)}
        return {name: v for name, v in taken.items() if name not in left_out and v is not None}

    @property
    def without_effect(self) -> tuple[str, ...]:
        """The settings that nothing in this job depends on."""
        return idle.in_job(self.chain, self.recipe, self._restated)

    @property
    def settings(self) -> Any:
        """`values` as attributes, in the words of PyTorch: bf16 is mixed, and adamw stays so."""
        spelt = {name: self.given.get(name) for name in Cluster.model_fields}
        spelt["precision"] = {"bf16": "mixed"}.get(self.recipe.precision, self.recipe.precision)
        if self.given.get("optimizer") == "adamw":
            spelt["optimizer"] = "adamw"
        return AllSettings(**self.values | spelt | {"cost_model": self.cost_model})

    @property
    def assumptions(self) -> tuple[str, ...]:
        calibrated = (note for own in self.by_gpu for note in own._calibrated.notes)
        return (*self._framework[1], *dict.fromkeys(calibrated))

    @property
    def model_notes(self) -> list[str]:
        return list(notes.of_model(self.model, self.recipe, self.given))

    @property
    def notes(self) -> tuple[str, ...]:
        recipe, behaviour, chain = self.recipe, self.framework.behaviour, self.chain
        first, rest = list[str](), [*self.assumptions, *self.model_notes]
        rest += notes.of_hardware([own.hardware for own in self.by_gpu], recipe)
        if recipe.uses_host and "host_memory_gib" not in self.given:
            first.append(
                f"The job is taken to have {self.room.host_gib():,.0f} GiB of host memory on each "
                "machine, its GPUs' share of a server's; host_memory_gib changes that."
            )
        for gpu in self._kinds:
            taken = fallbacks(gpu, behaviour, self.stated(Recipe))
            taken = {k: v for k, v in taken.items() if k not in self.without_effect}
            rest += fallback_notes(gpu, recipe, taken)
        rest += idle.notes("here", self.without_effect, self.given)
        rest += idle.attention_notes(recipe, self.given)
        if isinstance(chain, Model):
            first += notes.of_unsaid_inputs(chain, recipe, self.given, self._seq_len)
            if self.op_times and not all(unit.tuning.trains for unit in chain.units):
                rest.append("The measured op times are not used for frozen layers.")
            rest += notes.of_training(chain, recipe, behaviour)
            rest += [self.errors.basis] * (not self.errors.is_measured)
        return (*first, *rest, *cost_model_notes(self.cost_model))

    def __eq__(self, other: object) -> bool:
        """A default and the same value given outright make the same job."""
        return isinstance(other, Job) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash((self.model.name, self.hardware, self.recipe))

    def _identity(self) -> tuple[Any, ...]:
        own = [group(**self.stated(group)) for group in self.own_settings]
        software = (self.framework, self.recipe, self.fit, self.op_times, self.cost_model)
        hardware = self.pools if self.mix else self.hardware
        models = self.model, self.given.get("teacher")
        return (type(self), *models, self.stated(JobSize), hardware, *software, own)
