"""Finds the `Transformer` that states a chain of units, if one does."""

from typing import Any

from shardwright.errors import InputError
from shardwright.models import parts
from shardwright.models.model import Model
from shardwright.models.transformer.shape import Experts, LatentAttention, TowerBlocks, Transformer


def briefly(model: Model, unused_ffn: object = None) -> Transformer | None:
    """`unused_ffn` is the MLP width to record if every layer has experts."""
    tower = model.blocks[: model.tower_layers]
    try:
        text = model.replace(blocks=model.blocks[len(tower) :]) if tower else model
        fields = _dimensions(text, unused_ffn)
        if tower:
            fields["tower"] = TowerBlocks(blocks=tower, tokens=model.encoder_tokens)
        guess = Transformer(**fields)
    except (InputError, KeyError):  # it lacks a part, or has a value, that no Transformer does
        return None
    same = guess.chain.units == model.units and guess.chain.layer_unit == model.layer_unit
    return guess if same else None


def _dimensions(model: Model, unused_ffn: object) -> dict[str, Any]:
    by_kind = [{type(part): part for part in unit.parts} for unit in model.units]
    layers: list[dict[type, Any]] = [by_kind[at] for at in model.layer_unit]
    ends: dict[type, Any] = by_kind[0] | by_kind[1]
    mixers = [layer.get(parts.LatentAttention) or layer[parts.Attention] for layer in layers]
    attention, table = mixers[0], ends[parts.Embedding]
    head = ends.get(parts.Head) or parts.Head(hidden=1, vocab=1, norm=ends[parts.Norm].form)
    same = ("hidden", "heads", "kv_heads", "head_dim", "qkv_bias", "qk_norm", "dropout", "causal")
    norms = [part for part in model.blocks[0].parts if type(part) is parts.Norm]
    feed_forward = layers[0].get(parts.Mlp) or layers[0][parts.RoutedExperts]
    fields: dict[str, Any] = {name: getattr(attention, name) for name in same}
    fields |= {
        "name": model.name,
        "quantization": model.quantization,
        "notes": model.notes,
        "layers": model.layers,
        "vocab": table.vocab,
        "labels": None if head.vocab == table.vocab else head.vocab * (parts.Head in ends),
        "label_bias": head.bias and head.vocab != table.vocab,
        "norm": "rms" if head.norm == "rms_fp32" else head.norm,
        "tied_embeddings": head.tied,
        "learned_positions": table.positions,
        "attention_out_bias": attention.out_bias,
        "attention_sinks": attention.sinks,
        "norms_per_layer": sum(norm.count for norm in norms),
        "parallel_residual": any(norm.place == "beside" for norm in norms),
        "eager": {
            "fp32_norm": head.norm == "rms_fp32",
            "fused_qkv": attention.fused_qkv,
            "fused_gate": feed_forward.fused_gate,
            "activation_tensors": feed_forward.activation_tensors,
            "logit_softcap": head.softcap,
            "score_softcap": attention.softcap,
            "joined_queries": attention.joined_queries,
            "fp32_softmax": attention.fp32_softmax,
            "squared_activation": feed_forward.squared,
        },
    }
    if any(norm.dropout != attention.dropout for norm in norms):
        fields["residual_dropout"] = not attention.dropout
    if window := max(mixer.window or 0 for mixer in mixers):
        fields |= {"sliding_window": window, "sliding_pattern": [bool(m.window) for m in mixers]}
    if isinstance(attention, parts.LatentAttention):
        fields["latent_attention"] = attention.model_dump(include=set(LatentAttention.model_fields))

    dense = [at for at, layer in enumerate(layers) if parts.RoutedExperts not in layer]
    if sparse := next((layer for layer in layers if parts.RoutedExperts in layer), None):
        routed, shared = sparse[parts.RoutedExperts], sparse.get(parts.Mlp)
        experts = routed.model_dump(include=set(Experts.model_fields))
        fields["experts"] = experts | {"shared_ffn": shared.ffn if shared else 0}
        fields["experts"]["dense_layers"] = dense
        fields["eager"]["fp32_router"] = routed.fp32_router
        fields |= {"ffn": unused_ffn or routed.ffn, "gated_mlp": routed.gated}
    if dense:
        mlp = layers[dense[0]][parts.Mlp]
        fields |= {"ffn": mlp.ffn, "gated_mlp": mlp.gated, "mlp_bias": mlp.bias}
    return fields
