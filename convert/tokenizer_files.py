"""Writes tokenizer.json for a source that has none."""

import os
from pathlib import Path

from convert.extra import require
from spectre_jax.core.errors import InputError, first_line
from spectre_jax.weights.checkpoint import Checkpoint
from spectre_jax.weights.tokenizer import Tokenizer
from spectre_jax.weights.vocabulary import NeedsConversion


def missing_tokenizer_json(model: Checkpoint) -> str | None:
    """Returns the text of tokenizer.json, or None if the model has that file. A broken tokenizer is an error."""
    try:
        tokenizer = Tokenizer(model)
    except NeedsConversion:
        return _from_transformers(model.folder)
    return None if (model.folder / "tokenizer.json").exists() else tokenizer.definition


def _from_transformers(folder: Path) -> str:
    require("a tokenizer without tokenizer.json", "transformers")
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(os.fspath(folder), trust_remote_code=False)
        return tokenizer.backend_tokenizer.to_str()
    except Exception as error:  # It raises all sorts, and names any package that it lacks.
        raise InputError(f"transformers cannot read the tokenizer in {folder}: {first_line(error)}") from error
