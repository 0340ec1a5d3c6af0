"""Any model as a graph of layers, for the burst and sharding planners."""

from shardwright.models.graph import traits
from shardwright.models.graph.builder import GraphBuilder
from shardwright.models.graph.built_in import NETWORKS
from shardwright.models.graph.columns import as_image
from shardwright.models.graph.graph import MAX_LAYERS, LayerGraph, Precision
from shardwright.models.graph.layer import (
    WHOLE,
    Kind,
    Layer,
    Parameter,
    Shape,
    Tensor,
    Timing,
    Window,
    Work,
    format_shape,
)
from shardwright.models.graph.loading import GraphSource, ShapeSource, load_graph, parse_shape
from shardwright.models.graph.profile_file import placeholder_notes
from shardwright.models.graph.profile_writer import write_profile

__all__ = [
    "MAX_LAYERS",
    "NETWORKS",
    "WHOLE",
    "GraphBuilder",
    "GraphSource",
    "Kind",
    "Layer",
    "LayerGraph",
    "Parameter",
    "Precision",
    "Shape",
    "ShapeSource",
    "Tensor",
    "Timing",
    "Window",
    "Work",
    "as_image",
    "format_shape",
    "load_graph",
    "parse_shape",
    "placeholder_notes",
    "traits",
    "write_profile",
]
