"""New weights for a model that is serving, from a checkpoint or from arrays in memory.

The devices have no room for a second copy. So the weights are first read, checked and cut into shards in the host's
memory, while the old ones serve. Nothing about the checkpoint can go wrong after that, and the swap is only transfers.
"""

import contextlib
import dataclasses
import functools
import math
import re
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from spectre_jax.config.model import ModelConfig
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.layers import nnx
from spectre_jax.models.decoder import Decoder
from spectre_jax.weights.checkpoint import Checkpoint, open_checkpoint
from spectre_jax.weights.fingerprint import fingerprint
from spectre_jax.weights.inventory import Inspection, take_inventory
from spectre_jax.weights.loader import (
    PROVENANCE,
    HostShards,
    Provenance,
    as_parameters,
    log_rounding,
    own_shard_bytes,
    parameters,
    read_shards,
)
from spectre_jax.weights.name_map import SCALES, Piece, table_names, weight_map
from spectre_jax.weights.snapshot import Stamp
from spectre_jax.weights.stored import Box, Stored, Tensors, reader_pool

WeightSource = str | Mapping[str, Any]  # a folder or a hub id; or arrays by their checkpoint names

# A sound checkpoint may gain fewer rows of zeros than this, as when a dead neuron's weights underflow in FP8.
_ZERO_ROWS = 8

_MEMINFO = Path("/proc/meminfo")
_CGROUP = Path("/sys/fs/cgroup")
# A container's limit, its statistics, and those of them that can't be reclaimed: in cgroups v2, and in v1.
_LIMITS = (
    ("memory.max", "memory.stat", ("anon", "shmem")),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", ("total_rss", "total_shmem")),
)

_KEPT_BYTES = 2 << 30  # of host copies of arrays


@dataclasses.dataclass
class StagedWeights:
    model: Decoder
    fingerprint: str
    provenance: dict[nnx.Module, Provenance]  # of the model, and of its MTP head if that is replaced too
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
        PROVENANCE.update(self.provenance)


class Part(NamedTuple):
    """A model, or a head in its checkpoint, with the new tensors for it."""

    model: nnx.Module
    pieces: dict[str, list[Piece]]
    tensors: Tensors
    configs: tuple[ModelConfig, ModelConfig, ModelConfig]  # as `as_parameters` takes them


def stage_weights(
    model: Decoder,
    served: Checkpoint,
    options: EngineOptions,
    source: WeightSource,
    check_alive: Callable[[], None] = lambda: None,
    other_parts: Callable[[Tensors, ModelConfig, str], list[Part]] = lambda *_: [],
) -> StagedWeights:
    """Reads and checks new weights for `model`, which was loaded from `served` and is left as it is.

    `check_alive` may raise to end the reading early. `other_parts` takes the source's tensors, its config and its
    name, and returns whatever else they replace.
    """
    if isinstance(source, str):
        checkpoint = open_checkpoint(source, dataclasses.replace(options, revision=None))  # That was the first model's.
        name, stored = source, _matching_config(checkpoint.stored_config, served.config, source)
        found = checkpoint.tensors()
    else:
        checkpoint, name, found = None, "the mapping of arrays", _open_arrays(source)
        stored = served.stored_config
        if not any(key.endswith(SCALES) for key in found):
            stored = dataclasses.replace(stored, quantization=None)
        stored = _matching_config(stored, served.config, name)
    own, configs = _fit_output_layer(found, stored, model, name), (stored, served.config, model.config)
    parts = [Part(model, weight_map(model.sharded), own, configs), *other_parts(found, stored, name)]
    params = [parameters(part.model, part.pieces) for part in parts]
    _check_room([param.get_value() for each in params for param, _ in each])

    tensors = {key: tensor for part in parts for key, tensor in part.tensors.items()}
    sample, inspections, staged = fingerprint(tensors), [Inspection(part.tensors, name) for part in parts], []
    with reader_pool() as pool:
        for part, each, inspection in zip(parts, params, inspections, strict=True):
            views = as_parameters(inspection.tensors, *part.configs)
            for param, pieces in each:
                check_alive()
                staged.append((param, read_shards(param, pieces, views, pool)))

    files, provenance = checkpoint.check_unchanged() if checkpoint else {}, dict[nnx.Module, Provenance]()
    _check_all_replaced(PROVENANCE[model].files, files, name)
    for part, inspection in zip(parts, inspections, strict=True):
        _check_no_new_zeros(PROVENANCE[part.model].filled_rows, inspection.filled_rows, name, served)
        provenance[part.model] = Provenance(files, inspection.filled_rows)
    log_rounding(tensors, model.runtime, name)
    return StagedWeights(model, sample, provenance, staged)


def _matching_config(stored: ModelConfig, served: ModelConfig, name: str) -> ModelConfig:
    """Returns the config to read the new weights by. Raises InputError if they would need other compiled programs."""
    if served.quantization not in (stored.quantization, stored.quantized("int8").quantization):
        ours, theirs = (each.quantization or "none" for each in (served, stored))
        raise InputError(f"the quantization of {name} is {theirs}, and that of the served model is {ours}")
    # The tensors themselves show whether their names are the served family's, and whether the output layer is tied.
    stored = dataclasses.replace(stored, architecture=served.architecture)
    for field, ours in vars(served).items():
        if (
            field not in ("quantization", "tied_embeddings", "mtp_layers")
            and (theirs := getattr(stored, field)) != ours
        ):
            values = "" if field == "rope" else f" ({theirs}, and not {ours})"
            raise InputError(f"{name} differs from the served model in {field}{values}: that takes a restart")
    return stored


