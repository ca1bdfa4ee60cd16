"""Reads the formats that serving can't: PyTorch `.bin` files, and tokenizers without tokenizer.json.

Both need the `convert` extra. PyTorch files are pickles, so torch is told to take tensors only and to run nothing.
"""

import functools
import importlib.util
import os
import pickle
import threading
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from spectre_jax.core.errors import InputError, SpectreError, first_line
from spectre_jax.weights.checkpoint import CheckpointFiles
from spectre_jax.weights.stored import Box, Stored, Tensors
from spectre_jax.weights.tokenizer import Tokenizer
from spectre_jax.weights.vocabulary import NeedsConversion

_LOADING = threading.Lock()  # torch.load keeps state of its own, and writers share one copy of an old file.


def require(purpose: str, *packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise SpectreError(f"{purpose} needs {missing[0]}: run pip install '.[convert]' in the spectre-jax checkout")


def open_pytorch(file: Path) -> Tensors:
    require(f"reading {file.name}", "torch")
    import torch

    held = _load(file)
    if not isinstance(held, dict):
        raise InputError(f"{file} must hold tensors by name, not a {type(held).__name__}")
    tensors = {}
    for name, tensor in held.items():
        if not isinstance(tensor, torch.Tensor):
            raise InputError(f"{name} in {file} is a {type(tensor).__name__}, not a tensor")
        dtype = str(tensor.dtype).removeprefix("torch.")
        tensors[str(name)] = Stored(tuple(tensor.shape), dtype, functools.partial(_read, file, name, dtype))
    return tensors


def _read(file: Path, name: str, dtype: str, box: Box) -> np.ndarray:
    import torch

    # As bytes, since torch gives NumPy no bfloat16 or FP8. The copy lets go of the mapping.
    return _load(file)[name].detach()[box].contiguous().view(torch.uint8).numpy().view(dtype).copy()


def _load(file: Path) -> Any:
    """Maps the file anew each time: pages that have been read count as our memory for as long as they are mapped."""
    with _LOADING:
        return _unpickle(file, mmap=True) if zipfile.is_zipfile(file) else _load_whole(file, file.stat().st_mtime_ns)


@functools.lru_cache(maxsize=1)
def _load_whole(file: Path, _: int) -> Any:
    """Loads a file from before torch 1.6, which can't be mapped. The second argument keeps the cache fresh."""
    return _unpickle(file, mmap=False)


def _unpickle(file: Path, *, mmap: bool) -> Any:
    import torch

    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        # Its own message would advise turning the protection off.
        raise InputError(f"{file} is damaged, or holds more than tensors; we never run a checkpoint's code") from error
    except Exception as error:  # A broken pickle can raise anything.
        raise InputError(f"{file} is cut short or is not a PyTorch file: {first_line(error)}") from error


def missing_tokenizer_json(model: CheckpointFiles) -> str | None:
    """Returns the text of a tokenizer.json that must be written, if any. A broken tokenizer is an error."""
    if not model.has_tokenizer:
        return None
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
