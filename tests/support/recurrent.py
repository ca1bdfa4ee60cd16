"""Compares an engine's recurrent states with those that `transformers` reaches on the same tokens."""

import numpy as np
import torch

from spectre_jax.runner.programs.local import DRAFTER_STATE
from spectre_jax.runner.programs.requests import REQUESTS
from tests.support.checkpoints import cached_reference


def read_states(layers, slot):
    """Returns `[recurrent layers, value heads, key, value]`."""
    states = np.stack([np.array(layer.matrices)[slot] for layer in layers if hasattr(layer, "matrices")])
    return states.reshape(len(states), -1, *states.shape[-2:])


def own_layers(engine):
    worker = engine.runner.worker
    return [worker.registers[each] for each in worker.programs.layer_states]


@torch.no_grad()
def assert_states(found, folder, tokens):
    if not tokens:
        return
    cache = cached_reference(folder).model(torch.tensor([tokens]), use_cache=True).past_key_values
    expected = np.stack([each.recurrent_states[0][0] for each in cache.layers if hasattr(each, "recurrent_states")])
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def check_target_state(engine, folder, slot, tokens):
    """Returns how many of `tokens` the state covers. After a stop it may have run past them, and goes unchecked."""
    folded = int(np.asarray(engine.runner.worker.registers[REQUESTS].folded)[slot])
    if folded > len(tokens):
        return 0
    assert_states(read_states(own_layers(engine), slot), folder, tokens[:folded])
    return folded


def check_drafter_state(engine, folder, request):
    found = read_states(engine.runner.worker.registers[DRAFTER_STATE].layers, request.index)
    assert_states(found, folder, request.sequence.tokens[: request.sequence.draft_computed])
