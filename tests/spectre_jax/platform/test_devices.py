"""Dividing machines that we only describe. No accelerator has run these divisions."""

import functools
import os
from unittest import mock

import jax
import pytest

from spectre_jax import SpectreError
from spectre_jax.config.options import EngineOptions
from spectre_jax.engine.draft_placement import footprints
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.families import parse_config
from spectre_jax.parallel.mesh import abstract_mesh
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.platform.devices import Machine, divide, find_machine, has_spare, start_jax
from spectre_jax.runner.sizing import choose_scheduler_config
from tests.support.configs import QWEN3_06B, QWEN3_32B, QWEN3_235B

H100S = Machine("gpu", 8, 8, 85 * 10**9)
V6E, TPU7X = Machine("tpu", 8, 8), Machine("tpu", 8, 4)
SHARE = "XLA_CLIENT_MEM_FRACTION"


def pair(target, drafter, options):
    return functools.partial(footprints, *map(parse_config, (target, drafter)), options, H100S.device_bytes)


PAIR = pair(QWEN3_235B, QWEN3_06B, EngineOptions(tp_size=8))


def both(division, name):
    return division.target.get(name), division.drafter.get(name)


def test_drafter_gets_spare_cards_from_among_those_that_the_user_allows():
    division = divide(Machine("gpu", 4, 4, 10**10), 2, 2, PAIR, {"CUDA_VISIBLE_DEVICES": "7, 5,GPU-ab,1"})
    assert both(division, "CUDA_VISIBLE_DEVICES") == ("7,5", "GPU-ab,1")


@pytest.mark.parametrize(("target", "cards", "tokens"), [(QWEN3_235B, 8, 80_000), (QWEN3_32B, 1, 14_000)])
def test_with_no_card_spare_both_models_fit_on_the_last_one_with_pools_alike(target, cards, tokens):
    options, machine = EngineOptions(tp_size=cards, draft_model="small"), Machine("gpu", cards, cards, 85 * 10**9)
    division = divide(machine, cards, 1, pair(target, QWEN3_06B, options), {})
    assert both(division, "CUDA_VISIBLE_DEVICES") == (",".join(map(str, range(cards))), str(cards - 1))
    shares = [float(share) for share in both(division, SHARE)]
    assert sum(shares) < 0.95

    def pool(config, options, share, drafts):
        model = Decoder(parse_config(config), runtime_config_for(options, abstract_mesh(options.tp_size), "gpu"))
        sizes = choose_scheduler_config(model, options, share * machine.device_bytes, drafts=drafts)
        return sizes.num_pages * sizes.page_size

    own, theirs = pool(target, options, shares[0], False), pool(QWEN3_06B, options.for_drafter(), shares[1], True)
    assert tokens < own
    assert 0.95 < theirs / own < 1.1


@pytest.mark.parametrize(
    ("machine", "target", "spare"),
    [(H100S, 4, True), (H100S, 8, False), (V6E, 4, False), (V6E, 8, False), (TPU7X, 8, False)],
)
def test_a_drafter_gets_a_process_only_where_a_gpu_is_left_for_it(machine, target, spare):
    assert has_spare(machine, target) == spare


@pytest.mark.slow
def test_machine_with_a_plugin_is_described_by_a_child_process():
    with mock.patch("spectre_jax.platform.plugins.wanted", return_value={"stub"}):
        assert find_machine(EngineOptions()) == Machine("cpu", devices=8, chips=8)


def test_memory_share_that_the_user_set_is_kept():
    assert divide(H100S, 8, 1, PAIR, {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}).target[SHARE] == "0.5"


@pytest.mark.parametrize(
    ("machine", "sizes", "chips", "bounds"),
    [(V6E, (4, 1), ("0,1,2,3", "7"), ("1,4,1", "1,1,1")), (TPU7X, (4, 1), ("0,1", "3"), ("1,2,1", "1,1,1"))],
)
def test_each_process_gets_whole_tpu_chips(machine, sizes, chips, bounds):
    division = divide(machine, *sizes, PAIR, {})
    assert (both(division, "TPU_VISIBLE_CHIPS"), both(division, "TPU_CHIPS_PER_PROCESS_BOUNDS")) == (chips, bounds)
    ports = both(division, "TPU_PROCESS_PORT")
    assert len({*ports, *both(division, "TPU_MESH_CONTROLLER_PORT")}) == 4
    assert both(division, "TPU_PROCESS_ADDRESSES") == tuple(f"localhost:{port}" for port in ports)
    assert both(division, "CLOUD_TPU_TASK_ID") == ("0", "0")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((V6E, 8, 1, PAIR, {}), "belongs to one process, and the target needs 8 and the drafter 1 of the 8"),
        ((V6E, 3, 1, PAIR, {}), "1, 2 or 4 chips"),
        ((H100S, 16, 1, PAIR, {}), "--tp needs 16 gpu devices here, but there are 8"),
        ((H100S, 8, 1, pair(QWEN3_235B, QWEN3_32B, EngineOptions(tp_size=8)), {}), "no GPU is spare"),
        ((H100S, 8, 1, PAIR, {SHARE: "0.95"}), "beside the target's 95%"),
    ],
)
def test_division_that_cannot_work_says_why(arguments, message):
    with pytest.raises(SpectreError, match=message):
        divide(*arguments)


def test_jax_starts_under_the_division_and_the_environment_is_put_back(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    before, seen = dict(os.environ), {}
    monkeypatch.setattr(jax, "devices", lambda real=jax.devices: seen.update(os.environ) or real())
    start_jax({SHARE: "0.5", "CUDA_VISIBLE_DEVICES": "0"})
    assert (seen[SHARE], seen["CUDA_VISIBLE_DEVICES"]) == ("0.5", "0")
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION" not in seen
    assert dict(os.environ) == before
