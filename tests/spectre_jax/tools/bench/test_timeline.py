import pytest

from spectre_jax import SpectreError
from spectre_jax.tools.bench.timeline import TimedStep, steady_pace


def test_device_idles_only_from_a_result_to_a_step_that_is_queued_later():
    steps = [TimedStep(0, 10, 2), TimedStep(3, 20, 2), TimedStep(25, 35, 2)]
    assert steady_pace(steps, 2) == (12.5, 5 / 25)


def test_batch_that_fills_or_empties_does_not_count():
    steps = [TimedStep(0, 10, 0), TimedStep(50, 60, 2), TimedStep(55, 70, 2), TimedStep(90, 100, 1)]
    assert steady_pace(steps, 2) == (10, 0)
    with pytest.raises(SpectreError, match="never decoded together"):
        steady_pace(steps, 3)
