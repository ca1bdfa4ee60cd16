"""A decoder's logits for a prompt, outside the engine."""

import jax
import numpy as np

from spectre_jax.config.options import EngineOptions
from spectre_jax.models.decoder import prompt_logits
from spectre_jax.parallel.mesh import make_mesh
from spectre_jax.platform.autotuning import choose_kernels
from spectre_jax.platform.cpu import with_cpu_kernels
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.weights.checkpoint import open_checkpoint
from spectre_jax.weights.loader import load_decoder


def load(name, **options):
    options = EngineOptions(**options)
    checkpoint = open_checkpoint(str(name), options)
    runtime = with_cpu_kernels(checkpoint, options, runtime_config_for(options, make_mesh(options.tp_size)))
    return load_decoder(checkpoint, choose_kernels(checkpoint.config, options, runtime), progress=False)


def logits(name, tokens, **options):
    return np.asarray(prompt_logits(load(name, **options), np.array(tokens)))


def assert_same_weights(name, expected, **options):
    """Two checkpoints load as the same parameters, to the bit. Unlike comparing logits, this compiles nothing."""
    ours, theirs = (jax.tree.leaves(load(each, **options)) for each in (name, expected))
    for found, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(found, wanted)
