import pytest

from shardwright import load_graph


@pytest.fixture(scope="session")
def profiles(shared):
    folder = shared / "data" / "layer_profiles"
    return {path.stem: load_graph(path) for path in folder.glob("*.json")}
