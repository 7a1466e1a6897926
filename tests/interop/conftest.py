import pytest

from tests.interop.real import Gym


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    with Gym(tmp_path_factory.mktemp("gym")) as gym:
        yield gym
