"""The event engine."""

import timeit

import numpy as np

from shardwright import kernels

from . import reference


class AgainstDeepFlow:
    """DeepFlow's GPipe graph of 8 stages, 96 layers and 64 micro-batches: 31,232 tasks."""

    def setup(self):
        self.baselines = reference.baselines()
        self.graph = self.baselines.deepflow_pipeline(8, 96, 64, 8)

    def time_simulate(self):
        kernels.simulate(*self.graph)

    def track_speedup(self):
        """Best against best. Ours includes the checks; theirs is the loop alone."""
        theirs = min(self.baselines.deepflow_simulate(*self.graph).seconds for _ in range(5))
        return theirs / min(timeit.repeat(self.time_simulate, number=1, repeat=200))

    track_speedup.unit = "times"


class RandomGraph:
    """Each task follows two of the hundred before it, on one of 16 resources."""

    params = (30_000, 300_000)
    param_names = ("tasks",)

    def setup(self, tasks):
        rng = np.random.default_rng(0)
        dst = np.repeat(np.arange(100, tasks, dtype=np.int32), 2)
        src = dst - rng.integers(1, 101, len(dst), np.int32)
        self.graph = rng.random(tasks), rng.integers(0, 16, tasks, np.int32), src, dst

    def time_simulate(self, tasks):
        kernels.simulate(*self.graph)

    def peakmem_simulate(self, tasks):
        kernels.simulate(*self.graph)
