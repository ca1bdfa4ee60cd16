import pytest


@pytest.fixture
def no_late_replies(monkeypatch):
    """Makes the count of passes exact on a busy machine. Deadlines are tested on the simulated clock."""
    monkeypatch.setattr("spectre_jax.speculation.remote.session._JITTER_SECONDS", 25.0)
