"""New weights for a model that is serving.

The devices have no room for a second copy. So the weights are first read, checked and cut into shards in the host's
memory, while the old ones serve. Nothing about the checkpoint can go wrong after that, and the swap is only transfers.
"""

import concurrent.futures
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from spectre_jax.config.model import ModelConfig
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.models.decoder import Decoder
from spectre_jax.weights.arrays import open_arrays
from spectre_jax.weights.checkpoint import Checkpoint, open_checkpoint
from spectre_jax.weights.fingerprint import fingerprint
from spectre_jax.weights.host_memory import free_host_bytes
from spectre_jax.weights.inspection import Inspection
from spectre_jax.weights.inventory import take_inventory
from spectre_jax.weights.loader import READERS, as_parameters, log_rounding
from spectre_jax.weights.name_map import EMBEDDING, HEAD, parameters
from spectre_jax.weights.provenance import PROVENANCE, Provenance, check_all_replaced, check_no_new_zeros
from spectre_jax.weights.quantized import SCALES
from spectre_jax.weights.shards import HostShards, own_shard_bytes, read_shards
from spectre_jax.weights.stored import Tensors

WeightSource = str | Mapping[str, Any]  # a folder or a hub id; or arrays by their checkpoint names
_ARRAYS = "the mapping of arrays"


@dataclasses.dataclass
class StagedWeights:
    model: Decoder
    fingerprint: str
    provenance: Provenance
    shards: list[tuple[nnx.Param, HostShards]]  # those that this host's devices hold

    def install(self) -> None:
        """Replaces the model's parameters, one at a time. No program may be running on them."""
        installed = []
        while self.shards:
            param, shards = self.shards.pop()
            param.get_value().delete()  # Its memory is free at once, whoever still refers to it.
            new = shards.to_devices()
            param.set_value(new)
            installed.append(new)
        jax.block_until_ready(installed)
        PROVENANCE[self.model] = self.provenance


def stage_weights(
    model: Decoder,
    served: Checkpoint,
    options: EngineOptions,
    source: WeightSource,
    check_alive: Callable[[], None] = lambda: None,
) -> StagedWeights:
    """`model` was loaded from `served`, and is left as it is. `check_alive` may raise to end the reading early."""
    checkpoint = _open_checkpoint(source, served, options) if isinstance(source, str) else None
    tensors, stored = (checkpoint.tensors(), checkpoint.stored_config) if checkpoint else _open_arrays(source, served)
    name = checkpoint.name if checkpoint else _ARRAYS
    tensors = _fit_output_layer(tensors, stored, model, name)
    params = parameters(model)
    _check_room([param.get_value() for param, _ in params])

    sample, inspection, staged = fingerprint(tensors), Inspection(tensors, name), []
    views = as_parameters(inspection.tensors, stored, served.config, model)
    with concurrent.futures.ThreadPoolExecutor(READERS, thread_name_prefix="spectre-load") as pool:
        for param, pieces in params:
            check_alive()
            staged.append((param, read_shards(param, pieces, views, pool)))

    old, new = PROVENANCE[model], Provenance(checkpoint.check_unchanged() if checkpoint else {}, inspection.filled_rows)
    check_all_replaced(old.files, new.files, name)
    check_no_new_zeros(old.filled_rows, new.filled_rows, name, served.token_count)
    log_rounding(tensors, model.runtime, name)
    return StagedWeights(model, sample, new, staged)


def _open_checkpoint(source: str, served: Checkpoint, options: EngineOptions) -> Checkpoint:
    checkpoint = open_checkpoint(source, dataclasses.replace(options, revision=None))  # That was the first model's.
    _check_config(checkpoint.stored_config, served.config, source)
    return checkpoint


def _open_arrays(source: object, served: Checkpoint) -> tuple[Tensors, ModelConfig]:
    """Returns the tensors, and the config that they are stored under."""
    if not isinstance(source, Mapping):
        raise InputError(f"weights come from a folder, a hub id or a mapping of arrays, not {type(source).__name__}")
    tensors, stored = open_arrays(source), served.stored_config
    if not any(name.endswith(SCALES) for name in tensors):
        stored = dataclasses.replace(stored, quantization=None)
    _check_config(stored, served.config, _ARRAYS)
    return tensors, stored


def _check_config(stored: ModelConfig, served: ModelConfig, name: str) -> None:
    """The compiled programs hold every field. Whether the output layer is tied is for the tensors to say."""
    if served.quantization not in (stored.quantization, stored.quantized("int8").quantization):
        ours, theirs = (each.quantization or "none" for each in (served, stored))
        raise InputError(f"the quantization of {name} is {theirs}, and that of the served model is {ours}")
    for field, ours in vars(served).items():
        if field not in ("quantization", "tied_embeddings") and (theirs := getattr(stored, field)) != ours:
            values = "" if field == "rope" else f" ({theirs}, and not {ours})"
            raise InputError(f"{name} differs from the served model in {field}{values}: that takes a restart")


def _fit_output_layer(found: Tensors, stored: ModelConfig, model: Decoder, name: str) -> Tensors:
    tensors, tied = take_inventory(found, stored, name)
    if tied == model.config.tied_embeddings:
        return tensors
    if tied:
        return tensors | {HEAD: tensors[EMBEDDING]}
    raise InputError(f"{name} has an {HEAD} of its own, and the served model's is its embedding: that takes a restart")


def _check_room(arrays: list[jax.Array]) -> None:
    needed = sum(map(own_shard_bytes, arrays))
    if needed > (free := free_host_bytes()):
        raise SpectreError(
            f"new weights wait in the host's memory, where they need {needed / 1e9:.1f} GB, "
            f"and {free / 1e9:.1f} GB are free"
        )
