"""A target that waits for its drafts however busy the machine is. Deadlines are tested on the simulated clock."""

from unittest import mock


def patient_target():
    return mock.patch("spectre_jax.speculation.remote.session._JITTER_SECONDS", 25.0)


def serve_sweep_patiently(*arguments):
    """The main function of the sweep's process, which is spawned and so inherits no patch."""
    from launch.sweep_server import _serve

    with patient_target():
        _serve(*arguments)
