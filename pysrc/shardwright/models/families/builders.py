"""Builders of parts from a config's usual keys. A family names those that it uses.

A builder gives the parts of one layer. Any field of its part can be given to it as a constant, or
as a function of the config and the layer, such as `flag("attention_bias")`.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self, TypeAlias

from shardwright.errors import InputError
from shardwright.models import parts
from shardwright.models.families.config import Config
from shardwright.models.model import MAX_LAYERS, Model, Unit

Value: TypeAlias = Callable[[Config, int], Any]
Builder: TypeAlias = Callable[[Config, int], Sequence[parts.Part]]


def size(key: str) -> Value:
    return lambda config, layer: config.size(key, layer=layer)


def count(key: str) -> Value:
    return lambda config, layer: config.count(key, layer=layer)


def flag(key: str) -> Value:
    return lambda config, _: config.flag(key)


def value_of(value: Any, config: Config, layer: int) -> Any:
    return value(config, layer) if callable(value) else value


def part(kind: type[parts.Part], **fields: Any) -> Builder:
    """One part of any kind. `hidden` is `hidden_size` unless it is given."""
    fields = {"hidden": size("hidden_size")} | fields
    fixed = {name: value for name, value in fields.items() if not callable(value)}
    read = {name: value for name, value in fields.items() if callable(value)}
    return lambda config, layer: [
        _made(kind, **fixed, **{name: value(config, layer) for name, value in read.items()})
    ]


@lru_cache(maxsize=1024)
def _made(kind: Any, /, **fields: Any) -> Any:
    """Most layers repeat, and checking a part takes longer than finding it."""
    return kind(**fields)


def nothing(config: Config, layer: int) -> list[parts.Part]:
    return []


def both(*builders: Builder) -> Builder:
    return lambda config, layer: [each for build in builders for each in build(config, layer)]


def when(condition: Any, then: Any, otherwise: Any = nothing) -> Value:
    """Chooses between two builders, or two values."""
    return lambda config, layer: value_of(
        then if value_of(condition, config, layer) else otherwise, config, layer
    )


def by_type(choices: Mapping[Any, Any], usual: Any = None, key: str = "layer_types") -> Value:
    """Chooses by the layer's entry under `key`, or by `usual` if the config has no such list."""

    def choose(config: Config, layer: int) -> Any:
        kind = config.at(key, layer)
        kind = value_of(usual, config, layer) if kind is None else kind
        if not isinstance(kind, str | int) or kind not in choices:
            config.refuse(f"{key} has {kind!r}, which no reader models in this family.")
        return value_of(choices[kind], config, layer)

    return choose


def head_dim(config: Config, layer: int) -> int:
    if config.get("head_dim"):
        return config.size("head_dim", layer=layer)
    return even_head_dim(config, layer)


def even_head_dim(config: Config, layer: int) -> int:
    """For the families that ignore `head_dim`."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads", layer=layer)
    if hidden % heads:
        raise InputError(
            f"num_attention_heads ({heads}) must divide hidden_size ({hidden}); "
            "correct one of them, or give head_dim."
        )
    return hidden // heads


def kv_heads(config: Config, layer: int) -> int:
    heads = config.size("num_attention_heads", layer=layer)
    return config.size("num_key_value_heads", heads, layer=layer)


def window(slides: Any = True, key: str = "sliding_window", enabled: Any = True) -> Value:
    """A layer's window. `slides` says which layers have one, if there is no `layer_types`."""
    usual = when(slides, "sliding_attention", "full_attention")
    choose = by_type({"sliding_attention": True, "full_attention": False}, usual)
    never = by_type({"sliding_attention": None, "full_attention": None}, "full_attention")

    def reach(config: Config, layer: int) -> Any:
        config.ignore(key)
        if not value_of(enabled, config, layer):
            return never(config, layer)
        return (choose(config, layer) and config.count(key)) or None

    return reach


def not_every(period: int | str, offset: int = 1) -> Value:
    """True but for one layer in each period, which may be a key. `offset` 1 makes it the last."""
    every = size(period) if isinstance(period, str) else period
    return lambda config, layer: (layer + offset) % value_of(every, config, layer) > 0


