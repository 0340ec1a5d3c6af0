"""What follows from a model and the keywords, at any number of GPUs, batch and length."""

import math
from functools import cached_property
from typing import Any

from shardwright.errors import InputError
from shardwright.files.checked import Checked
from shardwright.hardware import Calibration, Fit, Hardware, OpTimes, load_hardware
from shardwright.hardware.cost_model import UsedCostModel
from shardwright.hardware.mixed import MixedCluster, Pool
from shardwright.hardware.spec import sold_with
from shardwright.job.calibrated import Calibrated, calibrated_constants, on_host
from shardwright.job.fallbacks import fallbacks
from shardwright.job.framework import (
    ADAPTER_FRAMEWORK,
    DEFAULT_FRAMEWORK,
    GRAPH_FRAMEWORK,
    Constants,
    Framework,
    resolve_framework,
)
from shardwright.job.given import Given, of_hardware, of_software
from shardwright.job.implied import method_of, recipe_of
from shardwright.job.settings import Cluster, Recipe, Restated, partial_recipe
from shardwright.job.tuned_chain import kernels_of, model_targets, second_model, tuned_chain
from shardwright.models.checkpoint import ALWAYS_MASKED
from shardwright.models.graph import LayerGraph, Precision
from shardwright.models.graph.folding import FoldedGraph, folded
from shardwright.models.model import Model, Unit
from shardwright.models.parts import Attention, Kernels
from shardwright.models.storage import Quantization
from shardwright.models.transformer import Transformer

_UNCALIBRATED = Calibration.model_construct()


class _Objects(Checked):
    op_times: OpTimes | None = None
    cost_model: UsedCostModel = None


