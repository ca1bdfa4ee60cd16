"""Tells two checkpoints of one shape apart."""

import hashlib
import re

import numpy as np

from spectre_jax.weights.checkpoint import Checkpoint
from spectre_jax.weights.stored import Stored, Tensors, bands, reader_pool
from spectre_jax.weights.text_files import read_text


def fingerprint(tensors: Tensors) -> str:
    """Hashes one row of each tensor of an inventory, so that hosts can compare weights without reading them all.

    Training changes nearly every value of the tensors that it changes. The first expert stands for its layer's.
    """
    digest = hashlib.sha256()
    for name in sorted(name for name in tensors if not re.search(r"\.experts\.[1-9]", name)):
        rows, *columns = tensors[name].whole
        if columns:
            rows = slice(rows.stop // 2, rows.stop // 2 + 1)
        digest.update(tensors[name].read((rows, *columns)).astype(np.float32).tobytes())
    return digest.hexdigest()[:8]


def full_fingerprint(checkpoint: Checkpoint) -> str:
    """Hashes every weight, the configs and the tokenizer. Answer files store this, so it must never change."""
    tensors, digest = checkpoint.inventory(), hashlib.sha256()
    with reader_pool() as pool:
        for part in pool.map(_hash_values, (tensors[name] for name in sorted(tensors))):
            digest.update(part)
    for file in sorted(checkpoint.small_files()):
        if file.is_file() and file.suffix != ".model":  # SentencePiece's file is not text, and is never served from.
            digest.update(read_text(file).encode())
    checkpoint.check_unchanged()
    return digest.hexdigest()[:16]


def _hash_values(tensor: Stored) -> bytes:
    digest = hashlib.sha256()
    for band in bands(tensor.whole):
        digest.update(np.ascontiguousarray(tensor.read(band)).view(np.uint8).data)
    return digest.digest()
