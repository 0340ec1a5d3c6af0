"""Well-known networks, with the modules and names of their usual PyTorch versions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from shardwright.models.graph import traits
from shardwright.models.graph.builder import GraphBuilder, Value
from shardwright.models.graph.inception import inception_v3
from shardwright.models.graph.layer import Shape

CLASSES = 1000


def vgg16(net: GraphBuilder, x: Value) -> None:
    """Simonyan and Zisserman, 2015, configuration D."""
    names = (f"features.{index}" for index in range(31))
    for filters, convolutions in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(convolutions):
            x = net.conv2d(x, filters, 3, padding=1, name=next(names))
            x = net.activation(x, name=next(names))
        x = net.max_pool(x, 2, name=next(names))
    x = net.flatten(net.adaptive_avg_pool(x, 7))
    for index in (0, 3):
        x = net.linear(x, 4096, name=f"classifier.{index}")
        x = net.activation(x, name=f"classifier.{index + 1}")
        x = net.dropout(x, name=f"classifier.{index + 2}")
    net.linear(x, CLASSES, name="classifier.6")


def resnet(net: GraphBuilder, x: Value, depths: Sequence[int], widening: int = 1) -> None:
    """He et al., 2016, with the stride on the 3×3 convolution."""
    x = net.conv2d(x, 64, 7, stride=2, padding=3, bias=False, name="conv1")
    x = net.activation(net.batch_norm(x, name="bn1"))
    x = net.max_pool(x, 3, stride=2, padding=1)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            with net.module(f"layer{stage + 1}.{block}"):
                stride = 2 if stage and not block else 1
                x = _bottleneck(net, x, widening * 64 << stage, 256 << stage, stride)
    net.linear(net.flatten(net.adaptive_avg_pool(x)), CLASSES, name="fc")


def _bottleneck(net: GraphBuilder, x: Value, inner: int, outer: int, stride: int) -> Value:
    y = net.conv2d(x, inner, 1, bias=False, name="conv1")
    y = net.activation(net.batch_norm(y, name="bn1"))
    y = net.conv2d(y, inner, 3, stride=stride, padding=1, bias=False, name="conv2")
    y = net.activation(net.batch_norm(y, name="bn2"))
    y = net.batch_norm(net.conv2d(y, outer, 1, bias=False, name="conv3"), name="bn3")
    if x.shape[0] != outer:
        x = net.conv2d(x, outer, 1, stride=stride, bias=False, name="downsample.0")
        x = net.batch_norm(x, name="downsample.1")
    return net.activation(net.add(y, x, in_place=True))


def unet(net: GraphBuilder, x: Value) -> None:
    """Ronneberger et al., 2015, with padded convolutions, batch norm and two classes."""
    skips = []
    for level in range(4):
        with net.module(f"down{level + 1}"):
            skips.append(_double_conv(net, x, 64 << level))
            x = net.max_pool(skips[-1], 2)
    with net.module("bottom"):
        x = _double_conv(net, x, 1024)
    for level, skip in enumerate(reversed(skips)):
        with net.module(f"up{level + 1}"):
            x = net.conv_transpose2d(x, skip.shape[0], 2, stride=2)
            if x.shape != skip.shape:
                x = net.layer([x], skip.shape, name="pad", saved_inputs=())
            x = _double_conv(net, net.concat([skip, x]), skip.shape[0])
    net.conv2d(x, 2, 1, name="head")


def _double_conv(net: GraphBuilder, x: Value, filters: int) -> Value:
    for index in (1, 2):
        x = net.conv2d(x, filters, 3, padding=1, bias=False, name=f"conv{index}")
        x = net.activation(net.batch_norm(x, name=f"bn{index}"))
    return x


def vit_b(net: GraphBuilder, x: Value) -> None:
    """Dosovitskiy et al., 2021: ViT-Base with patches of 16."""
    width = 768
    x = net.conv2d(x, width, 16, stride=16, name="patch_embed.proj")
    _, rows, columns = traits.image(x.shape)
    shape = (rows * columns + 1, width)
    tables = {"cls_token": (1, width), "pos_embed": shape}
    x = net.layer([x], shape, parameters=tables, name="tokens", saved_inputs=())
    for block in range(12):
        with net.module(f"blocks.{block}"):
            y = net.layer_norm(x, name="norm1")
            with net.module("attn"):
                y = net.attention(net.linear(y, 3 * width, name="qkv"), heads=12)
                y = net.linear(y, width, name="proj")
            x = net.add(x, y)
            y = net.linear(net.layer_norm(x, name="norm2"), 4 * width, name="mlp.fc1")
            y = net.linear(net.activation(y, "gelu", name="mlp.act"), width, name="mlp.fc2")
            x = net.add(x, y)
    x = net.reshape(net.layer_norm(x, name="norm"), (width,), name="class_token")
    net.linear(x, CLASSES, name="head")


class Network(NamedTuple):
    write: Callable[[GraphBuilder, Value], None]
    input_shape: Shape = (3, 224, 224)
    aliases: tuple[str, ...] = ()


NETWORKS = {
    "vgg16": Network(vgg16),
    "resnet50": Network(partial(resnet, depths=(3, 4, 6, 3))),
    "resnet101": Network(partial(resnet, depths=(3, 4, 23, 3))),
    "resnet152": Network(partial(resnet, depths=(3, 8, 36, 3))),
    "wide_resnet101_2": Network(
        partial(resnet, depths=(3, 4, 23, 3), widening=2), aliases=("wrn101-2", "wideresnet101")
    ),
    "inception_v3": Network(inception_v3, (3, 299, 299)),
    "unet": Network(unet, (3, 256, 256)),
    "vit_b": Network(vit_b, aliases=("vit-b-16", "vit-b/16", "vit-base")),
}
