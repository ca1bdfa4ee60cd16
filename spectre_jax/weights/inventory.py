"""Holds a checkpoint's tensors against its config. Loading and converting both start here.

Checks tensors' values as they are read, so that no weight is read twice.
"""

import dataclasses
import functools
import re
import threading

import jax.numpy as jnp
import ml_dtypes
import numpy as np

from kernels_pallas.grouped_matmul.api import MatmulBackend
from kernels_pallas.tree_attention.api import Backend
from spectre_jax.config.model import FOREIGN_ADVICE, ModelConfig
from spectre_jax.core.errors import InputError
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.parallel.mesh import abstract_mesh
from spectre_jax.weights.name_map import EMBEDDING, HEAD, parameters
from spectre_jax.weights.quantized import SCALES, is_projection
from spectre_jax.weights.stored import Box, Stored, Tensors, bands

FLOATS = ("bfloat16", "float16", "float32", "float64")

Expected = dict[str, tuple[tuple[int, ...], tuple[str, ...]]]  # each tensor's shape, and the types that it may have


def take_inventory(found: Tensors, config: ModelConfig, model: str) -> tuple[Tensors, bool]:
    """Exactly the tensors that the model needs, in the order of its layers, and whether its head is its embedding.

    A tensor that is missing, misshapen or unknown is an error, so no model ever has an unloaded weight.
    """
    if any(name.endswith(".qweight") for name in found):
        raise InputError(f"{model} holds AWQ or GPTQ weights, which are not supported: {FOREIGN_ADVICE}")
    found = _unstack_experts({name: each for name, each in found.items() if not name.endswith("rotary_emb.inv_freq")})
    tied = config.tied_embeddings
    if tied and HEAD in found:
        # As in `transformers`: either name may hold both, and a head saved with values of its own is used.
        tied = _equal(found.setdefault(EMBEDDING, found[HEAD]), found[HEAD])
    if tied:
        found.pop(HEAD, None)

    expected = _expected(dataclasses.replace(config, tied_embeddings=tied))
    check_tensors(found, expected, model)
    return {name: found[name] for name in expected}, tied


def check_tensors(found: Tensors, expected: Expected, model: str) -> None:
    unknown = [name for name in found if name not in expected]
    for name, (shape, dtypes) in expected.items():
        if name not in found:
            near = [other for other in unknown if other.rpartition(".")[0] == name.rpartition(".")[0]]
            raise InputError(f"{model} lacks the tensor {name}" + (f", and holds {near[0]} instead" if near else ""))
        if found[name].shape != shape:
            raise InputError(f"{name} in {model} has shape {found[name].shape}, but config.json implies {shape}")
        if found[name].dtype not in dtypes:
            raise InputError(f"{name} in {model} is {found[name].dtype}, but config.json implies {' or '.join(dtypes)}")
    if unknown:
        raise InputError(f"{model} holds the tensor {unknown[0]}, for which its config.json has no place")


def matrix_types(tensors: Tensors) -> set[str]:
    """Returns the types of the matrices that aren't quantized."""
    matrices = (each for name, each in tensors.items() if len(each.shape) > 1 and not name.endswith(SCALES))
    return {each.dtype for each in matrices if each.dtype in FLOATS}


def has_bfloat16_matrices(tensors: Tensors) -> bool:
    return matrix_types(tensors) <= {"bfloat16"}


def sizing_runtime() -> RuntimeConfig:
    """For a model that is built only to list its parameters."""
    return RuntimeConfig(abstract_mesh(1), "cpu", jnp.dtype("float32"), Backend("xla"), MatmulBackend("xla"))


def _expected(config: ModelConfig) -> Expected:
    model = Decoder(dataclasses.replace(config, quantization=None), sizing_runtime())
    shapes = {piece.name: piece.stored_shape for _, pieces in parameters(model) for piece in pieces}
    expected: Expected = {}
    for name, shape in shapes.items():
        if config.quantization and is_projection(name):
            blocks = tuple(-(-size // block) for size, block in zip(shape, config.quantization.block, strict=True))
            expected |= {name: (shape, (config.quantization.dtype,)), name + SCALES: (blocks, FLOATS)}
        else:
            expected[name] = (shape, FLOATS)
    return expected


def _equal(left: Stored, right: Stored) -> bool:
    comparable = left.shape == right.shape and len(left.shape) == 2 and {left.dtype, right.dtype} <= set(FLOATS)
    return left is right or (comparable and all(np.array_equal(left.read(b), right.read(b)) for b in bands(left.whole)))


def _unstack_experts(found: Tensors) -> Tensors:
    """`transformers` 5 keeps a layer's experts in two tensors, and can save them that way."""
    unstacked = {}
    for name, stack in found.items():
        match = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)
        if not match or len(stack.shape) != 3:
            unstacked[name] = stack
            continue
        kinds = match[2].split("_")
        experts, rows, columns = stack.shape[0], stack.shape[1] // len(kinds), stack.shape[2]
        for expert in range(experts):
            for index, kind in enumerate(kinds):
                read = functools.partial(_read_expert, stack, expert, index * rows)
                unstacked[f"{match[1]}.{expert}.{kind}_proj.weight"] = Stored((rows, columns), stack.dtype, read)
    return unstacked


def _read_expert(stack: Stored, expert: int, first_row: int, box: Box) -> np.ndarray:
    rows, columns = box
    return stack.read((slice(expert, expert + 1), slice(first_row + rows.start, first_row + rows.stop), columns))[0]


class Inspection:
    """Refuses NaN and infinity in whatever is read from `tensors`, and notes where each tensor's zeros begin."""

    def __init__(self, tensors: Tensors, model: str) -> None:
        # For each tensor that has been read, the row after the last one in which a value was not zero.
        self.filled_rows: dict[str, int] = {}
        self.tensors = {
            name: dataclasses.replace(tensor, read=functools.partial(self._read, name, tensor))
            for name, tensor in tensors.items()
        }
        self._model = model
        self._lock = threading.Lock()

    def _read(self, name: str, tensor: Stored, box: Box) -> np.ndarray:
        values = tensor.read(box)
        rows = values.astype(tensor.dtype, copy=False).reshape(len(values), -1)
        if rows.dtype.kind != "i" and not _is_finite(rows):
            raise InputError(f"{name} in {self._model} holds NaN or infinity")
        filled = [len(rows) - 1] if rows[-1].any() else np.flatnonzero(rows.any(axis=1))
        end = box[0].start + int(filled[-1]) + 1 if len(filled) else 0
        with self._lock:
            self.filled_rows[name] = max(self.filled_rows.get(name, 0), end)
        return values


def _is_finite(values: np.ndarray) -> bool:
    """Compares bits, since `np.isfinite` is many times slower on 8-bit and 16-bit floats."""
    signed, unsigned = f"i{values.itemsize}", f"u{values.itemsize}"
    largest = ml_dtypes.finfo(values.dtype).max
    positive, negative = np.array([largest, -largest], values.dtype).view(unsigned).tolist()
    # Read as a signed integer, the largest is the largest positive float. Read as unsigned, it is the most negative.
    return int(values.view(signed).max()) <= positive and int(values.view(unsigned).max()) <= negative
