"""DeepSpeed's configuration parser, and its checks of expert parallelism."""

import json
from unittest import mock

from deepspeed.module_inject.auto_ep_config import validate_autoep_config
from deepspeed.runtime.config import DeepSpeedConfig

from shardwright import LayoutPlan


def check(text: str, plan: LayoutPlan) -> None:
    layout = plan.layout
    groups = mock.Mock(get_data_parallel_world_size=lambda: layout.dp)
    with mock.patch("deepspeed.comm.get_rank", return_value=0):
        config = DeepSpeedConfig(json.loads(text), mpu=groups)
    assert config.world_size == layout.dp
    assert config.zero_optimization_stage == layout.zero_stage
    assert config.bfloat16_config.enabled != config.float16_config.enabled
    validate_autoep_config(
        config.expert_parallel_config,
        world_size=plan.gpus,
        pp_size=layout.pp,
        tp_size=max(config.tensor_parallel_config.autotp_size, 1),
        sp_size=layout.cp,
        zero_stage=layout.zero_stage,
    )
