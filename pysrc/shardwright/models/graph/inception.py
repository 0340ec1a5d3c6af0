"""Inception-v3 (Szegedy et al., 2016), without the auxiliary head."""

from collections.abc import Callable

from shardwright.models.graph.builder import GraphBuilder, Value
from shardwright.models.graph.traits import Pair

_ROW, _COLUMN = (1, 7), (7, 1)


def inception_v3(net: GraphBuilder, x: Value) -> None:
    x = _unit(net, x, "Conv2d_1a_3x3", 32, 3, stride=2, padded=False)
    x = _unit(net, x, "Conv2d_2a_3x3", 32, 3, padded=False)
    x = net.max_pool(_unit(net, x, "Conv2d_2b_3x3", 64, 3), 3, stride=2, name="maxpool1")
    x = _unit(net, x, "Conv2d_3b_1x1", 80, 1)
    x = _unit(net, x, "Conv2d_4a_3x3", 192, 3, padded=False)
    x = net.max_pool(x, 3, stride=2, name="maxpool2")
    blocks: dict[str, tuple[Callable[[GraphBuilder, Value, int], list[Value]], int]] = {
        "5b": (_block_35, 32),
        "5c": (_block_35, 64),
        "5d": (_block_35, 64),
        "6a": (_reduce_35, 384),
        "6b": (_block_17, 128),
        "6c": (_block_17, 160),
        "6d": (_block_17, 160),
        "6e": (_block_17, 192),
        "7a": (_reduce_17, 192),
        "7b": (_block_8, 384),
        "7c": (_block_8, 384),
    }
    for name, (branches, filters) in blocks.items():
        with net.module(f"Mixed_{name}"):
            x = net.concat(branches(net, x, filters))
    net.linear(net.flatten(net.dropout(net.adaptive_avg_pool(x))), 1000, name="fc")


def _unit(
    net: GraphBuilder,
    x: Value,
    name: str,
    filters: int,
    kernel: Pair,
    *,
    stride: int = 1,
    padded: bool = True,
) -> Value:
    sizes = (kernel, kernel) if isinstance(kernel, int) else kernel
    padding = [size // 2 if padded else 0 for size in sizes]
    with net.module(name):
        x = net.conv2d(x, filters, kernel, stride=stride, padding=padding, bias=False)
        return net.activation(net.batch_norm(x))


def _chain(net: GraphBuilder, x: Value, name: str, *units: tuple[int, Pair]) -> Value:
    for index, (filters, kernel) in enumerate(units):
        x = _unit(net, x, f"{name}_{index + 1}", filters, kernel)
    return x


def _halve(net: GraphBuilder, x: Value, name: str, filters: int) -> Value:
    return _unit(net, x, name, filters, 3, stride=2, padded=False)


def _pooled(net: GraphBuilder, x: Value, filters: int) -> Value:
    return _unit(net, net.avg_pool(x, 3, stride=1, padding=1), "branch_pool", filters, 1)


def _block_35(net: GraphBuilder, x: Value, filters: int) -> list[Value]:
    return [
        _unit(net, x, "branch1x1", 64, 1),
        _chain(net, x, "branch5x5", (48, 1), (64, 5)),
        _chain(net, x, "branch3x3dbl", (64, 1), (96, 3), (96, 3)),
        _pooled(net, x, filters),
    ]


def _reduce_35(net: GraphBuilder, x: Value, filters: int) -> list[Value]:
    return [
        _halve(net, x, "branch3x3", filters),
        _halve(net, _chain(net, x, "branch3x3dbl", (64, 1), (96, 3)), "branch3x3dbl_3", 96),
        net.max_pool(x, 3, stride=2),
    ]


def _block_17(net: GraphBuilder, x: Value, filters: int) -> list[Value]:
    first, row, column = (filters, 1), (filters, _ROW), (filters, _COLUMN)
    return [
        _unit(net, x, "branch1x1", 192, 1),
        _chain(net, x, "branch7x7", first, row, (192, _COLUMN)),
        _chain(net, x, "branch7x7dbl", first, column, row, column, (192, _ROW)),
        _pooled(net, x, 192),
    ]


def _reduce_17(net: GraphBuilder, x: Value, filters: int) -> list[Value]:
    units = (filters, 1), (filters, _ROW), (filters, _COLUMN)
    return [
        _halve(net, _chain(net, x, "branch3x3", units[0]), "branch3x3_2", 320),
        _halve(net, _chain(net, x, "branch7x7x3", *units), "branch7x7x3_4", filters),
        net.max_pool(x, 3, stride=2),
    ]


def _block_8(net: GraphBuilder, x: Value, filters: int) -> list[Value]:
    def both_ways(y: Value, name: str) -> Value:
        row = _unit(net, y, f"{name}a", filters, (1, 3))
        return net.concat([row, _unit(net, y, f"{name}b", filters, (3, 1))])

    return [
        _unit(net, x, "branch1x1", 320, 1),
        both_ways(_chain(net, x, "branch3x3", (filters, 1)), "branch3x3_2"),
        both_ways(_chain(net, x, "branch3x3dbl", (448, 1), (filters, 3)), "branch3x3dbl_3"),
        _pooled(net, x, 192),
    ]
