"""A call of `simulate`, and the numbers in it that a tape can take as inputs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from shardwright.hardware import Hardware
from shardwright.job.edits import DIMENSIONS, FIGURES, with_edits
from shardwright.job.layout import JobSize
from shardwright.job.settings import Cluster
from shardwright.models.loading import AnyModel

NUMERIC_KEYWORDS = frozenset(
    (
        *JobSize.model_fields,
        *("dp", "tp", "pp", "cp", "ep", "micro_batch", "grad_accum", "virtual_stages"),
        *("shard_group", "recompute_layers"),
        *Cluster.model_fields,
        *("node_network_gbps", "routing_imbalance", "headroom", "lora_rank", "document_len"),
        *("mean_seq_len", "tokens", "goodput", "gpu_hour_price"),
    )
)
"""The formulas only compute with these. Other numbers, such as zero_stage, choose among them."""

MODEL, GPU, KEYWORD = range(3)


class Number(NamedTuple):
    """One that a tape takes as an input."""

    of: int
    """MODEL, GPU or KEYWORD."""
    name: str


def number_named(column: str) -> Number | None:
    """None if a tape cannot take that column as an input."""
    for of, names in ((MODEL, DIMENSIONS), (GPU, FIGURES), (KEYWORD, NUMERIC_KEYWORDS)):
        if column in names:
            return Number(of, column)
    return None


class Call(NamedTuple):
    """What `simulate` is given, with its files loaded."""

    model: AnyModel
    gpu: Hardware
    keywords: Mapping[str, Any]

    def with_numbers(self, numbers: Mapping[Number, Any]) -> "Call":
        """With these, and with the keywords that edit the model or the GPU, applied."""
        point = {**self.keywords, "model": self.model, "gpu": self.gpu}
        model, keywords = with_edits(point | {name: value for (_, name), value in numbers.items()})
        return Call(model, keywords.pop("gpu"), keywords)
