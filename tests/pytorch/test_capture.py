import pickle
import subprocess
import sys
from collections import Counter

import pytest

import shardwright
from shardwright import InputError, from_torch, load_graph, plan_sharding
from shardwright.models.graph import Kind
from shardwright.pytorch import resolve_graph

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from torch import nn  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from pytorch import zoo  # noqa: E402

SERIES_PARALLEL = ["resnet50", "unet", "encoder", "gpt2", "llama", "vit"]


def call(module, inputs):
    return module(**inputs) if isinstance(inputs, dict) else module(inputs)


def really_saved_bytes(module, inputs):
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        call(module, inputs)
    for tensor in (*module.parameters(), *module.buffers(), *tree_leaves(inputs)):
        kept.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in kept.values())


def saved_bytes(graph, batch, float_bytes=4):
    kept = {graph.storage[i] for i, layer in enumerate(graph.layers) if layer.saves_output}
    for layer in graph.layers:
        kept |= {graph.storage[x] for k, x in enumerate(layer.inputs) if k in layer.saved_inputs}
    tensors = [graph.layers[index].output for index in kept - {-1}]
    tensors += [tensor for layer in graph.layers for tensor in layer.saved_extras]
    return sum(tensor.size_bytes(batch, float_bytes) for tensor in tensors)


def is_series_parallel(graph):
    edges = {(x, i) for i, layer in enumerate(graph.layers) for x in layer.inputs or ["in"]}
    edges |= {(i, "out") for i, readers in enumerate(graph.consumers) if not readers}
    while True:
        into, out_of = Counter(b for _, b in edges), Counter(a for a, _ in edges)
        if (link := next((n for n in into if into[n] == out_of[n] == 1), None)) is None:
            return len(edges) == 1
        (before,), (after,) = [a for a, b in edges if b == link], [b for a, b in edges if a == link]
        edges = edges - {(before, link), (link, after)} | {(before, after)}


class Calls(nn.Module):
    """A linear layer inside any function."""

    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(8, 8), function

    def forward(self, x):
        return self.function(self.linear, x)


@pytest.mark.parametrize("name", SERIES_PARALLEL)
def test_saved_tensors_match_a_real_pass_at_another_batch(name):
    module, inputs = getattr(zoo, name)()
    graph = from_torch(module, inputs)
    five = tree_map(lambda tensor: torch.cat([tensor[:1]] * 5), inputs)
    assert saved_bytes(graph, 5) == pytest.approx(really_saved_bytes(module, five), rel=1e-3)
    assert is_series_parallel(graph)


@pytest.mark.parametrize("name", [*SERIES_PARALLEL, "t5"])
def test_parameters_and_flops_match_pytorchs_own_counts(name):
    module, inputs = getattr(zoo, name)()
    graph = from_torch(module, inputs)
    found = {p.name: p.shape for layer in graph.layers for p in layer.parameters}
    assert found == {name: tuple(weight.shape) for name, weight in module.named_parameters()}
    assert graph.parameter_count == sum(weight.numel() for weight in module.parameters())
    assert {layer.module for layer in graph.layers} <= dict(module.named_modules()).keys()

    # The unfused kernel is the one that the counter knows, and it computes masked scores too.
    unfused = nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)
    with unfused, FlopCounterMode(display=False) as counter:
        call(module, inputs)
    masked = sum(layer.flops for layer in graph.layers if layer.op == "causal_attention")
    assert 2 * (graph.flops + masked) == pytest.approx(counter.get_total_flops(), rel=1e-3)


@pytest.mark.parametrize(
    ("labels", "is_language"), [((2,), False), ((2, 1), False), ((2, 9), True)]
)
def test_only_a_model_of_tokens_has_a_trainer_s_overhead(labels, is_language):
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 2))
    graph = from_torch(model, torch.zeros(labels, dtype=torch.long))
    step_s = plan_sharding(graph, gpus=1, global_batch=4, work_cap=0).step_time_s
    assert (step_s > 5e-3) == is_language


def test_a_captured_resnet_is_the_built_in_one():
    def essence(graph):
        return [
            (x.kind, x.inputs, x.output_shape, x.parameters, x.work, x.window, x.in_place)
            for x in graph.layers
        ]

    captured, built_in = from_torch(*zoo.resnet50()), load_graph("resnet50", input_shape="3x64x64")
    assert essence(captured) == essence(built_in)
    assert saved_bytes(captured, 7, 2) == saved_bytes(built_in, 7, 2)


def test_tied_weights_count_once():
    head = next(layer for layer in from_torch(*zoo.gpt2()).layers if layer.name == "lm_head")
    assert (head.parameters, head.tied_parameters) == ((), ("transformer.wte.weight",))


def test_adjusted_weights_belong_to_the_layer_that_uses_them():
    normalised = [nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)) for _ in range(2)]
    graph = from_torch(nn.Sequential(*normalised), torch.zeros(2, 8))
    assert [(x.kind, x.parameter_count) for x in graph.layers] == [(Kind.LINEAR, 64 + 8 + 8)] * 2


def test_experts_count_the_flops_of_the_tokens_that_they_get():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 100}
    config = MixtralConfig(**sizes, num_hidden_layers=1, num_attention_heads=8)
    graph = from_torch(MixtralForCausalLM(config), torch.zeros(2, 16, dtype=torch.long))
    experts = [layer for layer in graph.layers if layer.module.endswith("experts")]
    assert sum(layer.flops for layer in experts) == 2 * (16 * 2) * 3 * 64 * 96


