import types

import pytest

from spectre_jax.grammar.matcher import Grammars
from spectre_jax.weights.checkpoint import open_checkpoint
from spectre_jax.weights.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def vocabulary(target_model):
    """The tiny model's tokenizer, and the grammars that are compiled for it."""
    checkpoint = open_checkpoint(target_model)
    tokenizer = Tokenizer(checkpoint)
    return types.SimpleNamespace(tokenizer=tokenizer, grammars=Grammars(tokenizer, checkpoint))
