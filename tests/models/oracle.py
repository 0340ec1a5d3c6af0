"""Holds a reader to the model that transformers builds from the same config.

check_parameters({"model_type": "llama"})    # on the meta device, at any size
check("llama", head_dim=24)                  # at a small size: also FLOPs and saved tensors
"""

import copy
from collections import defaultdict

import pytest

import shardwright as sw
from shardwright.costs.account import Account
from shardwright.costs.units import UnitLayout
from shardwright.models.parts import Ops
from shardwright.models.transformer.loading import from_config

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SEQ_LEN, BATCH = 96, 2
SMALL = {
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 384,
    "vocab_size": 160,
    "pad_token_id": 0,
}


def read(config):
    """The reader's model, as units."""
    model = from_config(config, "test", "config.json")
    return getattr(model, "chain", model)


def build(config, auto="AutoModelForCausalLM", device="meta", **options):
    # Here and not on import, since pytest imports this file twice.
    transformers.AttentionInterface.register("counted", _attend)
    transformers.AttentionMaskInterface.register("counted", transformers.masking_utils.eager_mask)
    keys = copy.deepcopy(config)
    theirs = transformers.CONFIG_MAPPING[keys.pop("model_type")].from_dict(keys)
    torch.manual_seed(0)
    with torch.device(device):
        return getattr(transformers, auto).from_config(theirs, **options)


def check_parameters(config, auto="AutoModelForCausalLM"):
    ours, theirs = read(config).parameters, build(config, auto).num_parameters()
    assert ours == theirs, f"{ours:,} parameters, but transformers builds {theirs:,}"


def check(model_type, *, base=SMALL, saved=True, auto="AutoModelForCausalLM", inputs=None, **keys):
    """`saved=False` is for a family whose CPU path saves other tensors than its GPU kernels."""
    config = {"model_type": model_type} | base | keys
    ratios = compare(config, auto, inputs)
    assert ratios["parameters"] == 1, ratios
    assert ratios["flops"] == pytest.approx(1, abs=0.02), ratios
    assert ratios["op_flops"] == pytest.approx(1, abs=0.02), ratios
    assert not saved or ratios["saved"] == pytest.approx(1, abs=0.05), ratios


def compare(config, auto="AutoModelForCausalLM", inputs=None, encoder_tokens=None):
    """Ours over theirs. `inputs` are added to the token ids and labels."""
    model = sw.Job.of(read(config), gpu="h100", encoder_tokens=encoder_tokens).chain
    fused = getattr(build(config, auto), "_supports_attention_backend", False)
    kernels = {"attn_implementation": "counted" if fused else "eager"}
    theirs = build(config, auto, "cpu", dtype=torch.bfloat16, **kernels).train()
    flops, saved = measure(theirs, inputs or {})
    job = {"gpu": "h100", "framework": "fsdp", "compiled": False, "loss": "plain"}
    account = Account(sw.Job.of(model, **job, attention="flash" if fused else "unfused"))
    costs = account.units(UnitLayout(seq_len=SEQ_LEN, micro_batch=BATCH))
    scale = account.job.constants.activation_scale
    kept = sum(
        n * (c.activations / scale + c.logits) for c, n in zip(costs, model.copies, strict=True)
    )
    op_flops = _op_flops(model, account.kernels)
    # An unfused product includes the masked scores, which model FLOPs leave out.
    masked = op_flops - _op_flops(model, account.kernels._replace(attention="flash"))
    return {
        "parameters": model.parameters / theirs.num_parameters(),
        "flops": float(BATCH * SEQ_LEN * model.forward_flops_per_token(SEQ_LEN) / (flops - masked)),
        "op_flops": float(op_flops / flops),
        "saved": float(kept.sum() / sum(size for size, _ in saved.values())),
    }


def measure(module, inputs):
    """The forward pass's matrix FLOPs, and the bytes and shape of each tensor that it saves."""
    from torch.utils.flop_counter import FlopCounterMode

    weights = {w.untyped_storage().data_ptr() for w in (*module.parameters(), *module.buffers())}
    saved, alive = {}, []

    def keep(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = (storage.nbytes(), (tensor.dtype, *tensor.shape))
            alive.append(tensor)
        return tensor

    ids = torch.randint(3, 100, (BATCH, SEQ_LEN), generator=torch.Generator().manual_seed(0))
    _Flash.flops = 0
    counter = FlopCounterMode(display=False, custom_mapping=_GROUPED)
    with counter, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor), _GpuOps():
        module(**{"input_ids": ids, "labels": ids, "use_cache": False} | inputs)
    return counter.get_total_flops() + _Flash.flops, saved


def _op_flops(model, kernels):
    axes = defaultdict(lambda: 1.0, seq_len=SEQ_LEN, micro_batch=BATCH, all_to_all_cp=0)
    axes["encoder_tokens"] = model.encoder_len(SEQ_LEN)
    total = 0.0
    for unit, copies in zip(model.units, model.copies, strict=True):
        ops = Ops(kernels, unit.length(None, axes["encoder_tokens"]))
        for part in unit.parts:
            part.write(ops)
        for row in ops.rows:
            if row.role == "forward" and row.kind in ("linear", "grouped", "product", "attention"):
                flops = (4 if row.kind == "attention" else 2) * row.times.at(axes)
                for size in row.sizes:
                    flops *= size.at(axes)
                total += copies * flops
    return total


class _Flash(torch.autograd.Function):
    """Saves what FlashAttention does, and counts the products that the model's own mask leaves."""

    flops = 0

    @staticmethod
    def forward(context, query, key, value):
        batch, heads, rows, _ = query.shape
        output = query.new_zeros(batch, rows, heads, value.shape[-1]) + 0.1
        if query.is_contiguous():  # SDPA lays its output out as the queries are
            output = output.transpose(1, 2).contiguous().transpose(1, 2)
        context.save_for_backward(query, key, value, output, torch.zeros(batch, heads, rows))
        return output


def _attend(module, query, key, value, attention_mask=None, **_):
    batch, heads, rows, width = query.shape
    pairs = rows * key.shape[2]
    if attention_mask is not None:
        pairs = int((attention_mask[0, 0] > -1e4).sum())
    _Flash.flops += 2 * batch * heads * pairs * (width + value.shape[-1])
    return _Flash.apply(query, key, value).contiguous(), None


class _GpuOps(torch.overrides.TorchFunctionMode):
    """Dropout keeps a one-byte mask on a GPU, but a whole tensor on the CPU."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if function is torch.nn.functional.dropout and keywords["p"] and keywords["training"]:
            return torch.native_dropout(arguments[0], keywords["p"], True)[0]
        return function(*arguments, **keywords)


_GROUPED = {
    torch.ops.aten._grouped_mm: lambda rows, weights, *_, **__: 2 * rows.numel() * weights[-1]
}
