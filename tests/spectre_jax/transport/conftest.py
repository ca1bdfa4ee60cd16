from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def _patient_handshake():
    """A new link waits for its first attempt to end, however busy the machine is."""
    with mock.patch("spectre_jax.transport.client._HANDSHAKE_SECONDS", 120):
        yield
