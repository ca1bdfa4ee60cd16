"""Loads a checkpoint onto the mesh, one parameter at a time. A host reads only what its own devices hold."""

import concurrent.futures
import dataclasses
import logging
import os

from flax import nnx

from spectre_jax import logs
from spectre_jax.config.model import ModelConfig
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.weights.checkpoint import Checkpoint
from spectre_jax.weights.inspection import Inspection
from spectre_jax.weights.inventory import has_bfloat16_matrices, matrix_types, take_inventory
from spectre_jax.weights.name_map import Piece, parameters
from spectre_jax.weights.provenance import PROVENANCE, Provenance
from spectre_jax.weights.quantized import requantize, widened, with_row_scales
from spectre_jax.weights.shards import read_shards
from spectre_jax.weights.stored import Tensors

logger = logging.getLogger(__name__)

READERS = min(16, os.cpu_count() or 1)


def load_decoder(checkpoint: Checkpoint, runtime: RuntimeConfig, *, progress: bool) -> Decoder:
    tensors, tied = take_inventory(checkpoint.tensors(), checkpoint.stored_config, checkpoint.name)
    config = dataclasses.replace(checkpoint.config, tied_embeddings=tied)
    model = Decoder(config, exact_runtime(runtime, tensors))
    log_rounding(tensors, model.runtime, checkpoint.name)
    inspection = Inspection(tensors, checkpoint.name)
    views = as_parameters(inspection.tensors, checkpoint.stored_config, config, model)
    fill_parameters(parameters(model), views, progress=progress)
    PROVENANCE[model] = Provenance(checkpoint.check_unchanged(), inspection.filled_rows)
    return model


def log_rounding(tensors: Tensors, runtime: RuntimeConfig, name: str) -> None:
    """Warns if the model will hold these tensors' values less exactly than they are stored."""
    is_bfloat16 = runtime.packs_bfloat16 or runtime.dtype.name == "bfloat16"
    if is_bfloat16 and (others := sorted(matrix_types(tensors) - {"bfloat16"})):
        stored = " and ".join(others)
        logger.warning("%s is stored in %s, and is rounded to bfloat16: --dtype float32 keeps it whole", name, stored)


def exact_runtime(runtime: RuntimeConfig, tensors: Tensors) -> RuntimeConfig:
    """One that rounds nothing, even if the config called the weights bfloat16 and they are not."""
    return runtime if has_bfloat16_matrices(tensors) else dataclasses.replace(runtime, packs_bfloat16=False)


def as_parameters(tensors: Tensors, stored: ModelConfig, wanted: ModelConfig, model: Decoder) -> Tensors:
    """Views of an inventory, quantized or widened as the model holds them. `wanted` is after `--quantization`."""
    tensors = requantize(tensors, stored, wanted)
    return with_row_scales(tensors, wanted) if model.config.quantization else widened(tensors, wanted)


def fill_parameters(params: list[tuple[nnx.Param, list[Piece]]], tensors: Tensors, *, progress: bool) -> None:
    """Replaces each abstract parameter with an array of its pieces."""
    with (
        concurrent.futures.ThreadPoolExecutor(READERS, thread_name_prefix="spectre-load") as pool,
        logs.progress("loading weights", len(params), "tensors", shown=progress) as advance,
    ):
        for param, pieces in params:
            param.set_value(read_shards(param, pieces, tensors, pool).to_devices().block_until_ready())
            advance(1)
