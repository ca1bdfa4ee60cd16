import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre_jax.speculation.policy.threshold import rollback_threshold


def test_threshold_for_a_30_ms_target_and_a_2_ms_drafter():
    assert rollback_threshold(3, 30, 30 + 3 * 2) == pytest.approx(0.25)


@given(gamma=st.integers(2, 8), length=st.floats(1.01, 8), ratio=st.floats(0.001, 0.12))
def test_general_form_reduces_to_the_papers(gamma, length, ratio):
    papers = (gamma - 1) * length * ratio / ((1 + (gamma - 1) * ratio) * (length - 1))
    assert rollback_threshold(length, 1, 1 + (gamma - 1) * ratio) == pytest.approx(min(papers, 1))


def test_shorter_round_wins_when_no_draft_is_accepted():
    assert rollback_threshold(1, 30, 36) == 1
    assert rollback_threshold(1, 40, 36) == 0
