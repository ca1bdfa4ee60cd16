import pytest

from benchmarks.drift import excess_seconds
from spectre_jax.speculation.history import Pass

pytestmark = pytest.mark.slow


def passes(rows, *seconds, prefill=False):
    return [Pass(0.0, each, rows, prefill, "plain", None, None) for each in seconds]


def test_a_slow_spell_is_excess_and_a_larger_pass_is_not():
    excess = excess_seconds(
        {
            "in a slow spell": passes(64, 4, 5),
            "steady": passes(64, 3, 3) + passes(64, 9, prefill=True),
            "wasteful": passes(64, 3) + passes(128, 6, 6),
        }
    )
    assert excess == {"in a slow spell": 3, "steady": 0, "wasteful": 0}
