"""Jobs that say the same share what follows from it, and no others do."""

import pickle

import pytest

import shardwright as sw
from shardwright.job.job import Job

SAID = {"gpu": "h100", "gpus": 8, "global_batch": 8, "seq_len": 512}


def job(model="gpt2", **changes):
    return Job.of(sw.load_model(model), **SAID | changes)


def test_another_size_has_the_same_recipe_and_hardware():
    one, other = job(network_gbps=100), job(network_gbps=100, gpus=16, seq_len=256)
    assert one.recipe is other.recipe
    assert one.hardware is other.hardware
    assert (one.size.gpus, other.size.gpus) == (8, 16)
    assert pickle.loads(pickle.dumps(other)) == other


def test_what_differs_is_not_shared():
    assert job().hardware.network_gbps == 400
    assert job(network_gbps=100).hardware.network_gbps == 100
    assert job(precision="fp8").recipe.precision == "fp8"
    assert job(gpu="a100").hardware.name == "a100"
    assert job("llama-3.1-8b").chain.layers == 32


def test_an_equal_value_of_another_type_is_checked_anew():
    assert job(lora_rank=1).recipe.lora_rank == 1
    with pytest.raises(sw.InputError, match="lora_rank"):
        job(lora_rank=1.5)
    assert job(lora_rank=True).recipe is not job(lora_rank=1).recipe


def test_a_calibration_that_is_edited_in_place_counts():
    calibration = sw.Calibration(gpu="h100", hardware={"nvlink_efficiency": 0.5})
    assert job(calibration=calibration).hardware.nvlink_efficiency == 0.5
    calibration.hardware["nvlink_efficiency"] = 0.25
    assert job(calibration=calibration).hardware.nvlink_efficiency == 0.25
