import pytest

import shardwright as sw

JOB = {"gpu": "h100", "gpus": 16, "global_batch": 16, "seq_len": 4096}


@pytest.fixture(scope="session")
def layout():
    return sw.simulate("llama-3.1-8b", **JOB, tp=2, pp=4)


@pytest.fixture(scope="session")
def search():
    return sw.plan("llama-3.1-8b", **JOB, top=3, tp=[1, 2], cp=1, schedule="1f1b")


@pytest.fixture(scope="session")
def burst():
    return sw.plan_burst("vgg16", gpus=8, global_batch=32)


@pytest.fixture(scope="session")
def sharding():
    return sw.plan_sharding(
        "resnet50", gpus=16, global_batch=256, cap_gib=1, network_gbps=10, work_cap=100_000
    )


@pytest.fixture(params=["layout", "burst", "sharding"])
def plan(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def odd_name():
    """Markup, a formula that mathtext cannot parse, and a character that XML forbids."""
    return '<b id="odd">$\\oops{$ & \x01</b>'


@pytest.fixture(scope="session")
def oddly_named(odd_name):
    net = sw.GraphBuilder(odd_name)
    net.linear(net.input((4096,)), 4096, name=odd_name)
    return sw.plan_burst(net.build(), gpus=2, global_batch=64)
