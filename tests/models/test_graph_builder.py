import pickle

import numpy as np
import pytest

from shardwright import GraphBuilder, InputError, LayerGraph, load_graph
from shardwright.models.graph import NETWORKS, Kind

PUBLISHED = {
    # Parameters, and billions of multiply-adds for one image.
    "vgg16": (138_357_544, 15.47),
    "resnet50": (25_557_032, 4.09),
    "resnet101": (44_549_160, 7.80),
    "resnet152": (60_192_808, 11.51),
    "wide_resnet101_2": (126_886_696, 22.75),
    "inception_v3": (23_834_568, 5.71),
    "unet": (31_037_698, None),
    "vit_b": (86_567_656, 17.56),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_built_in_graphs_have_their_published_sizes(name):
    graph, (parameters, multiply_adds) = load_graph(name), PUBLISHED[name]
    assert graph.parameter_count == parameters
    assert multiply_adds is None or round(graph.flops / 2e9, 2) == multiply_adds
    assert len({layer.name for layer in graph.layers}) == len(graph)
    assert [readers for readers in graph.consumers if not readers] == [()]


@pytest.mark.parametrize("name", NETWORKS)
def test_graphs_survive_saving_and_pickling(name, tmp_path):
    graph = load_graph(name, input_shape="3x81x100")
    graph.save(tmp_path / "graph.json")
    assert load_graph(tmp_path / "graph.json") == graph
    copied = pickle.loads(pickle.dumps(graph))
    assert copied == graph
    assert np.array_equal(copied.columns, graph.columns)


def test_shapes_follow_the_input():
    layers = {layer.name: layer for layer in load_graph("resnet50", input_shape=(3, 80, 40)).layers}
    assert layers["conv1"].output_shape == (64, 40, 20)
    assert layers["layer4.2.conv3"].output_shape == (2048, 3, 2)


def test_a_small_language_model():
    net = GraphBuilder("lm")
    table = net.embedding(net.input((10,), indices=True), 50, 8)
    x = net.layer_norm(table)
    heads = net.attention(*(net.linear(x, 8, bias=False) for _ in "qkv"), heads=2, causal=True)
    x = net.dropout(net.add(table, heads))
    net.loss(net.linear(x, 50, bias=False, tied_to=table, name="head"))
    graph = net.build()

    assert graph.parameter_count == 50 * 8 + 2 * 8 + 3 * 8 * 8
    # Three projections, half of the two attention products, and the head.
    assert graph.flops == 2 * 10 * (3 * 8 * 8 + 10 * 8 + 8 * 50)
    assert graph.layers[-2].tied_parameters == ("embedding.weight",)
    assert graph.inputs[0].size_bytes(batch=3, float_bytes=2) == 3 * 10 * 8


def test_in_place_layers_share_storage_and_data_needs_no_gradient():
    net = GraphBuilder("net")
    x = net.conv2d(net.max_pool(net.input((3, 8, 8)), 2), 4, 1)
    net.linear(net.flatten(net.activation(x)), 2)
    graph = net.build()
    assert graph.storage == (0, 1, 1, 1, 4)
    assert graph.needs_gradient == (False, True, True, True, True)
    assert graph.columns["backward_products"][[1, 4]].tolist() == [1, 2]


def test_a_general_layer_keeps_its_costs():
    net = GraphBuilder("net")
    net.layer([net.input((6,))], (3,), flops=900, parameters={"w": (5, 2)}, times_s={4: (1, 2)})
    (layer,) = net.build().layers
    assert (layer.kind, layer.flops, layer.parameter_count) == (Kind.GENERAL, 900, 10)
    assert (layer.times[0].batch, layer.times[0].backward_s) == (4, 2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda net, x: net.add(x, net.input((4, 4, 4))), "4x8x8, 4x4x4; they must have one shape"),
        (lambda net, x: net.concat([x, net.input((4, 4, 4))]), "agree on every other"),
        (lambda net, x: net.conv2d(x, 4, 9), "9x9 window is larger"),
        (lambda net, x: net.conv2d(x, 0, 1), "greater than or equal to 1"),
        (lambda net, x: net.conv2d(x, 4, 1, groups=3), r"groups \(3\)"),
        (lambda net, x: net.max_pool(x, 2, stride=0), "stride"),
        (lambda net, x: net.max_pool(net.input((8,)), 2), "channels x height x width"),
        (lambda net, x: net.activation(x, "rleu"), "Did you mean 'relu'"),
        (lambda net, x: net.attention(net.input((5, 12)), heads=3), r"heads \(3\)"),
        (lambda net, x: net.linear(x, 3, tied_to=x), "weight is 3x8"),
        (lambda net, x: net.layer([x], (1,), times_s={1: (-1, 1)}), "forward_s is -1"),
        (lambda net, x: net.layer([x], (1,), times_s={1: (1, None)}), "lacks"),
    ],
)
def test_mistakes_name_the_layer(mistake, message):
    net = GraphBuilder("net")
    x = net.conv2d(net.input((3, 8, 8)), 4, 1)
    named = rf"(?s)layer 1 \(block\.\w+\): .*{message}"
    with pytest.raises(InputError, match=named), net.module("block"):
        mistake(net, x)


def test_an_edited_graph_is_checked_again():
    body = load_graph("vgg16").to_dict()
    body["layers"][2]["inputs"] = [3]
    with pytest.raises(InputError, match=r"layer 2 \(features.2\).*cycle"):
        LayerGraph.from_dict(body)
    body["layers"][2]["input"] = body["layers"][2].pop("inputs")
    with pytest.raises(InputError, match=r"layer 2 \(features.2\).*Did you mean 'inputs'"):
        LayerGraph.from_dict(body)


@pytest.mark.parametrize(
    ("source", "shape", "message"),
    [
        ("resnet5", None, "Did you mean 'resnet50'"),
        ("vgg16", "3x0x9", "whole sizes from 1"),
        ("vgg16", "1x3x224x224", "channels x height x width"),
        ("vgg16", "3x16x16", r"layer 30 \(features.30\).*larger input"),
        ("absent.json", None, "cannot read"),
    ],
)
def test_bad_sources_are_explained(source, shape, message):
    with pytest.raises(InputError, match=message):
        load_graph(source, input_shape=shape)
