"""Checkpoints of format version 1, which every later release must open. Never rewrite the files in format_1/.

expected.json holds the logits that `transformers` gave after its prompt, from the checkpoints that were converted.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from spectre_jax.frontend.chat import encode_question
from spectre_jax.weights.checkpoint import open_checkpoint
from spectre_jax.weights.tokenizer import Tokenizer
from tests.support import forward

FOLDER = Path(__file__).with_name("format_1")


@pytest.mark.parametrize("name", ["bfloat16_moe", "fp8", "int8"])
def test_checkpoint_still_opens_whole(name):
    expected = json.loads((FOLDER / "expected.json").read_text())
    np.testing.assert_allclose(forward.logits(FOLDER / name, expected["prompt"])[-1], expected[name], atol=5e-4)
    checkpoint = open_checkpoint(str(FOLDER / name))
    assert (checkpoint.manifest["format_version"], checkpoint.eos_ids) == (1, {256})
    tokenizer = Tokenizer(checkpoint)
    assert tokenizer.decode(encode_question(tokenizer, "hi")) == "[user]hi[assistant]"
