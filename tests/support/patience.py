"""A target that waits for its drafts however busy the machine is. Deadlines are tested on the simulated clock."""

import math
from unittest import mock

from launch.sweep_server import _serve
from spectre_jax.speculation.proposer import RoundStats
from spectre_jax.speculation.remote.proposer import RemoteProposer


def patient_target():
    return mock.patch("spectre_jax.speculation.remote.session._JITTER_SECONDS", 25.0)


def serve_sweep_patiently(*arguments):
    """The main function of the sweep's process, which is spawned and so inherits no patch.

    It probes often and waits for the replies, so that even a short run that decodes plainly hears from its drafter.
    """
    with (
        patient_target(),
        mock.patch("spectre_jax.speculation.policy.mode_policy._LONGEST_PROBE_GAP", 8),
        mock.patch.object(RemoteProposer, "poll", lambda self: self.wait_until(math.inf, RoundStats())),
    ):
        _serve(*arguments)