def activation_tensors(config: Config, layer: int) -> int:
    """Some activations are several ops in transformers, and ReLU saves only its output."""
    name = str(config.get("hidden_act"))
    return {"gelu_new": 3, "gelu_fast": 6, "quick_gelu": 1, "relu": -1}.get(name, 0)


def attention(
    bias: Any = False, kind: type[parts.Part] = parts.Attention, **fields: Any
) -> Builder:
    """`bias` is that of all four projections."""
    usual = {"heads": size("num_attention_heads"), "kv_heads": kv_heads, "head_dim": head_dim}
    usual |= {"qkv_bias": bias, "out_bias": bias, "dropout": flag("attention_dropout")}
    return part(kind, **usual | fields)


def latent_attention(kind: type[parts.Part] = parts.LatentAttention, **fields: Any) -> Builder:
    def heads(config: Config, layer: int) -> int:
        config.ignore("num_key_value_heads", "head_dim", "qk_head_dim")  # they follow from the rest
        return config.size("num_attention_heads")

    usual = {
        "heads": heads,
        "kv_heads": heads,
        "head_dim": size("qk_nope_head_dim"),
        "rope_head_dim": size("qk_rope_head_dim"),
        "value_head_dim": size("v_head_dim"),
        "q_lora_rank": count("q_lora_rank"),
        "kv_lora_rank": size("kv_lora_rank"),
        "qkv_bias": flag("attention_bias"),
        "out_bias": flag("attention_bias"),
        "dropout": flag("attention_dropout"),
    }
    return part(kind, **usual | fields)


def mlp(**fields: Any) -> Builder:
    usual = {"ffn": size("intermediate_size"), "activation_tensors": activation_tensors}
    usual["squared"] = lambda config, _: config.get("hidden_act") == "relu2"
    return part(parts.Mlp, **usual | fields)


def experts(shared: Any = 0, shared_bias: Any = False, **fields: Any) -> Builder:
    """Routed experts. `shared` is the width of all the shared ones together."""
    usual = {"count": size("num_local_experts"), "top_k": size("num_experts_per_tok")}
    routed = part(parts.RoutedExperts, **usual | {"ffn": size("moe_intermediate_size")} | fields)
    always = mlp(ffn=shared, gated=fields.get("gated", True), bias=shared_bias)
    return both(when(shared, always), routed)


def _groups(config: Config) -> tuple[int, int]:
    """How many groups the experts form, and how many a token may use. (1, 1) is no limit."""
    groups, used = config.get("n_group", 1), config.get("topk_group", 1)
    if type(groups) is not int or type(used) is not int or not 0 < used < groups:
        return 1, 1
    each, left = divmod(config.size("num_local_experts"), groups)
    has_room = not left and each * used >= config.size("num_experts_per_tok", 1)
    return (groups, used) if has_room and config.get("topk_method") != "greedy" else (1, 1)


GROUPED: dict[str, Any] = {
    "expert_groups": lambda config, _: _groups(config)[0],
    "top_groups": lambda config, _: _groups(config)[1],
}
"""The fields of experts whose router limits a token to some groups, as DeepSeek's does."""


def shared_experts(key: str = "n_shared_experts", width: str = "moe_intermediate_size") -> Value:
    return lambda config, _: config.count(key) * config.size(width)


def from_layer(key: str) -> Value:
    return lambda config, layer: layer >= config.count(key)


def qwen_sparse(config: Config, layer: int) -> bool:
    """Which of Qwen's layers have experts."""
    step, dense = config.size("decoder_sparse_step", 1), config.lists("mlp_only_layers", layer)
    return config.count("num_local_experts") > 0 and not dense and (layer + 1) % step == 0


