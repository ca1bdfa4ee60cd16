"""Finds the files that hold a Hugging Face checkpoint's weights."""

import logging
from collections.abc import Callable
from pathlib import Path

from spectre_jax.core.errors import InputError
from spectre_jax.weights.snapshot import matching, stamp
from spectre_jax.weights.text_files import read_json

logger = logging.getLogger(__name__)

SAFETENSORS, PYTORCH = "model.safetensors", "pytorch_model.bin"
# For each single file, the pattern of the shards that may take its place.
SHARDS = {SAFETENSORS: "*.safetensors", PYTORCH: "pytorch_model*.bin"}


def index_name(single: str) -> str:
    return f"{single}.index.json"


def listed_shards(folder: Path, single: str) -> list[str]:
    """Returns the files that the index names, or none if there is no index."""
    index = folder / index_name(single)
    weight_map = read_json(index, optional=True).get("weight_map", {})
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise InputError(f"the weight_map in {index} must map tensors to files")
    names = sorted(set(weight_map.values()))
    if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise InputError(f"{index} names {outside[0]}, which is outside its folder")
    return names


def find_weights(folder: Path, single: str, fetch: Callable[[list[str]], None]) -> list[Path]:
    """Returns the files in one format, or none. `fetch` downloads what matches its patterns, for a hub model."""
    names, whole = listed_shards(folder, single), folder / single
    fetch(names)
    listed = [folder / name for name in names]
    missing = [file for file in listed if not file.is_file()]
    if listed and not missing:
        return _later_save(listed, whole)
    fetch([single])
    if len(missing) < len(listed) and not _is_newer(whole, set(listed) - set(missing)):
        raise _lacks(folder, missing[0], single)
    if whole.is_file():
        return [whole]
    fetch([SHARDS[single]])
    found = [file for file in matching(folder, SHARDS[single]) if not file.name.startswith("adapter_")]
    if missing and not found:
        raise _lacks(folder, missing[0], single)
    return [file for file in found if "-of-" in file.name] or found


def _lacks(folder: Path, shard: Path, single: str) -> InputError:
    return InputError(f"{folder} has no {shard.relative_to(folder)}, which {index_name(single)} lists")


def _later_save(shards: list[Path], whole: Path) -> list[Path]:
    """Saving in one layout leaves the other's files behind. `transformers` takes the single file, SGLang the shards."""
    if whole in shards or not whole.is_file():
        return shards
    chosen = [whole] if _is_newer(whole, set(shards)) else shards
    logger.info("%s holds both %s and shards; reading the newer, %s", whole.parent, whole.name, chosen[0].name)
    return chosen


def _is_newer(file: Path, others: set[Path]) -> bool:
    ours, *theirs = (found.modified_ns if (found := stamp(each)) else -1 for each in (file, *others))
    return ours >= max(0, *theirs)
