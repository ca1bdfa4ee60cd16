from unittest import mock

import pytest

from spectre_jax.weights import snapshot


@pytest.fixture(scope="module", autouse=True)
def _no_settling():
    """Otherwise every read of freshly written shards would wait for a second."""
    with mock.patch.object(snapshot, "SETTLE_SECONDS", 0):
        yield