@dataclass(frozen=True)
class Decoder:
    """Reads a stack of blocks: a norm and a mixer, then a norm and a feed-forward.

    A half whose builder gives no parts has no norm either.
    """

    attention: Builder
    feed_forward: Builder
    norm: Any = "rms"
    """A `NormForm`."""
    norms: Any = (1, 1)
    """`Norm.count` for each half."""
    dropout: Any = False
    """On the residual branches."""
    places: Any = ("before", "before")
    """`Norm.place` for each half."""
    embedding: Builder | None = None
    head: Builder | None = None
    """These replace the usual ends."""
    names: Mapping[str, str] | None = None
    """The family's own keys for the usual ones, where transformers takes no other."""
    requires: Mapping[str, Any] | None = None
    """Keys that are modelled at one value only."""
    ignores: str = ""
    """Keys that cost nothing."""

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def __call__(self, config: Config) -> Model:
        config.rename(self.names or {})
        usual = {"add_cross_attention": False, "is_causal": True, "per_layer_config": {}}
        config.require(**{key: usual[key] for key in usual if key not in self.ignores.split()})
        config.require(**{k: value_of(v, config, 0) for k, v in (self.requires or {}).items()})
        if config.get("hidden_act") in ("xielu", "prelu"):  # these have parameters
            config.require(hidden_act=(self.requires or {}).get("hidden_act"))
        config.ignore(*self.ignores.split())
        hidden = config.size("hidden_size")
        first, last = self.embedding or embedding(), self.head or head(norm=self.norm)
        return Model(
            blocks=self.blocks(config),
            embedding=Unit(parts=tuple(first(config, 0)), width=hidden),
            head=Unit(parts=tuple(_for_task(config, last(config, 0))), width=hidden),
        )

    def blocks(self, config: Config, tokens: int | None = None) -> tuple[Unit, ...]:
        if (layers := config.size("num_hidden_layers")) > MAX_LAYERS:
            config.wrong("num_hidden_layers", f"be less than or equal to {MAX_LAYERS}")
        hidden, units, blocks = config.size("hidden_size"), dict[Any, Unit](), []
        for layer in range(layers):
            members = self.block(config, layer)
            if (key := tuple(map(id, members))) not in units:
                units[key] = Unit(parts=members, width=hidden, tokens=tokens)
            blocks.append(units[key])
        return tuple(blocks)

    def block(self, config: Config, layer: int) -> tuple[parts.Part, ...]:
        norm = {
            "hidden": config.size("hidden_size"),
            "form": value_of(self.norm, config, layer),
            "dropout": value_of(self.dropout, config, layer),
        }
        halves = {"attention_norm": self.attention, "mlp_norm": self.feed_forward}
        counts, places = (value_of(pair, config, layer) for pair in (self.norms, self.places))
        members = []
        for (module, build), norms, place in zip(halves.items(), counts, places, strict=True):
            if half := build(config, layer):
                members += [_made(parts.Norm, **norm, module=module, count=norms, place=place)]
                members += half
        return tuple(members)


def _for_task(config: Config, members: Sequence[parts.Part]) -> Sequence[parts.Part]:
    """The head of the class that the config names, in place of the language model's."""
    named = " ".join(config.architectures[:1])
    task = re.search(
        r"(?<!LMHead)(?<!Heads)Model$|(Sequence|Token)Classification$|Answering$", named
    )
    head = members[-1]
    if task is None or config.is_nested:
        return members
    if config.get("auto_map") or not isinstance(head, parts.Head):
        config.note(f"The config is a {named}, but is planned with a language-model head.")
        return members
    names = config.get("id2label")
    labels = config.size("num_labels", len(names) if isinstance(names, dict) and names else 2)
    labels = {"Model": 0, "Answering": 2}.get(task[0], labels)
    bias = task[0] in ("TokenClassification", "Answering")
    return [*members[:-1], parts.classifier(head.hidden, head.norm, labels, bias)]


def embedding(**fields: Any) -> Builder:
    return part(parts.Embedding, **{"vocab": size("vocab_size")} | fields)


def head(**fields: Any) -> Builder:
    usual = {"vocab": size("vocab_size"), "tied": flag("tie_word_embeddings")}
    return part(parts.Head, **usual | fields)
