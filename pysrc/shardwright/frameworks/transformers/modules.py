"""The modules that a recipe trains, as PEFT and axolotl are told of them."""

import re
from collections.abc import Iterable
from typing import Any

from shardwright.frameworks.result import Account
from shardwright.frameworks.transformers import names
from shardwright.frameworks.transformers.names import Linears
from shardwright.job.job import Job
from shardwright.job.setup import chain_of
from shardwright.job.tuned_chain import model_targets
from shardwright.models import parts
from shardwright.models.families.family import TEXT_ALONE
from shardwright.models.graph import LayerGraph
from shardwright.models.model import Model
from shardwright.models.parts.captured import Captured
from shardwright.models.storage import STORAGE_BYTES
from shardwright.models.transformer import Transformer

ALL_BUT = "^(?!(.+.)?"
"""Starts a pattern of axolotl's that names what stays frozen."""


class Layers:
    """A model as transformers builds it."""

    def __init__(self, model: Transformer | Model) -> None:
        self._chain, self.checkpoint = chain_of(model), model.checkpoint
        self._names = names.NAMES.get(self.checkpoint.model_type, names.Names())
        self._blocks = [unit.parts for unit in self._chain.units[2:] if not unit.tower_tp]
        self.has_tower = any(unit.tower_tp for unit in self._chain.units)
        held = any(isinstance(part, parts.Weights) for part in self._chain.embedding.parts)
        self._has_unread_tower = held or TEXT_ALONE in self._chain.notes
        self._is_wrapped = self.has_tower or self._has_unread_tower
        self.blocks = sum(not unit.tower_tp for unit in self._chain.blocks)
        self.targets = model_targets(self._chain)
        self.stored = model.quantization.storage if model.quantization else None
        self.experts = self._all(parts.RoutedExperts)
        attention, captured = self._all(parts.Attention), bool(self._all(Captured))
        self.attends = bool(attention) or captured
        self.needs_mask = captured or any(part.window or part.chunk for part in attention)
        self.has_sdpa, self.has_flash = self.checkpoint.has_sdpa, self.checkpoint.has_flash

    def _all(self, kind: type[Any]) -> list[Any]:
        return [part for block in self._blocks for part in block if isinstance(part, kind)]

    def linears(self) -> Linears:
        own, latent = dict(self._names.replaced), self._all(parts.LatentAttention)
        if latent:
            own |= {**names.LATENT, **(names.LATENT_QUERY if latent[0].q_lora_rank else {})}
        hybrid = latent and not all(
            any(isinstance(part, parts.LatentAttention) for part in block) for block in self._blocks
        )
        taken = set() if hybrid else set(" ".join(own.values()).split())
        own = {name: target for name, target in names.LLAMA.items() if target not in taken} | own
        return own | dict(self._names.added)

    def stacked(self) -> Linears:
        if not self.experts:
            return {}
        first = {"experts.gate_up_proj": "gate up"} if self.experts[0].gated else {}
        return (first or {"experts.up_proj": "up"}) | {"experts.down_proj": "down"}


class Modules(Layers):
    def __init__(self, job: Job, account: Account) -> None:
        assert not isinstance(job.model, LayerGraph)
        super().__init__(job.model)
        self._recipe, self._account, kind = job.recipe, account, self.checkpoint.model_type
        account.refuse(kind in names.NO_DECODER, f"it trains decoders, and {kind} is not one.")

    def adapters(self) -> dict[str, Any]:
        """PEFT's `target_modules`, `target_parameters` and `modules_to_save`."""
        recipe, account = self._recipe, self._account
        if recipe.method == "full":
            return dict.fromkeys(("adapted_modules", "adapted_parameters", "whole_modules"))
        account.note(
            self._all(Captured)
            or self._has_unread_tower
            or not (self.checkpoint.model_type or self.checkpoint.path),
            "The names of this model's modules are not known, so Llama's are written. Check them.",
        )
        modules, stacked = self._targeted(self.linears()), self._targeted(self.stacked())
        if self.experts:
            self._check_experts(stacked)
        whole = {"+embedding": self._names.embedding, "+head": "lm_head"}
        everywhere = not (self._is_wrapped or recipe.frozen_layers)
        return {
            "adapted_modules": modules if everywhere else self._pattern(modules),
            "adapted_parameters": stacked or None,
            "whole_modules": [name for key, name in whole.items() if key in recipe.targets] or None,
        }

    def _check_experts(self, stacked: list[str]) -> None:
        recipe, account = self._recipe, self._account
        account.refuse(
            stacked and recipe.lora_dropout,
            "PEFT has no lora_dropout on experts. Set 0, or use lora_targets q,k,v,o.",
        )
        account.refuse(
            recipe.frozen_layers,
            "its export has no frozen_layers for adapters in a model with experts. Set 0.",
        )
        if "experts.gate_up_proj" not in stacked:
            return
        account.refuse(
            not {"gate", "up"} <= recipe.targets,
            "an expert's gate and up are one weight. Put both in lora_targets, or neither.",
        )
        doubles = self.checkpoint.doubles_expert_rank
        is_packed = STORAGE_BYTES[recipe.weight_precision] < 2
        account.note(
            is_packed or not recipe.grouped_gemm,
            f"An expert's gate and up share an adapter of rank {recipe.lora_rank} × {1 + doubles}, "
            "so other parameters train than were counted.",
        )

    def _targeted(self, linears: Linears) -> list[str]:
        """A layer that computes several targets takes an adapter for any of them."""
        return [name for name, own in linears.items() if self._recipe.targets & set(own.split())]

    def _pattern(self, modules: list[str]) -> str:
        """For PEFT's `re.fullmatch`."""
        stack = r"language_model\.(model\.)?layers" if self._is_wrapped else "(layers|h)"
        skipped = rf"(?!{self._frozen_numbers()}\.)" if self._recipe.frozen_layers else ""
        pattern = rf".*{stack}\.{skipped}\d+\.(.*\.)?{_any_of(map(re.escape, modules))}"
        if not self.has_tower or "tower" in self._recipe.frozen_parts:
            return pattern
        tower = _any_of(self._targeted(names.TOWERS))
        tower += r"\.linear" * (self.checkpoint.model_type == "gemma4")
        return rf"{pattern}|.*vis\w+\.(.*\.)?(layers|blocks)\.\d+\..*\.{tower}"

    def _frozen_numbers(self) -> str:
        return _any_of(map(str, range(self._recipe.frozen_layers)))

    def unfrozen(self) -> list[str] | None:
        """axolotl's `unfrozen_parameters`, in which a dot is itself unless a plus follows."""
        frozen, ends = self._recipe.frozen_parts, {"embedding", "head"}
        if self._chain.tied_embeddings and frozen & ends:
            frozen |= ends
        stack = "language_model.(model.)?layers" if self._is_wrapped else "(layers|h)"
        places = {"embedding": self._names.embedding, "head": "lm_head"}
        places["tower"] = "|".join(names.TOWER_MODULES)
        stay = [place for part, place in places.items() if part in frozen]
        stay += [f"{stack}.{self._frozen_numbers()}"] * bool(self._recipe.frozen_layers)
        return [f"{ALL_BUT}{_any_of(stay)}.)"] if stay else None


def _any_of(words: Iterable[str]) -> str:
    return f"({'|'.join(words)})"
