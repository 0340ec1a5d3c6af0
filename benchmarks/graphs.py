"""Building, loading, pricing and capturing layer graphs."""

import tempfile
from pathlib import Path

from shardwright import GraphBuilder, from_torch, load_graph, load_hardware
from shardwright.costs import Costs
from shardwright.costs.layers import Part, graph_times
from shardwright.models.graph import NETWORKS


class LayerGraphs:
    def setup(self) -> None:
        self.graph, self.costs = load_graph("resnet152"), Costs.on(load_hardware("a100"))
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "resnet152.json")
        self.graph.save(self.path)

    def teardown(self) -> None:
        self.folder.cleanup()

    def time_build_resnet152(self) -> None:
        net = GraphBuilder("resnet152")
        NETWORKS["resnet152"].write(net, net.input((3, 224, 224)))
        net.build()

    def time_load_resnet152(self) -> None:
        load_graph(self.path)

    def time_price_resnet152(self) -> None:
        graph_times(self.graph, self.costs, Part(32), "mixed")


class Capture:
    """Llama 3.1 70B, and a tenth of its depth."""

    params = (8, 80)
    param_names = ("blocks",)
    number = 1

    def setup(self, blocks: int) -> None:
        try:
            import torch
            from transformers import LlamaConfig, LlamaForCausalLM
        except ImportError as error:
            raise NotImplementedError("needs torch and transformers") from error
        config = LlamaConfig(
            hidden_size=8192,
            intermediate_size=28672,
            vocab_size=128256,
            num_hidden_layers=blocks,
            num_attention_heads=64,
            num_key_value_heads=8,
            use_cache=False,
        )
        with torch.device("meta"):
            self.model = LlamaForCausalLM(config)
        self.tokens = torch.zeros(2, 8192, dtype=torch.long)

    def time_llama(self, blocks: int) -> None:
        from_torch(self.model, self.tokens)

    def peakmem_llama(self, blocks: int) -> None:
        from_torch(self.model, self.tokens)
