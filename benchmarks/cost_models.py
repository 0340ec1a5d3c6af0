"""What a user's cost model adds to each planner. Its functions return the built-in times."""

from shardwright import CostModel, load_graph, plan, plan_burst, plan_sharding


class CustomCosts:
    params = (False, True)
    param_names = ("custom",)

    def setup(self, custom: bool) -> None:
        self.graph = load_graph("resnet152")
        self.model = _unchanged() if custom else None
        self.time_layouts(custom)  # so that Numba has compiled everything
        self.time_burst(custom)

    def time_layouts(self, custom: bool) -> None:
        plan(
            "llama-3.1-70b",
            gpu="h100",
            gpus=256,
            global_batch=512,
            seq_len=4096,
            threads=1,
            cost_model=self.model,
        )

    def time_burst(self, custom: bool) -> None:
        plan_burst(self.graph, gpus=1024, global_batch=4096, cost_model=self.model)

    def time_sharding(self, custom: bool) -> None:
        plan_sharding(self.graph, gpus=8, global_batch=256, cost_model=self.model)


def _unchanged() -> CostModel:
    return CostModel(
        collective=lambda kind, size_bytes, ranks, domains, builtin_s: builtin_s,
        gemm=lambda m, n, k, count, value_bytes, builtin_s: builtin_s,
        attention=lambda rows, keys, head_dim, builtin_s: builtin_s,
        memory_bound=lambda moved_bytes, builtin_s: builtin_s,
    )
