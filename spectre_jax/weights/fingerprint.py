"""Tells two checkpoints of one shape apart, from a small sample of their values."""

import hashlib
import re

import numpy as np

from spectre_jax.weights.stored import Tensors

_SAMPLED_TENSORS = 256  # of the layers'


def fingerprint(tensors: Tensors) -> str:
    """Of an inventory, so that it is the same for a checkpoint and its converted copy.

    Training changes nearly every value of the tensors that it changes, so one row of each is enough.
    """
    in_layers = [name for name in tensors if ".layers." in name and not re.search(r"\.experts\.[1-9]", name)]
    # In the order of their digests, since a stride could miss one kind of tensor in every layer.
    in_layers.sort(key=lambda name: hashlib.sha256(name.encode()).digest())
    digest = hashlib.sha256()
    for name in sorted(name for name in tensors if ".layers." not in name) + in_layers[:_SAMPLED_TENSORS]:
        rows, *columns = tensors[name].whole
        if columns:
            rows = slice(rows.stop // 2, rows.stop // 2 + 1)
        digest.update(tensors[name].read((rows, *columns)).astype(np.float32).tobytes())
    return digest.hexdigest()[:8]
