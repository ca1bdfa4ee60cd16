"""Dividing machines that we only describe. No accelerator has run these divisions."""

import os

import jax
import pytest

from spectre_jax import SpectreError
from spectre_jax.engine.devices import Machine, divide, has_spare, start_jax

H100S, DRAFTER_BYTES = Machine("gpu", 8, 8, 85 * 10**9), 1.2e9
V6E, TPU7X = Machine("tpu", 8, 8), Machine("tpu", 8, 4)
SHARE = "XLA_CLIENT_MEM_FRACTION"


def both(division, name):
    return division.target.get(name), division.drafter.get(name)


def test_drafter_gets_spare_cards_from_among_those_that_the_user_allows():
    division = divide(Machine("gpu", 4, 4, 10**10), 2, 2, DRAFTER_BYTES, {"CUDA_VISIBLE_DEVICES": "7, 5,GPU-ab,1"})
    assert both(division, "CUDA_VISIBLE_DEVICES") == ("7,5", "GPU-ab,1")


def test_with_no_card_spare_both_models_fit_on_the_last_one():
    division = divide(H100S, 8, 1, DRAFTER_BYTES, {})
    assert both(division, "CUDA_VISIBLE_DEVICES") == ("0,1,2,3,4,5,6,7", "7")
    target, drafter = (float(share) * H100S.device_bytes for share in both(division, SHARE))
    assert target + drafter < 0.95 * H100S.device_bytes
    assert 0.9 * target > 470e9 / 8 + 5e9  # Qwen3-235B-A22B, and some KV
    assert 0.8 * drafter > DRAFTER_BYTES + 3e9


@pytest.mark.parametrize(
    ("machine", "target", "spare"),
    [(H100S, 4, True), (H100S, 8, False), (V6E, 4, True), (V6E, 8, False), (TPU7X, 8, False)],
)
def test_a_drafter_gets_a_process_only_where_a_device_is_left_for_it(machine, target, spare):
    assert has_spare(machine, target) == spare


def test_memory_share_that_the_user_set_is_kept():
    assert divide(H100S, 8, 1, DRAFTER_BYTES, {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}).target[SHARE] == "0.5"


@pytest.mark.parametrize(
    ("machine", "sizes", "chips", "bounds"),
    [(V6E, (4, 1), ("0,1,2,3", "7"), ("2,2,1", "1,1,1")), (TPU7X, (4, 1), ("0,1", "3"), ("1,2,1", "1,1,1"))],
)
def test_each_process_gets_whole_tpu_chips(machine, sizes, chips, bounds):
    division = divide(machine, *sizes, DRAFTER_BYTES, {})
    assert (both(division, "TPU_VISIBLE_CHIPS"), both(division, "TPU_CHIPS_PER_PROCESS_BOUNDS")) == (chips, bounds)
    assert len(set(both(division, "TPU_MESH_CONTROLLER_PORT"))) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((V6E, 8, 1, DRAFTER_BYTES, {}), "belongs to one process, and the target needs 8 and the drafter 1 of the 8"),
        ((V6E, 3, 1, DRAFTER_BYTES, {}), "1, 2 or 4 chips"),
        ((H100S, 16, 1, DRAFTER_BYTES, {}), "--tp needs 16 gpu devices here, but there are 8"),
        ((H100S, 8, 1, 66e9, {}), "no GPU is spare"),
        ((H100S, 8, 1, DRAFTER_BYTES, {SHARE: "0.95"}), "beside the target's 95%"),
    ],
)
def test_division_that_cannot_work_says_why(arguments, message):
    with pytest.raises(SpectreError, match=message):
        divide(*arguments)


def test_jax_starts_under_the_division_and_the_environment_is_put_back(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    before, seen = dict(os.environ), {}
    monkeypatch.setattr(jax, "devices", lambda: seen.update(os.environ))
    start_jax({SHARE: "0.5", "CUDA_VISIBLE_DEVICES": "0"})
    assert (seen[SHARE], seen["CUDA_VISIBLE_DEVICES"]) == ("0.5", "0")
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION" not in seen
    assert dict(os.environ) == before