class Setup(Given):
    """The GPU, the framework, the recipe and the chain of units, after defaults."""

    @of_software
    def chain(self) -> Model | FoldedGraph:
        """The model as units."""
        if isinstance(self.model, LayerGraph):
            return folded(self.model)
        chain = chain_of(self.model)
        if self.recipe.targets:
            chain = chain.model_copy(update={"checkpoint": self.model.checkpoint})
        if self._encoders:
            chain = chain.replace(encoder_tokens=self.recipe.encoder_tokens)
        if self.recipe.mtp_layers:
            chain = chain.with_mtp_layers(self.recipe.mtp_layers)
        return tuned_chain(chain, self.recipe, self.framework.behaviour)

    @of_software
    def second_model(self) -> Model | None:
        assert isinstance(self.chain, Model)
        teacher = self.given.get("teacher")
        return second_model(self.chain, self.recipe, teacher and chain_of(teacher))

    @of_software
    def kernels(self) -> Kernels:
        recipe, behaviour = self.recipe, self.framework.behaviour
        masked = behaviour.plain_ops and recipe.attention == "efficient" and self.sdpa_is_masked()
        return kernels_of(recipe, behaviour, masked=masked)

    def sdpa_is_masked(self, seq_len: float = math.inf) -> bool:
        """Whether transformers gives SDPA a mask: for padding, or a window that `seq_len` fills."""
        if isinstance(self.model, LayerGraph):
            return False
        if not self.recipe.packed or self.model.checkpoint.model_type in ALWAYS_MASKED:
            return True
        parts = (part for unit in chain_of(self.model).units for part in unit.parts)
        reaches = [p.window or p.chunk for p in parts if isinstance(p, Attention) and p.causal]
        return any(reach and reach <= seq_len for reach in (*reaches, self.recipe.document_len))

    @property
    def _encoders(self) -> tuple[Unit, ...]:
        return () if isinstance(self.model, LayerGraph) else chain_of(self.model).encoders

    @of_software
    def gpu(self) -> Hardware:
        """As its file has it. For a mixed cluster, what its kinds have in common."""
        if self.mix:
            return self.mix.as_one()
        if (gpu := self.given.get("gpu", self.defaults.get("gpu"))) is None:
            raise InputError("gpu is missing; name one, such as h100, or give a saved plan.")
        return sold_with(load_hardware(gpu), self._restated.gpu_mem_gb)

    @of_software
    def _restated(self) -> Restated:
        return Restated(**self.stated(Restated))

    @of_hardware
    def hardware(self) -> Hardware:
        """With the calibration's links, and the user's figures on top."""
        return (
            MixedCluster(self._mixed_pools).as_one() if self.mix else self._with_figures(self.gpu)
        )

    def _with_figures(self, gpu: Hardware) -> Hardware:
        figures = dict(Cluster(**self.stated(Cluster)))
        if of_node := self._restated.node_network_gbps:
            figures["network_gbps"] = of_node / (figures["gpus_per_node"] or gpu.gpus_per_node)
        return load_hardware(self.calibration.applied_to(gpu), **figures)

    @property
    def mix(self) -> MixedCluster | None:
        gpu = self.given.get("gpu")
        return gpu if isinstance(gpu, MixedCluster) else None

    @property
    def is_mixed(self) -> bool:
        return self.mix is not None

    @cached_property
    def _mixed_pools(self) -> tuple[Pool, ...]:
        pools = self.mix.pools if self.mix else ()
        return tuple(Pool(self._with_figures(gpu), size) for gpu, size in pools)

    @property
    def _kinds(self) -> list[Hardware]:
        return [pool.gpu for pool in self.mix.pools] if self.mix else [self.gpu]

    @property
    def calibration(self) -> Calibration:
        return self.given.get("calibration") or _UNCALIBRATED

    @property
    def framework(self) -> Framework:
        return self._framework[0]

    @property
    def framework_named(self) -> bool:
        """If not, a schedule or mode that the default framework lacks is priced, with a note."""
        return "framework" in self.given

    @of_software
    def _framework(self) -> tuple[Framework, tuple[str, ...]]:
        adapts = method_of(partial_recipe(self.stated(Recipe))) != "full"
        if (named := self.given.get("framework", self.default_framework)) is not None:
            return resolve_framework(named, adapts=adapts)
        if adapts:
            return resolve_framework(ADAPTER_FRAMEWORK)
        if usual := self.defaults.get("framework"):
            return resolve_framework(usual)
        if isinstance(self.model, LayerGraph):
            return resolve_framework(GRAPH_FRAMEWORK)
        for fit in filter(None, (self.calibration.closest_fit(gpu.name) for gpu in self._kinds)):
            framework, notes = resolve_framework(fit.framework)
            note = f"No framework was named, so the calibration's ({fit.framework}) is used."
            return framework, (*notes, note)
        return resolve_framework(DEFAULT_FRAMEWORK)

    @of_software
    def recipe(self) -> Recipe:
        stated = self.stated(Recipe) | self._fallbacks
        if self._restated.fsdp_mixed_precision == "pure":
            stated.setdefault("gradient_precision", "bf16")
        if self._encoders and not isinstance(self.model, LayerGraph):
            stated.setdefault("encoder_tokens", chain_of(self.model).encoder_tokens)
        if self.framework.behaviour.runs_peft and not isinstance(self.model, LayerGraph):
            source = self.model.checkpoint
            if not (source.has_sdpa or source.has_flash) and "attention" not in self.given:
                stated["attention"] = "unfused"
        recipe = recipe_of(
            stated,
            self.framework.behaviour,
            self.quantization,
            has_microscaling=all(gpu.has_microscaling for gpu in self._kinds),
        )
        if (
            recipe.targets
            and "lora_targets" not in stated
            and not isinstance(self.model, LayerGraph)
        ):
            has = model_targets(chain_of(self.model))
            return recipe.replace(lora_targets=has or recipe.lora_targets)
        return recipe

    @property
    def quantization(self) -> Quantization | None:
        return None if isinstance(self.model, LayerGraph) else self.model.quantization

    @property
    def _fallbacks(self) -> dict[str, Any]:
        return fallbacks(self.gpu, self.framework.behaviour, self.stated(Recipe))

    @property
    def graph_precision(self) -> Precision:
        return "fp32" if self.recipe.precision == "fp32" else "mixed"

    @of_software
    def cost_model(self) -> UsedCostModel:
        stated = self.stated(_Objects)
        return _Objects(**stated).cost_model if stated else None

    @of_software
    def _calibrated(self) -> Calibrated:
        calibration = self.calibration
        if "op_times" in self.given:
            calibration = calibration.replace(op_times=self.given["op_times"])
        return Calibrated.of(calibration, self.model, self.gpu, self.framework, self.recipe)

    @property
    def fit(self) -> Fit | None:
        return self._calibrated.fit

    @property
    def op_times(self) -> OpTimes | None:
        return self._calibrated.op_times

    @of_software
    def constants(self) -> Constants:
        """The framework's, after calibration, on this host."""
        own = self.framework.constants
        # `step_overhead_ms` was fitted to the trainers of language models.
        is_bare = isinstance(self.model, LayerGraph) and not self.model.embeds_tokens
        if is_bare and own.graph_overhead_ms is not None:
            overhead_ms = min(own.step_overhead_ms, own.graph_overhead_ms)
            own = own.model_copy(update={"step_overhead_ms": overhead_ms})
        return on_host(calibrated_constants(own, self.fit), self.gpu, self.recipe)


def chain_of(model: Transformer | Model) -> Model:
    return model.chain if isinstance(model, Transformer) else model
