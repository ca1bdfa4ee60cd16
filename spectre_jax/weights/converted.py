"""Reads what `spectre convert` writes. docs/checkpoints.md defines the format, which must stay readable for good."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from spectre_jax.core.errors import InputError, check_int, first_line
from spectre_jax.weights.snapshot import Snapshot
from spectre_jax.weights.stored import Box, Stored, Tensors

MANIFEST, WEIGHTS = "spectre.json", "weights"
CHUNKS = f"{WEIGHTS}/*/*/[0-9]*"  # the files that hold the values
FORMAT_VERSION = 1
_CACHE_BYTES = 256 << 20


def check_version(manifest: dict[str, Any], model: str) -> None:
    version = manifest.get("format_version")
    check_int(f"format_version in the {MANIFEST} of {model}", version, 1)
    if manifest["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{model} has format version {version}, which is newer than this spectre-jax reads ({FORMAT_VERSION}): "
            "upgrade spectre-jax, or convert the model again with this one"
        )


def open_converted(snapshot: Snapshot, manifest: dict[str, Any]) -> Tensors:
    folder = snapshot.folder
    # Neighbouring reads share chunks.
    tensors, cache = {}, tensorstore.Context({"cache_pool": {"total_bytes_limit": _CACHE_BYTES}})
    try:
        for part, entries in manifest["parts"].items():
            for name, entry in entries.items():
                path, shape = folder / WEIGHTS / part / name, tuple(entry["shape"])
                if not (path / ".zarray").is_file():
                    raise InputError(f"{folder} lacks the tensor {name}: {path / '.zarray'} is missing")
                tensors[name] = Stored(
                    shape,
                    entry["dtype"],
                    functools.partial(_read_unmoved, snapshot, path, shape, entry["dtype"], cache),
                )
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{folder / MANIFEST} is damaged: {error!r}") from error
    return tensors


def array_spec(path: Path) -> dict[str, Any]:
    """Returns TensorStore's spec. Every chunk is stored, so that a lost one is an error and doesn't read as zeros."""
    complete = {"store_data_equal_to_fill_value": True, "fill_missing_data_reads": False}
    return {"driver": "zarr", "kvstore": {"driver": "file", "path": f"{path.resolve()}/"}, **complete}


def _read_unmoved(snapshot: Snapshot, *arguments: Any) -> np.ndarray:
    """Reads, and checks by the manifest that no other folder has taken this one's place. Chunks are opened by path."""
    manifest = [snapshot.folder / MANIFEST]
    snapshot.check(manifest)
    values = _read(*arguments)
    snapshot.check(manifest)
    return values


def _read(path: Path, shape: tuple[int, ...], dtype: str, cache: tensorstore.Context, box: Box) -> np.ndarray:
    """Reads through TensorStore, which holds Orbax's arrays. Orbax's own API can't read an arbitrary part of one."""
    spec = array_spec(path) | {"recheck_cached_data": False}
    try:
        array = tensorstore.open(spec, read=True, context=cache, shape=shape, dtype=tensorstore.dtype(dtype)).result()
        return array[box].read().result()
    except ValueError as error:
        reason = first_line(error).partition(" [")[0]
        raise InputError(
            f"the tensor {path.name} in {path.parent} is missing a chunk or is damaged: {reason}"
        ) from error
