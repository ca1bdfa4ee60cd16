"""One conversion, from its checks to its manifest. docs/checkpoints.md defines what it writes."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from convert import parts, verify
from convert.sources import missing_tokenizer_json, open_pytorch
from convert.staging import Staging, check_destination
from spectre_jax import logs
from spectre_jax.config.model import INT8_METHOD, is_head
from spectre_jax.config.options import EngineOptions, parse_overrides
from spectre_jax.core.errors import InputError, SpectreError, first_line
from spectre_jax.models.drafters.head_weights import HeadCheckpoint, open_head, take_head_inventory
from spectre_jax.weights.checkpoint import COMPANION_FILES, Checkpoint, CheckpointFiles, open_model, take_snapshot
from spectre_jax.weights.converted import FORMAT_VERSION, MANIFEST, WEIGHTS
from spectre_jax.weights.inventory import Inspection, take_inventory
from spectre_jax.weights.quantized import requantize
from spectre_jax.weights.snapshot import stamp
from spectre_jax.weights.stored import Tensors
from spectre_jax.weights.text_files import read_json, read_text

logger = logging.getLogger(__name__)

_DISK_MARGIN = 1.01  # for metadata, and the file system's own


@dataclasses.dataclass(frozen=True)
class Result:
    tensors: int
    nbytes: int
    comparison: verify.Comparison | None


def convert(
    source: str, given: str, options: EngineOptions, *, overwrite: bool = False, compare: bool = False
) -> Result:
    """Of `options`, only the revision, the overrides and the quantization count."""
    with _explaining_disk_errors(given):
        destination = check_destination(given, overwrite=overwrite)
    checkpoint = _open_source(source, options, compare=compare)
    if checkpoint.manifest is not None:
        raise InputError(f"{source} is a converted checkpoint already; give the Hugging Face one")
    model = checkpoint if isinstance(checkpoint, Checkpoint) else None
    tokenizer_json = missing_tokenizer_json(model) if model else None  # A broken one is reported now, not after hours.
    if model and compare:
        verify.check_possible(model)
    staging = Staging(destination)
    _check_disk_for_download(checkpoint, staging)

    tensors, config = _contents(checkpoint)
    plan = parts.plan_parts(tensors)
    manifest = _manifest(checkpoint, plan)
    with _explaining_disk_errors(given), staging.claimed(_job(checkpoint, manifest)):
        _write_weights(staging.folder / WEIGHTS, plan)
        _write_small_files(staging.folder, checkpoint, config)
        if tokenizer_json:
            (staging.folder / "tokenizer.json").write_text(tokenizer_json, encoding="utf-8")
        if model and parse_overrides(options.json_model_override_args).get("eos_token_id") is not None:
            _override_eos(staging.folder, model)
            manifest["eos_token_id"] = sorted(model.eos_ids)  # Or the tokenizer's would be added to them.
        checkpoint.check_unchanged()
        manifest["files"] = _small_file_names(staging.folder)
        _write_json(staging.folder / MANIFEST, manifest)
        comparison = verify.compare(model, staging.folder) if model and compare else None
        staging.publish(overwrite=overwrite)
    return Result(sum(map(len, plan.values())), sum(map(_nbytes, plan.values())), comparison)


def _open_source(source: str, options: EngineOptions, *, compare: bool) -> Checkpoint | HeadCheckpoint:
    snapshot = take_snapshot(source, options.revision)
    if not is_head(read_json(snapshot.folder / "config.json")):
        return open_model(source, snapshot, options)
    for flag, given, reason in (
        ("--quantization", options.quantization, "a head is never quantized, whatever its target is"),
        ("--verify", compare, "transformers cannot run a head"),
        ("--json-model-override-args", parse_overrides(options.json_model_override_args), "edit its config.json"),
    ):
        if given:
            raise InputError(f"{flag} does not apply to {source}, which is a draft head: {reason}")
    return open_head(source, snapshot)


def _contents(checkpoint: Checkpoint | HeadCheckpoint) -> tuple[Tensors, dict[str, Any]]:
    """The tensors to write, and the config.json that goes with them."""
    found = checkpoint.tensors(open_pytorch)
    if isinstance(checkpoint, HeadCheckpoint):
        tensors = take_head_inventory(found, checkpoint.config, checkpoint.name)
        return Inspection(tensors, checkpoint.name).tensors, checkpoint.raw_config
    tensors, tied = take_inventory(found, checkpoint.stored_config, checkpoint.name)
    config = checkpoint.raw_config | {"tie_word_embeddings": tied}
    if (quantization := checkpoint.config.quantization) and quantization.dtype == "int8":
        config["quantization_config"] = {"quant_method": INT8_METHOD, "weight_block_size": list(quantization.block)}
    return requantize(Inspection(tensors, checkpoint.name).tensors, checkpoint.stored_config, checkpoint.config), config


def _write_weights(folder: Path, plan: dict[str, Tensors]) -> None:
    parts.drop_unfinished(folder, plan)
    todo = {name: part for name, part in plan.items() if not (folder / name).exists()}
    total, left = sum(map(_nbytes, plan.values())), sum(map(_nbytes, todo.values()))
    _check_disk(folder, left)
    if left < total:
        logger.warning("resuming: %d of %d parts are written already", len(plan) - len(todo), len(plan))
    with logs.progress("converting", len(plan), "parts", done=len(plan) - len(todo)) as advance:
        for name, part in todo.items():
            parts.write_part(folder / name, part)
            advance(1)


def _write_small_files(folder: Path, checkpoint: CheckpointFiles, config: dict[str, Any]) -> None:
    for pattern in COMPANION_FILES:
        for source in filter(Path.is_file, checkpoint.folder.glob(pattern)):
            copy = folder / source.relative_to(checkpoint.folder)
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(read_text(source), encoding="utf-8", newline="")
    for licence in filter(Path.is_file, checkpoint.folder.glob("LICENSE*")):
        shutil.copyfile(licence, folder / licence.name)
    _write_json(folder / "config.json", config)


def _small_file_names(folder: Path) -> list[str]:
    files = [*folder.glob("*"), *folder.glob("*/*.jinja")]
    return sorted(file.relative_to(folder).as_posix() for file in files if file.is_file() and file.name != MANIFEST)


def _override_eos(folder: Path, model: Checkpoint) -> None:
    """In generation_config.json too, which is where the first release and `transformers` look."""
    generation = read_json(folder / "generation_config.json", optional=True)
    _write_json(folder / "generation_config.json", generation | {"eos_token_id": sorted(model.eos_ids)})


def _manifest(checkpoint: CheckpointFiles, plan: dict[str, Tensors]) -> dict[str, Any]:
    origin = {"id": checkpoint.name, "commit": checkpoint.folder.name} if checkpoint.on_hub else None
    return {
        "format_version": FORMAT_VERSION,
        "written_by": f"spectre-jax {importlib.metadata.version('spectre-jax')}",
        "source": origin,
        "parts": {
            part: {name: {"shape": tensor.shape, "dtype": tensor.dtype} for name, tensor in tensors.items()}
            for part, tensors in plan.items()
        },
    }


def _job(checkpoint: CheckpointFiles, manifest: dict[str, Any]) -> str:
    """Changes whenever the parts would: with the plan, or with any file that holds weights."""
    stamps = checkpoint.snapshot.stamps or {}  # They are from when it was opened, as the tensors are.
    files = [(str(file), stamps.get(file) or stamp(file)) for file in checkpoint.weight_files(pytorch=True)]
    return hashlib.sha256(json.dumps([manifest, files]).encode()).hexdigest()


def _check_disk_for_download(checkpoint: CheckpointFiles, staging: Staging) -> None:
    """A sharded checkpoint's index gives its size, so a download that is bound to be in vain never starts."""
    index = checkpoint.index() or checkpoint.index("pytorch_model.bin")
    size = index["metadata"].get("total_size") if isinstance(index.get("metadata"), dict) else None
    if not checkpoint.on_hub or not isinstance(size, int) or not (download := max(0, size - _used(checkpoint.folder))):
        return
    written = size
    if (
        isinstance(checkpoint, Checkpoint)
        and checkpoint.config.quantization
        and not checkpoint.stored_config.quantization
    ):
        written //= 4 if "float32" in (checkpoint.raw_config.get(key) for key in ("dtype", "torch_dtype")) else 2
    written = max(0, written - _used(staging.folder))
    one_disk = _existing(checkpoint.folder).stat().st_dev == _existing(staging.folder).stat().st_dev
    _check_disk(checkpoint.folder, download + written * one_disk, "; HF_HOME says where downloads go")
    _check_disk(staging.folder, written)


def _check_disk(path: Path, needed: int, advice: str = "") -> None:
    where = _existing(path)
    if (free := shutil.disk_usage(where).free) < needed * _DISK_MARGIN:
        raise SpectreError(
            f"not enough disk space at {where}: {needed * _DISK_MARGIN / 1e9:.3g} GB more is needed, "
            f"and {free / 1e9:.3g} GB is free{advice}"
        )


@contextlib.contextmanager
def _explaining_disk_errors(destination: str) -> Iterator[None]:
    try:
        yield
    except SpectreError:
        raise
    except (OSError, ValueError) as error:  # TensorStore raises the second.
        code = re.search(r"os_error_code='(\d+)'", str(error))  # Its message buries this under long paths.
        reason = os.strerror(int(code[1])) if code else first_line(error)
        raise SpectreError(
            f"cannot write {destination} ({reason}); once that is mended, the command resumes"
        ) from error


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def _used(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _nbytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
