"""Turns anything that a command takes as GRAPH into a layer graph."""

from shardwright.models.graph import GraphSource, LayerGraph, ShapeSource, load_graph


def resolve_graph(source: GraphSource, *, input_shape: ShapeSource | None = None) -> LayerGraph:
    """The graph for a GRAPH argument. Commands call this, not `load_graph`."""
    return load_graph(source, input_shape=input_shape)
