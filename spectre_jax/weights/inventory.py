"""Checks a checkpoint's tensors against its config, and their values as they are read."""

import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Iterable

import ml_dtypes
import numpy as np

from spectre_jax.config.model import FOREIGN_ADVICE, ModelConfig, Quantization
from spectre_jax.core.errors import InputError
from spectre_jax.models.families import family_named
from spectre_jax.parallel.sharded_sizes import ShardedSizes
from spectre_jax.weights.name_map import MTP_PREFIX, SCALES, Piece, mtp_map, projection_pattern, table_names, weight_map
from spectre_jax.weights.quantized import with_spared, with_widened
from spectre_jax.weights.stored import Box, Stored, Tensors, bands

FLOATS = ("bfloat16", "float16", "float32", "float64")
_MODEL = "model."
_SMALL_MATRIX = re.compile(r"\.(in_proj_(a|b|ba)|shared_expert_gate|fc)\.weight$")

Expected = dict[str, tuple[tuple[int, ...], tuple[str, ...]]]  # each tensor's shape, and the types that it may have


def take_inventory(found: Tensors, config: ModelConfig, model: str) -> tuple[Tensors, bool]:
    """Returns exactly the tensors that the model needs, in its layers' order, and whether its embeddings are tied.

    A tensor that is missing, misshapen or unknown is an error, so no model ever has an unloaded weight.
    """
    if any(name.endswith(".qweight") for name in found):
        raise InputError(f"{model} holds AWQ or GPTQ weights, which are not supported: {FOREIGN_ADVICE}")
    prefix = family_named(config.architecture).nested_prefix
    prefix = prefix if any(name.startswith(prefix) for name in found) else _MODEL
    found = _unstack_experts(model_tensors(found, config, model))
    tied, (embedding, head) = config.tied_embeddings, table_names(config)
    if tied and head in found:
        # As in `transformers`: either name may hold both, and a head saved with values of its own is used.
        tied = _equal(found.setdefault(embedding, found[head]), found[head])
    if tied:
        found.pop(head, None)

    expected = _expected(dataclasses.replace(config, tied_embeddings=tied), weight_map)
    found = _widen_small_matrices(found, expected, config, model)
    spelling = {name: re.sub(f"^{re.escape(_MODEL)}", prefix, name) for name in (*found, *expected)}  # for errors
    check_tensors({spelling[k]: v for k, v in found.items()}, {spelling[k]: v for k, v in expected.items()}, model)
    return {name: found[name] for name in expected}, tied


def model_tensors(found: Tensors, config: ModelConfig, model: str) -> Tensors:
    """Returns the language model's tensors, under the names that a save of it alone would give them."""
    family, result = family_named(config.architecture), {}
    ignored = (*family.ignored_prefixes, *[MTP_PREFIX] * family.has_mtp)
    for stored, tensor in found.items():
        if stored.startswith(ignored) or stored.endswith("rotary_emb.inv_freq"):
            continue
        name = _MODEL + stored.removeprefix(family.nested_prefix) if stored.startswith(family.nested_prefix) else stored
        if name in result:
            raise InputError(f"{model} holds the tensor {name} twice, once under {family.nested_prefix}")
        result[name] = tensor
    return result


def stored_mtp(names: Iterable[str], config: ModelConfig) -> ModelConfig | None:
    """Returns the config of the block of a model's MTP head, or None if its config or its tensors' names have none."""
    own = [name for name in names if name.startswith(MTP_PREFIX)]
    if not (own and config.mtp_layers):
        return None
    is_quantized = any(name.endswith(SCALES) for name in own)  # Some quantizers leave the head as it was.
    return (
        with_spared(config.mtp_block, own) if is_quantized else dataclasses.replace(config.mtp_block, quantization=None)
    )


def take_mtp_inventory(found: Tensors, block: ModelConfig, model: str) -> Tensors:
    """Returns exactly the tensors of a checkpoint's MTP head, which `stored_mtp` has described."""
    found = _unstack_experts({name: each for name, each in found.items() if name.startswith(MTP_PREFIX)})
    expected = _expected(block, mtp_map)
    found = _widen_small_matrices(found, expected, block, model)
    check_tensors(found, expected, model)
    return {name: found[name] for name in expected}


def check_tensors(found: Tensors, expected: Expected, model: str) -> None:
    """Raises InputError, naming the tensor, unless `found` is exactly what is expected."""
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


def _expected(config: ModelConfig, name_map: Callable[[ShardedSizes], dict[str, list[Piece]]]) -> Expected:
    parameters = name_map(ShardedSizes.of(dataclasses.replace(config, quantization=None), shards=1))
    shapes = {piece.name: piece.stored_shape for pieces in parameters.values() for piece in pieces}
    projections = projection_pattern(config)
    expected: Expected = {}
    for name, shape in shapes.items():
        if config.quantization and projections.match(name):
            expected |= _quantized(name, shape, config.quantization)
        else:
            expected[name] = (shape, FLOATS)
    return expected


def _quantized(name: str, shape: tuple[int, ...], quantization: Quantization) -> Expected:
    blocks = tuple(-(-size // block) for size, block in zip(shape, quantization.block, strict=True))
    return {name: (shape, (quantization.dtype,)), name + SCALES: (blocks, FLOATS)}


def _widen_small_matrices(found: Tensors, expected: Expected, config: ModelConfig, model: str) -> Tensors:
    """Multiplies out the matrices that we never hold in 8 bits, if a quantizer has taken them too."""
    if not config.quantization:
        return found
    names = [name for name in expected if _SMALL_MATRIX.search(name) and name + SCALES in found]
    for name in names:
        wanted = _quantized(name, expected[name][0], config.quantization)
        check_tensors({key: found[key] for key in wanted if key in found}, wanted, model)
    return with_widened(found, names, config.quantization)


def _equal(left: Stored, right: Stored) -> bool:
    comparable = left.shape == right.shape and len(left.shape) == 2 and {left.dtype, right.dtype} <= set(FLOATS)
    return left is right or (comparable and all(np.array_equal(left.read(b), right.read(b)) for b in bands(left.whole)))


def _unstack_experts(found: Tensors) -> Tensors:
    """Gives each expert tensors of its own. `transformers` 5 can save a whole layer's experts as two tensors."""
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
    """Views of tensors that refuse NaN and infinity as they are read, so that no weight is read twice."""

    def __init__(self, tensors: Tensors, model: str) -> None:
        # For each tensor that has been read, the row from which it is all zeros, or else its length.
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