def test_a_70b_model_needs_no_memory():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
    counts = {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
    with torch.device("meta"):
        module = LlamaForCausalLM(LlamaConfig(**sizes, **counts, use_cache=False))
    graph = from_torch(module, torch.zeros(1, 8192, dtype=torch.long))
    assert graph.parameter_count == 70_553_706_496
    assert sum(layer.op == "causal_attention" for layer in graph.layers) == 80


def test_the_module_and_the_random_state_are_left_alone():
    module = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).eval()
    state = torch.get_rng_state()
    with torch.inference_mode():
        graph = from_torch(module, torch.zeros(2, 8))
    assert [layer.kind for layer in graph.layers] == [Kind.LINEAR, Kind.BATCH_NORM, Kind.DROPOUT]
    assert graph.layers[2].saved_extras[0].size_bytes(batch=3, float_bytes=4) == 3 * 8
    assert not module.training
    assert module[1].num_batches_tracked == 0
    assert torch.equal(state, torch.get_rng_state())


def test_frozen_and_unused_weights_are_held_but_not_trained():
    module = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8))
    module.spare = nn.Parameter(torch.zeros(5))
    graph = from_torch(module, torch.zeros(2, 8))
    assert graph.columns["parameters"].tolist() == [72, 77]
    assert graph.columns["trainable_parameters"].tolist() == [0, 72]
    assert graph.layers[0].saved_inputs == ()
    assert "spare" in graph.notes[0]


def _write_slices(linear, x):
    out = torch.zeros(len(x), 16)
    out[:, :8] = linear(x)
    out[:, 8:] = linear(x).tanh()
    return out.exp()


@pytest.mark.parametrize(
    "function",
    [
        _write_slices,
        lambda linear, x: linear(x).topk(3).values.square(),
        lambda linear, x: linear(x)[:, torch.tensor([0, 2])].sigmoid(),
        lambda linear, x: linear(x).exp() if torch.arange(3).tolist() == [0, 1, 2] else None,
        lambda linear, x: nn.functional.linear(x.cos(), linear.weight.softmax(0)).relu_(),
        lambda linear, x: linear(x.to("cpu")).exp() + torch.ones(8, device="cpu"),
        lambda linear, x: torch.einsum("bi,bj->bij", linear(x), linear(x)).sin(),
    ],
)
def test_unusual_code_saves_what_it_really_does(function):
    graph = from_torch(Calls(function), torch.zeros(3, 8))
    assert saved_bytes(graph, 3) == really_saved_bytes(Calls(function), torch.zeros(3, 8))
    assert [readers for readers in graph.consumers if not readers] == [()]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda linear, x: linear(x).repeat(2**26, 1).tolist(), "depends on a tensor's values"),
        (lambda linear, x: linear(x).view(7), "RuntimeError: shape .*7"),
        (lambda linear, x: {}["key"], "KeyError: 'key'"),
    ],
)
def test_a_failure_names_the_module_and_the_cause(function, cause):
    module = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.ReLU(), Calls(function)))
    with pytest.raises(InputError, match=rf"Sequential: in module '1.1' \(Calls\), .*{cause}"):
        from_torch(module, torch.zeros(2, 8))


def test_a_lazy_module_is_named():
    with pytest.raises(InputError, match=r"module '1' \(LazyLinear\).*Run it once"):
        from_torch(nn.Sequential(nn.ReLU(), nn.LazyLinear(4)), torch.zeros(2, 8))


def test_the_planners_take_factories(run):
    command = run("burst pytorch.zoo:gpt2 --input 16 --gpus 4 --global-batch 8 --no-overlap --json")
    job = {"input_shape": "16", "gpus": 4, "global_batch": 8, "overlap": False}
    plan = shardwright.plan_burst("pytorch.zoo:gpt2", **job)
    assert command.json["step_time_s"] == plan.step_time_s
    assert plan.bound_is_best
    assert pickle.loads(pickle.dumps(shardwright.plan_burst)) is shardwright.plan_burst


def test_a_factory_by_module_or_by_file(zoo_path):
    by_module = resolve_graph("pytorch.zoo:gpt2", input_shape="16")
    assert by_module.layers[0].output_shape == (16, 64)
    assert by_module.layers == resolve_graph(f"{zoo_path}:gpt2", input_shape=[16]).layers
    assert resolve_graph("pytorch.zoo:mlp", input_shape="5x16").flops == 2 * 5 * (16 + 4) * 32


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("pytorch.zoo:mlp", {}, "--input 3x224x224"),
        ("pytorch.zoo:mlp", {"input_shape": "15"}, r"in module '0' \(Linear\)"),
        ("pytorch.zoo:mlp", {"allow_code": False}, "--allow-code"),
        ("pytorch.zoo:absent", {}, "no attribute 'absent'"),
        ("pytorch.absent:mlp", {}, "No module named 'pytorch.absent'"),
        ("builtins:dict", {}, "returned a dict"),
    ],
)
def test_bad_factories_are_explained(source, options, message):
    with pytest.raises(InputError, match=message):
        resolve_graph(source, **options)


def test_without_pytorch_built_in_graphs_work_and_factories_say_what_to_install():
    code = (
        "import sys; sys.modules['torch'] = None\n"
        "from shardwright.pytorch import resolve_graph\n"
        "print(len(resolve_graph('vgg16'))); resolve_graph('my.model:build')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "40\n"
    assert "pip install 'shardwright[torch]'" in done.stderr
