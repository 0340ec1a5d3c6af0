import csv

import numpy as np
import pytest

from shardwright import InputError, load_hardware
from shardwright.calibration.links import LinkSample, fit_links, held_out_error
from shardwright.costs import Collective, Costs

H100 = load_hardware("h100")
SIZES = [4**power for power in range(5, 16)]


def samples_on(hardware, groups, noise=0.0):
    costs, random = Costs.on(hardware), np.random.default_rng(0)
    return [
        LinkSample(
            kind,
            size,
            ranks,
            nodes,
            costs.collective(kind, size, ranks, nodes) * np.exp(random.normal(0, noise)),
        )
        for kind in (Collective.ALL_REDUCE, Collective.ALL_GATHER)
        for ranks, nodes in groups
        for size in SIZES
    ]


@pytest.mark.parametrize("gbps", [1, 100, 800])
def test_recovers_the_links_that_made_the_samples(gbps):
    real = H100.replace(network_gbps=gbps, network_latency_us=40, nvlink_efficiency=0.4)
    samples = samples_on(real, [(2, 1), (8, 1), (16, 2), (64, 8), (8, 8)], noise=0.02)
    links = Costs.on(H100.replace(**fit_links(samples, H100))).links
    wanted = Costs.on(real).links
    assert links.network_bytes_per_s == pytest.approx(wanted.network_bytes_per_s, rel=0.05)
    assert links.nvlink_bytes_per_s == pytest.approx(wanted.nvlink_bytes_per_s, rel=0.05)
    assert links.network_latency_s == pytest.approx(40e-6, rel=0.05)
    assert 0.005 < held_out_error(samples, H100) < 0.03


def test_short_messages_do_not_make_a_link_faster_than_its_rating():
    samples = [LinkSample(Collective.SEND, 2**n, 2, 2, 1e-3 / n) for n in range(8, 16)]
    assert fit_links(samples, H100)["network_gbps"] == pytest.approx(H100.network_gbps)


def test_only_links_that_were_crossed_are_fitted():
    assert not any("network" in key for key in fit_links(samples_on(H100, [(8, 1)]), H100))
    assert not any("nvlink" in key for key in fit_links(samples_on(H100, [(16, 2)]), H100))


def test_nodes_of_one_nvlink_domain_measure_the_nvlink():
    samples = [sample._replace(nodes=4) for sample in samples_on(H100, [(8, 1)])]
    assert not any("network" in key for key in fit_links(samples, load_hardware("gb200")))


def test_one_size_fits_but_has_no_held_out_error():
    samples = [LinkSample(Collective.SEND, 1e9, 2, 2, 0.1)]
    found = fit_links(samples, H100)
    assert found["network_gbps"] * found["network_efficiency"] == pytest.approx(80, rel=0.01)
    assert held_out_error(samples, H100) is None


@pytest.mark.parametrize("change", [{"seconds": 0}, {"ranks": 1, "nodes": 1}, {"nodes": 3}])
def test_impossible_samples_are_refused(change):
    with pytest.raises(InputError, match="cannot be fitted"):
        fit_links([LinkSample(Collective.SEND, 1e9, 2, 2, 0.1)._replace(**change)], H100)


def test_predicts_measured_collectives_from_another_gpus_constants(shared):
    with open(shared / "data/kernels/collectives.csv") as file:
        samples = [
            LinkSample(
                Collective[row["op"].upper()],
                float(row["bytes"]),
                int(row["ranks"]),
                1,
                float(row["time_s"]),
            )
            for row in csv.DictReader(file)
            if row["gpu"] == "H100-SXM" and row["source"].startswith("aiconfigurator")
        ]
    assert held_out_error(samples, load_hardware("l40s")) < 0.2
