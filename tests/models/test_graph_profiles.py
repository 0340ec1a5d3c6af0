import json

import pytest

from shardwright import InputError, load_graph
from shardwright.models.graph import Kind, Timing, write_profile


def profile():
    def row(id, kind, inputs, source, output, **more):
        shapes = {"input_shapes": [source], "output_shape": output}
        times = {"times_us": {"1": [10, 20], "4": [30, 60]}}
        return {"id": id, "kind": kind, "inputs": inputs, **shapes, **times, **more}

    conv = {"params": {"kernel_size": [3, 1], "padding": [1, 0]}, "param_count": 36}
    layers = [
        row(0, "conv2d", [], [3, 8, 8], [4, 8, 8], **conv),
        row(1, "ReLU2d", [0], [4, 8, 8], [4, 8, 8], params={"inplace": True}),
        row(2, "flatten", [1], [4, 8, 8], [256]),
        row(3, "linear", [2], [256], [10], param_count=2570, measured=False),
    ]
    return {"name": "tiny", "input_shape": [3, 8, 8], "batches": [1, 4], "layers": layers}


@pytest.fixture
def load(tmp_path):
    def load(document, **options):
        (tmp_path / "tiny.json").write_text(json.dumps(document))
        return load_graph(tmp_path / "tiny.json", **options)

    return load


def test_a_profile_gives_times_kinds_and_flagged_placeholders(load):
    graph = load(profile())
    conv, relu, _, linear = graph.layers
    assert (conv.kind, conv.window.kernel, conv.flops) == (Kind.CONV, (3, 1), 2 * 36 * 64)
    assert conv.times[1] == Timing(batch=4, forward_s=30e-6, backward_s=60e-6)
    assert relu.in_place
    assert (linear.placeholder, linear.times) == (True, ())
    assert "1 of 4 layers were not measured" in graph.notes[0]


def test_rows_may_come_in_any_order_with_any_ids(load):
    document = profile()
    for row in document["layers"]:
        row["id"], row["inputs"] = 90 - row["id"], [90 - source for source in row["inputs"]]
    document["layers"].reverse()
    layers = load(document).layers
    assert [(x.id, x.inputs) for x in layers] == [(90, ()), (89, (0,)), (88, (1,)), (87, (2,))]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": [2]}, "cycle: 1 -> 2 -> 1"),
        ({"inputs": [1]}, "cycle"),
        ({"inputs": [7]}, "reads layer 7"),
        ({"input_shapes": [[5, 8, 8]], "output_shape": [5, 8, 8]}, "expects 5x8x8 from layer 0"),
        ({"output_shape": [5, 8, 8]}, "its input gives 4x8x8"),
        ({"times_us": {"1": [-1, 2], "4": [1, 2]}}, "is -1"),
        ({"times_us": {"1": [None, 2], "4": [1, 2]}}, "is None"),
        ({"times_us": {"1": [float("nan"), 2], "4": [1, 2]}}, "is nan"),
        ({"times_us": {}}, "no time for"),
        ({"time_us": {}}, "Did you mean 'times_us'"),
    ],
)
def test_bad_rows_are_refused_by_name(load, change, message):
    document = profile()
    document["layers"][1] |= change
    with pytest.raises(InputError, match=rf"tiny.json: layer 1 \(ReLU2d\w*\).*{message}"):
        load(document)


def test_a_window_must_give_the_stated_output(load):
    document = profile()
    document["layers"][0]["params"]["stride"] = 2
    with pytest.raises(InputError, match=r"layer 0 \(conv2d\).*its input gives 4x4x4"):
        load(document)


def test_a_files_shapes_cannot_be_changed(load):
    assert load(profile(), input_shape="3x8x8") == load(profile())
    with pytest.raises(InputError, match="shapes are fixed"):
        load(profile(), input_shape="3x9x9")


def test_written_profiles_load_to_the_same_graph(load, tmp_path):
    document = profile()
    document["layers"][0]["times_us"]["4"] = "oom"
    document["layers"][0]["split_times_us"] = [{"ways": [2, 1, 1, 1], "times_us": {"4": [7, 9]}}]
    graph = load(document)
    assert graph.layers[0].times[1].out_of_memory
    write_profile(graph, tmp_path / "again.json")
    assert load_graph(tmp_path / "again.json") == graph


@pytest.mark.parametrize(
    ("name", "placeholders"), [("vgg16", 0), ("wide_resnet101_2", 0), ("inception_v3", 18)]
)
def test_the_measured_profiles_load_as_they_are(shared, name, placeholders):
    graph, built_in = load_graph(shared / f"data/layer_profiles/{name}.json"), load_graph(name)
    assert sum(layer.placeholder for layer in graph.layers) == placeholders
    assert graph.measured_on == "NVIDIA A100"
    # They leave out some batch norms.
    assert graph.parameter_count == pytest.approx(built_in.parameter_count, rel=0.002)
    assert graph.flops == pytest.approx(built_in.flops, rel=0.02)
