from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def zoo_path():
    return Path(__file__).with_name("zoo.py")