def _fit_output_layer(found: Tensors, stored: ModelConfig, model: Decoder, name: str) -> Tensors:
    tensors, tied = take_inventory(found, stored, name)
    if tied == model.config.tied_embeddings:
        return tensors
    embedding, head = table_names(stored)
    if tied:
        return tensors | {head: tensors[embedding]}
    raise InputError(f"{name} has an {head} of its own, and the served model's is its embedding: that takes a restart")


def _check_room(arrays: list[jax.Array]) -> None:
    needed = sum(map(own_shard_bytes, arrays))
    if needed > (free := free_host_bytes()):
        raise SpectreError(
            f"new weights wait in the host's memory, where they need {needed / 1e9:.1f} GB, "
            f"and {free / 1e9:.1f} GB are free"
        )


def _check_all_replaced(served: dict[Path, Stamp], new: dict[Path, Stamp], name: str) -> None:
    """Refuses a folder in which some shards are still the served ones and others have been replaced."""
    # Only the content counts, and a new hard link or permission changes the last field.
    is_same = {file: served[file][:2] == new[file][:2] for file in sorted(new.keys() & served.keys())}
    kept = [file for file, same in is_same.items() if same]
    if kept and len(kept) < len(is_same):
        raise InputError(
            f"{name} is only partly replaced: {kept[0]} is still the file that is being served. Try again once it is "
            "written, or `touch` the files that are meant to stay"
        )


def _check_no_new_zeros(old: dict[str, int], new: dict[str, int], name: str, served: Checkpoint) -> None:
    """Refuses a tensor that has become zeros, or now ends in them. Both mappings are `Inspection.filled_rows`."""
    for tensor, filled in new.items():
        before = old.get(tensor, 0)
        starts_as_zeros = tensor.endswith(".bias") or (served.config.norm_offset and "norm" in tensor)
        if starts_as_zeros or filled >= before:  # An earlier checkpoint may still have those zeros.
            continue
        if tensor in table_names(served.config):  # The rows past the last token are padding.
            before = min(before, served.token_count)
        if not filled or before - filled >= _ZERO_ROWS:
            where = f"zeros from row {filled} on" if filled else "all zeros"
            raise InputError(f"{tensor} in {name} is {where}, and the served one is not: is its file half written?")


def free_host_bytes() -> float:
    """Returns how much more memory this process can take, or infinity where the system doesn't say."""
    bounds = [math.inf]
    with contextlib.suppress(OSError, KeyError):
        bounds.append(1024 * _counters(_MEMINFO)["MemAvailable"])
    for limit, statistics, held in _LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No limit reads as "max".
            counters = _counters(_CGROUP / statistics)
            bounds.append(int((_CGROUP / limit).read_text()) - sum(counters.get(name, 0) for name in held))
    return min(bounds)


def _counters(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?\s+(\d+)", file.read_text(), re.MULTILINE)}


def _open_arrays(arrays: object) -> Tensors:
    """Takes a mapping of JAX or NumPy arrays, under their Hugging Face names and in those shapes."""
    if not isinstance(arrays, Mapping):
        raise InputError(f"weights come from a folder, a hub id or a mapping of arrays, not {type(arrays).__name__}")
    copies = _HostCopies(arrays)
    for name, array in arrays.items():
        if not isinstance(name, str):
            raise InputError(f"a tensor's name must be a string, not {name!r}")
        if not isinstance(array, jax.Array | np.ndarray):
            raise InputError(f"{name} must be a JAX or NumPy array, not {type(array).__name__}")
        if isinstance(array, jax.Array) and array.is_deleted():
            raise InputError(f"the array for {name} has been deleted or donated")
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            raise InputError(f"part of the array for {name} is on another host: save the weights to a folder instead")
    return {
        name: Stored(array.shape, array.dtype.name, functools.partial(copies.read, name))
        for name, array in arrays.items()
    }


class _HostCopies:
    """Keeps recent arrays on the host. Each is read in many parts, and cutting one on a device would compile."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays = arrays
        self._copies: dict[str, np.ndarray] = {}  # oldest first
        self._kept_bytes = 0
        self._lock = threading.Lock()

    def read(self, name: str, box: Box) -> np.ndarray:
        with self._lock:
            if name not in self._copies:
                while self._kept_bytes > _KEPT_BYTES:
                    self._kept_bytes -= self._copies.pop(next(iter(self._copies))).nbytes
                self._copies[name] = _on_host(self._arrays[name])
                self._kept_bytes += self._copies[name].nbytes
            return self._copies[name][box]


def _on_host(array: jax.Array | np.ndarray) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array
    # JAX keeps a host copy for as long as the array lives, so it is asked for that of a short-lived alias.
    shards = [shard.data for shard in array.addressable_shards]
    return np.asarray(jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards))
