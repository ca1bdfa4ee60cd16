"""Writes tensors as a series of small Orbax checkpoints. One of them is the most that an interruption loses."""

import concurrent.futures
import ctypes
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp
import tensorstore

from spectre_jax.weights.converted import array_spec
from spectre_jax.weights.stored import Box, Stored, Tensors

PART_BYTES = 1 << 30
_BAND_ELEMENTS = 1 << 23
_WRITERS = 4


class _StreamingHandler(ocp.type_handlers.NumpyHandler):
    """Saves a `Stored` as Orbax saves a NumPy array, but a band of rows at a time, so no tensor is ever held whole."""

    async def serialize(self, values: Sequence[Stored], infos: Sequence[Any], _: Any = None) -> list[Any]:
        def copy(array: Any, tensor: Stored, band: Box) -> None:
            array[band].write(tensor.read(band), can_reference_source_data_indefinitely=True).result()

        with concurrent.futures.ThreadPoolExecutor(_WRITERS) as pool:
            copies = []
            for tensor, info in zip(values, infos, strict=True):
                chunk, (rows, *rest) = _chunk_shape(info.name, tensor.shape), tensor.whole
                array = _create(Path(info.parent_dir, info.name), tensor, chunk)
                for start in range(0, rows.stop, chunk[0]):
                    copies.append((array, tensor, (slice(start, min(start + chunk[0], rows.stop)), *rest)))
            list(pool.map(lambda work: copy(*work), copies))
        return []

    def memory_size(self, values: Sequence[Stored]) -> list[tuple[int, int]]:
        return [(value.nbytes, value.nbytes) for value in values]


def _chunk_shape(name: str, shape: tuple[int, ...]) -> list[int]:
    """Cuts a tensor as tensor parallelism would. A chunk is the least that can be read, so a host reads few in vain."""
    bands = -(-math.prod(shape) // _BAND_ELEMENTS)
    by_columns = bands > 1 and name.endswith(("o_proj.weight", "down_proj.weight", "out_proj.weight"))
    return [-(-size // pieces) for size, pieces in zip(shape, (bands, 8 if by_columns else 1, 1), strict=False)]


def _create(path: Path, tensor: Stored, chunk: list[int]) -> Any:
    # Weights hardly compress, and trying would take most of the time.
    spec = array_spec(path) | {"metadata": {"chunks": chunk, "compressor": None}}
    return tensorstore.open(spec, create=True, shape=tensor.shape, dtype=tensorstore.dtype(tensor.dtype)).result()


def plan_parts(tensors: Tensors) -> dict[str, Tensors]:
    """Groups the tensors into parts, in order. A tensor that is larger than a part gets one to itself."""
    parts: list[Tensors] = []
    room = 0
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            parts.append({})
            room = PART_BYTES
        parts[-1][name] = tensor
        room -= tensor.nbytes
    return {f"{number:05}": part for number, part in enumerate(parts)}


def write_part(path: Path, tensors: Tensors) -> None:
    """Writes one Orbax checkpoint. `path` appears only when it is whole."""
    registry = ocp.type_handlers.create_type_handler_registry((Stored, _StreamingHandler()))
    # Plain files, with a folder for each tensor.
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=False, type_handler_registry=registry)
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(path, args=ocp.args.PyTreeSave(tensors))
    (path / "commit_success.txt").write_text("")  # Orbax puts our path in it, and reads only that it exists.
    # glibc keeps what each of Orbax's threads has freed, which would add up over thousands of parts.
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)(0)


def drop_unfinished(folder: Path, parts: dict[str, Tensors]) -> None:
    for path in folder.glob("*"):
        if path.name not in parts:
            shutil.rmtree(path)
