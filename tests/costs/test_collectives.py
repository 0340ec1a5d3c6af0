import numpy as np
import pytest

from shardwright.costs import Collective, Links
from shardwright.costs.collectives import collective_time, domains_spanned

# 100 B/s within a node of eight and 10 B/s a GPU between nodes, with no latency.
LINKS = Links(8, 100.0, 0.0, 0.0, 0.0, 10.0, 0.0)


@pytest.mark.parametrize(
    ("kind", "bus_factor"),
    [
        (Collective.ALL_REDUCE, 2 * 7 / 8),
        (Collective.ALL_GATHER, 7 / 8),
        (Collective.REDUCE_SCATTER, 7 / 8),
        (Collective.ALL_TO_ALL, 7 / 8),
    ],
)
def test_bus_bandwidth_is_that_of_nccl_tests(kind, bus_factor):
    assert collective_time(kind, 1000, 8, 1, LINKS) == pytest.approx(1000 * bus_factor / 100)
    assert collective_time(kind, 1000, 8, 8, LINKS) == pytest.approx(1000 * bus_factor / 10)
    assert collective_time(kind, 1000, 1, 1, LINKS) == 0


def test_a_group_has_the_nics_of_its_own_ranks():
    """Over four nodes, 3/4 of the buffer enters each node, through two NICs or through four."""
    assert collective_time(Collective.ALL_GATHER, 800, 8, 4, LINKS) == 600 / 20
    assert collective_time(Collective.ALL_GATHER, 800, 16, 4, LINKS) == 600 / 40


def test_a_send_takes_the_link_between_its_ends():
    far = LINKS._replace(network_latency_s=1.0)
    assert [collective_time(Collective.SEND, 100, 2, d, far) for d in (1, 2)] == [1, 11]


def test_domains_spanned_matches_counting():
    for stride in (1, 2, 4, 8, 16):
        for ranks in (1, 2, 4, 8, 32):
            nodes = len(set((np.arange(ranks) * stride // 8).tolist()))
            assert domains_spanned(ranks, stride, 8) == nodes
