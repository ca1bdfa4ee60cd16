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

from convert import parts, verify
from convert.sources import missing_tokenizer_json, open_pytorch
from convert.staging import Staging, check_destination
from spectre_jax import logs
from spectre_jax.config.model import Json, text_settings
from spectre_jax.config.options import EngineOptions, parse_overrides
from spectre_jax.core.errors import InputError, SpectreError, first_line
from spectre_jax.models.drafters.loading import open_draft
from spectre_jax.weights.checkpoint import COMPANION_FILES, CheckpointFiles
from spectre_jax.weights.converted import FORMAT_VERSION, MANIFEST, WEIGHTS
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
    """Converts `source` into the folder `given`. Of `options`, only revision, overrides and quantization count."""
    with _explaining_disk_errors(given):
        destination = check_destination(given, overwrite=overwrite)
    checkpoint, overrides = open_draft(source, options), parse_overrides(options.json_model_override_args)
    flags = {"--quantization": options.quantization, "--verify": compare, "--json-model-override-args": overrides}
    for flag in filter(flags.get, flags):
        checkpoint.as_model(flag)  # A draft head refuses each of them.
    if checkpoint.manifest is not None:
        raise InputError(f"{source} is a converted checkpoint already; give the Hugging Face one")
    tokenizer_json = missing_tokenizer_json(checkpoint)  # A broken tokenizer is reported now, not after hours.
    if compare:
        verify.check_possible(checkpoint.as_model("--verify"))
    staging = Staging(destination)
    _check_disk_for_download(checkpoint, staging)

    tensors, config = checkpoint.for_conversion(open_pytorch)
    plan = parts.plan_parts(tensors)
    manifest = _manifest(checkpoint, plan)
    with _explaining_disk_errors(given), staging.claimed(_job(checkpoint, manifest)):
        _write_weights(staging.folder / WEIGHTS, plan)
        _write_small_files(staging.folder, checkpoint, config)
        if tokenizer_json:
            (staging.folder / "tokenizer.json").write_text(tokenizer_json, encoding="utf-8")
        if text_settings(overrides).get("eos_token_id") is not None:
            _pin_eos(staging.folder, manifest, sorted(checkpoint.as_model("--json-model-override-args").eos_ids))
        checkpoint.check_unchanged()
        manifest["files"] = _small_file_names(staging.folder)
        _write_json(staging.folder / MANIFEST, manifest)
        comparison = verify.compare(checkpoint.as_model("--verify"), staging.folder) if compare else None
        staging.publish(overwrite=overwrite)
    return Result(sum(map(len, plan.values())), sum(map(_nbytes, plan.values())), comparison)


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


def _write_small_files(folder: Path, checkpoint: CheckpointFiles, config: Json) -> None:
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


def _pin_eos(folder: Path, manifest: Json, eos_ids: list[int]) -> None:
    """Records the only end tokens. The manifest keeps the tokenizer's out; `transformers` reads the other file."""
    manifest["eos_token_id"] = eos_ids
    generation = read_json(folder / "generation_config.json", optional=True)
    _write_json(folder / "generation_config.json", generation | {"eos_token_id": eos_ids})


def _manifest(checkpoint: CheckpointFiles, plan: dict[str, Tensors]) -> Json:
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


def _job(checkpoint: CheckpointFiles, manifest: Json) -> str:
    """Returns a hash that changes whenever the parts would: with the plan, or with any file that holds weights."""
    stamps = checkpoint.snapshot.stamps or {}  # They are from when it was opened, as the tensors are.
    files = [(str(file), stamps.get(file) or stamp(file)) for file in checkpoint.weight_files(pytorch=True)]
    return hashlib.sha256(json.dumps([manifest, files]).encode()).hexdigest()


def _check_disk_for_download(checkpoint: CheckpointFiles, staging: Staging) -> None:
    """Refuses to start a download that the disk can't hold, if a sharded checkpoint's index gives its size."""
    size = checkpoint.listed_bytes()
    if not checkpoint.on_hub or size is None or not (download := max(0, size - _used(checkpoint.folder))):
        return
    written = max(0, checkpoint.converted_bytes(size) - _used(staging.folder))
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


def _write_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
