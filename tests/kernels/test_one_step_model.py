"""The pipeline kernel and the sharding kernel price a data-parallel step alike."""

import numpy as np
import pytest

from pipeline_jobs import SIZES, UNIT_FIELDS, costs_of, job_of
from shardwright.kernels import sharding
from shardwright.kernels.sharding import CUT_PARTS, Choice, Choices, Mode, Passes, Weights

NOT_IN_SHARDING = (
    *("first_gather", "first_unpack", "late_reduce", "late_gather", "buffers", "link_taken"),
    *("deferred", "offload", "fetch", "flush", "late_copy"),
)


def random_unit(rng, scale, mode):
    unit = {name: rng.uniform(0.1, 1) * scale[name] for name in UNIT_FIELDS}
    unit = {name: round(1000 * value) if name in SIZES else value for name, value in unit.items()}
    unit |= dict.fromkeys(NOT_IN_SHARDING, 0)
    unit |= {"backward_gather": unit["forward_gather"], "backward_unpack": unit["forward_unpack"]}
    unit |= {"merged": min(unit["merged"], unit["reduced"]), "shared_carried": 0}
    unit |= {"keeps_copy": mode != Mode.REGATHER, "reduce_buffer": unit["reduce_buffer"] + 1}
    if mode == Mode.REPLICATE:
        return unit | dict.fromkeys(("forward_gather", "gather_buffer", "reduce"), 0)
    return unit | {"last_reduce": 0, "gather_buffer": unit["gather_buffer"] + 1}


def as_sharding_tables(chain, keeps, step):
    """Follows the docstrings of kernels/pipeline.py."""

    def paced(device, host, traffic):
        lead, other = (host, device) if sum(host) > sum(device) else (device, host)
        slowed = step["overlap_cost"] * np.minimum(traffic, device)
        return lead + step["host_serial"] * other + slowed

    u = {name: np.array([unit[name] for unit in chain], float) for name in UNIT_FIELDS}
    reduce = u["reduce"] + u["last_reduce"]
    saved, output = u["activations"] + u["logits"], np.append(u["carried"][1:], 0)
    flowing = output + np.append([u["shared_carried"][-1]] * (len(chain) - 1), 0)
    made = u["working"] + u["whole_gradient"] + u["shared_working"]
    passes = Passes(
        forward_s=paced(u["forward"], u["host_forward"], u["forward_gather"]),
        backward_s=paced(
            u["input_gradient"] + u["weight_gradient"],
            u["host_backward"],
            reduce + u["backward_gather"] * ~keeps,
        ),
        held=saved,
        forward_peak=u["activations"] + u["forward_working"],
        outer_forward_peak=saved + u["outer_forward_working"],
        forward_exit=saved + output,
        backward_entry=saved + flowing,
        outer_backward_peak=saved + flowing + u["outer_working"],
        backward_start=u["activations"] + flowing,
        backward_peak=u["activations"] + flowing + made,
    )
    u |= {"state": u["weights"] + u["gradients"] + u["optimizer_state"]}
    u |= {"gradient": u["whole_gradient"], "update_s": u["optimizer"]}
    transfers = [u[name] for name in ("forward_gather", "forward_unpack", "pack", "fetch", "flush")]
    transfers += [u["reduce"]] * CUT_PARTS + [u["last_reduce"]] * CUT_PARTS

    def in_every_mode(columns):
        return np.column_stack(np.broadcast_arrays(*columns))[:, None].repeat(3, axis=1)

    return sharding.Tables(
        passes=in_every_mode(passes)[:, :, None].repeat(2, axis=2),
        weights=in_every_mode([u.get(name, 0 * u["copy"]) for name in Weights._fields]),
        transfers=in_every_mode(transfers)[:, None],
        freedom=[(1, 0, 0)] * len(chain),
        resident_bytes=u["inputs"].sum(),
    )


@pytest.mark.parametrize("mode", Mode)
def test_a_uniform_plan_takes_the_same_time_and_memory(mode):
    for seed in range(300):
        rng = np.random.default_rng(seed)
        # Sizes differ widely, so that each moment of the step is the peak in some case.
        scale = {name: rng.choice([0.1, 1, 30 if name in SIZES else 3]) for name in UNIT_FIELDS}
        embedding, head, *blocks = (random_unit(rng, scale, mode) for _ in range(5))
        embedding["carried"] = 0
        head["shared_carried"] = rng.choice([0, 5000])
        for unit in (embedding, head):
            unit["keeps_copy"] |= rng.random() < 0.5
        step = {"host_serial": rng.random(), "overlap_cost": rng.random()}
        step["keeps_last_block"] = seed % 2
        layers = np.sort(rng.integers(0, 3, rng.integers(1, 20)))

        costs = costs_of(embedding, head, blocks, **step)
        found = job_of(*costs, layers + 2, [("1f1b", 1, 1, 1, 0)]).evaluate()

        chain = [embedding, *(blocks[kind] for kind in layers), head]
        keeps = np.array([unit["keeps_copy"] for unit in chain], bool)
        keeps[-2] |= bool(step["keeps_last_block"])
        modes = [min(mode, Mode.KEEP) if kept else mode for kept in keeps]
        plan = Choices(tuple(Choice(own, backward_lead=1) for own in modes))
        (priced,) = sharding.price(as_sharding_tables(chain, keeps, step), [plan])
        assert found.step_time[0] == pytest.approx(priced.step_time_s, rel=1e-9), seed
        assert found.peak[0] == priced.peak_bytes, seed
