"""Remembers what a model's weights were read from, to tell when an update is only partly written."""

import dataclasses
import weakref
from pathlib import Path

from spectre_jax.core.errors import InputError
from spectre_jax.models.decoder import Decoder
from spectre_jax.weights.name_map import EMBEDDING, HEAD
from spectre_jax.weights.snapshot import Stamp

# Fewer rows than this may become zeros in a whole checkpoint, as when a dead neuron's weights underflow in FP8.
_ZERO_ROWS = 8


@dataclasses.dataclass(frozen=True)
class Provenance:
    files: dict[Path, Stamp]  # Those of a folder. Arrays and hub models have none.
    filled_rows: dict[str, int]  # as `Inspection` found them


# It is kept beside the model, because an attribute of the model would be part of every program's signature.
PROVENANCE = weakref.WeakKeyDictionary[Decoder, Provenance]()


def check_all_replaced(served: dict[Path, Stamp], new: dict[Path, Stamp], name: str) -> None:
    """Refuses a folder in which some shards are still the served ones and others have been replaced."""
    # Only the content counts, and a new hard link or permission changes the last field.
    is_same = {file: served[file][:2] == new[file][:2] for file in sorted(new.keys() & served.keys())}
    kept = [file for file, same in is_same.items() if same]
    if kept and len(kept) < len(is_same):
        raise InputError(
            f"{name} is only partly replaced: {kept[0]} is still the file that is being served. Try again once it is "
            "written, or `touch` the files that are meant to stay"
        )


def check_no_new_zeros(served: dict[str, int], new: dict[str, int], name: str, tokens: int) -> None:
    """Refuses a tensor that has become zeros, or now ends in them. Tables may end in padding, past `tokens` rows."""
    for tensor, filled in new.items():
        before = served.get(tensor, 0)
        if tensor.endswith(".bias") or filled >= before:  # An earlier checkpoint may have its biases' initial zeros.
            continue
        if tensor in (EMBEDDING, HEAD):
            before = min(before, tokens)
        if not filled or before - filled >= _ZERO_ROWS:
            where = f"zeros from row {filled} on" if filled else "all zeros"
            raise InputError(f"{tensor} in {name} is {where}, and the served one is not: is its file half written?")
