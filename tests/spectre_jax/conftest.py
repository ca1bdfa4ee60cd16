import pytest

from tests.support.simulation import WORLDS


@pytest.fixture(autouse=True)
def _close_simulated_worlds():
    yield
    while WORLDS:
        WORLDS.pop().close()
