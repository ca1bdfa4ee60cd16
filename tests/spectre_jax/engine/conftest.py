import pytest

from tests.support.patience import patient_target


@pytest.fixture
def no_late_replies():
    """Makes the count of passes exact on a busy machine."""
    with patient_target():
        yield
