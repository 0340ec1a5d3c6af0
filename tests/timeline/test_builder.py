import pickle

import pytest

from shardwright import InputError, TaskGraph


@pytest.fixture
def graph():
    """Two stages and one micro-batch: f0 [0, 1], send [1, 1.5], f1 [1.5, 3.5], b1, b0."""
    graph = TaskGraph()
    graph.add("f0", 1, resource="gpu0", allocates={"activations": 10})
    graph.add("send", 0.5, resource="link", device="gpu0", after="f0")
    graph.add("f1", 2, resource="gpu1", after="send", allocates={"activations": 6, "logits": 4})
    graph.add("b1", 4, resource="gpu1", after="f1", phase="backward", frees={"logits": 4})
    graph.add("b0", 2, resource="gpu0", after=["b1"], phase="backward", frees={"activations": 10})
    graph.add("log", 1, after="f0", phase="update")
    return graph


def test_times_memory_and_critical_path(graph):
    timeline = pickle.loads(pickle.dumps(graph.simulate()))
    assert timeline.makespan_s == 9.5
    assert timeline.span_s("f1") == (1.5, 3.5)
    assert timeline.critical_path == ("f0", "send", "f1", "b1", "b0")
    assert timeline.peak_bytes == {"gpu0": 10, "gpu1": 10}
    log = timeline.memory_log("gpu1")
    assert log.time_s.tolist() == [1.5, 1.5, 7.5]
    assert log.total_bytes.tolist() == [6, 10, 6]
    assert log.bytes_by_category["logits"].tolist() == [0, 4, 0]


def test_parts(graph):
    assert graph.forward().simulate().makespan_s == 3.5
    assert graph.backward().simulate().makespan_s == 6


def test_a_part_keeps_order_through_dropped_tasks():
    graph = TaskGraph()
    graph.add("a", 1)
    graph.add("b", 5, after="a", phase="backward")
    graph.add("c", 1, after="b")
    assert graph.forward().simulate().span_s("c") == (1, 2)


def test_a_task_frees_before_the_next_allocates_and_an_instant_task_counts():
    graph = TaskGraph()
    graph.add("next", 1, resource="a", allocates=5, frees=5)
    graph.add("then", 1, resource="a", allocates=7, frees=7)
    graph.add("instant", 0, resource="b", allocates=3, frees=3)
    assert graph.simulate().peak_bytes == {"a": 7, "b": 3}


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("f0", {}, "already a task 'f0'"),
        ("x", {"after": "y"}, "add that task first"),
        ("x", {"allocates": 1}, "no device"),
        ("x", {"frees": -1, "resource": "gpu0"}, "frees -1"),
        ("x", {"phase": "backwards"}, "Did you mean 'backward'"),
    ],
)
def test_a_bad_task_is_refused_and_leaves_the_graph_as_it_was(graph, name, arguments, message):
    with pytest.raises(InputError, match=message):
        graph.add(name, 1, **arguments)
    assert len(graph) == 6
