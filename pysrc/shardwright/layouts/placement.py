"""Where each group's ranks sit in the cluster."""

from shardwright.costs.collectives import domains_spanned
from shardwright.kernels.arrays import Counts
from shardwright.layouts.columns import Columns
from shardwright.layouts.workload import Workload


class RankGrid:
    """Ranks as an array whose axes are in the framework's order, fastest first.

    Experts form a second grid over each pipeline stage: expert_tp, then ep, then their replicas.
    """

    def __init__(self, workload: Workload, layouts: Columns) -> None:
        self._domain_size = workload.hardware.domain_size
        self._gpus = layouts.gpus
        self.stride: dict[str, Counts] = {}
        stride = layouts.tp // layouts.tp
        for axis in workload.framework.behaviour.rank_order:
            self.stride[axis] = stride
            stride = stride * getattr(layouts, axis)
        order = workload.framework.behaviour.rank_order
        self.stride["data"] = self.stride[min(("cp", "dp"), key=order.index)]

    def domains(self, ranks: Counts, stride: Counts | int) -> Counts:
        """How many NVLink domains a group spans."""
        spanned = domains_spanned(ranks, stride, self._domain_size)
        domains: Counts = 1 + (spanned - 1) * (self._gpus > self._domain_size)
        return domains
