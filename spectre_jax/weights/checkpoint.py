"""Finds a checkpoint, as Hugging Face has it or as we converted it, and reads its small files."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from spectre_jax.core.config import ModelConfig
from spectre_jax.core.errors import InputError, check_int
from spectre_jax.core.options import EngineOptions
from spectre_jax.core.overrides import apply_overrides, parse_overrides
from spectre_jax.core.params import SamplingParams
from spectre_jax.core.quantization import FOREIGN_ADVICE, MODELOPT_FILE
from spectre_jax.weights import hub
from spectre_jax.weights.converted import MANIFEST, WEIGHTS, check_version, open_converted
from spectre_jax.weights.stored import Tensors, open_safetensors

logger = logging.getLogger(__name__)

_MAIN_COMPANIONS = ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_MINOR_COMPANIONS = ("special_tokens_map.json", "additional_chat_templates/*.jinja")
# Beside config.json, these patterns are all that serving needs of a checkpoint but its weights.
COMPANION_FILES = (*_MAIN_COMPANIONS, *_MINOR_COMPANIONS)
_SAFETENSORS, _PYTORCH = "model.safetensors", "pytorch_model.bin"
_NEEDED_FILES = ("config.json", *_MAIN_COMPANIONS, MANIFEST, f"{_SAFETENSORS}.index.json")
_WANTED_FILES = (*_MINOR_COMPANIONS, MODELOPT_FILE, f"{_PYTORCH}.index.json", "LICENSE*")
_AS_IT_IS = EngineOptions()
_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclasses.dataclass(frozen=True)
class CheckpointFiles:
    """Where the weights of a model or a draft head are. They may not be downloaded yet."""

    name: str
    folder: Path
    raw_config: dict[str, Any]  # with the user's overrides
    manifest: dict[str, Any] | None  # of a converted checkpoint

    @property
    def on_hub(self) -> bool:
        return not Path(self.name).expanduser().is_dir()

    def tensors(self, open_pytorch: Callable[[Path], Tensors] | None = None) -> Tensors:
        """Downloads the weights if need be."""
        if self.manifest is not None:
            self._fetch([f"{WEIGHTS}/*"])
            return open_converted(self.folder, self.manifest)
        tensors: Tensors = {}
        for file in self.weight_files(pytorch=open_pytorch is not None):
            held = open_pytorch(file) if open_pytorch and file.suffix == ".bin" else open_safetensors(file)
            if twice := held.keys() & tensors.keys():
                raise InputError(f"{self.name} holds the tensor {min(twice)} twice, the second time in {file.name}")
            tensors |= held
        return tensors

    def weight_files(self, *, pytorch: bool) -> list[Path]:
        for stem in (_SAFETENSORS, _PYTORCH) if pytorch else (_SAFETENSORS,):
            weight_map = self.index(stem).get("weight_map", {})
            if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
                raise InputError(f"the weight_map in {stem}.index.json of {self.name} must map tensors to files")
            names = sorted(set(weight_map.values())) or [stem]
            if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
                raise InputError(f"{stem}.index.json of {self.name} names {outside[0]}, which is outside its folder")
            self._fetch(names)
            missing = [name for name in names if not (self.folder / name).is_file()]
            if not missing:
                return [self.folder / name for name in names]
            if weight_map:
                raise InputError(f"{self.name} has no {missing[0]}, which {stem}.index.json lists")
        _refuse_gguf(self.name, self.folder)
        other = f" or {_PYTORCH}" if pytorch else f"; if its weights are {_PYTORCH} files, run `spectre convert` on it"
        raise InputError(f"{self.name} has no {_SAFETENSORS}{other}")

    def index(self, stem: str = _SAFETENSORS) -> dict[str, Any]:
        """Empty if the weights are in one file."""
        return read_json(self.folder / f"{stem}.index.json", optional=True)

    def _fetch(self, names: list[str]) -> None:
        if self.on_hub and not all((self.folder / name).exists() for name in names):
            hub.fetch_weights(self.name, names, commit=self.folder.name)


@dataclasses.dataclass(frozen=True)
class Checkpoint(CheckpointFiles):
    """A model whose config has been accepted."""

    stored_config: ModelConfig
    config: ModelConfig  # after `--quantization`
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, Any]  # the options of `SamplingParams` that generation_config.json sets


def small_files(name: str, revision: str | None = None) -> Path:
    """The folder with a model's config and tokenizer, whether or not we can run the model."""
    return _find_folder(name, _NEEDED_FILES, _WANTED_FILES, revision)


def read_manifest(folder: Path, name: str) -> dict[str, Any] | None:
    """None unless the checkpoint is a converted one."""
    if not (folder / MANIFEST).exists():
        return None
    manifest = read_json(folder / MANIFEST)
    check_version(manifest, name)
    return manifest


def open_checkpoint(name: str, options: EngineOptions = _AS_IT_IS) -> Checkpoint:
    """Takes a folder or a hub id. Only small files are fetched, so a model that we can't run fails fast."""
    return open_model(name, small_files(name, options.revision), options)


def open_model(name: str, folder: Path, options: EngineOptions = _AS_IT_IS) -> Checkpoint:
    """`folder` holds the small files of the model called `name`."""
    manifest = read_manifest(folder, name)
    overrides = parse_overrides(options.json_model_override_args)
    raw = apply_overrides(read_json(folder / "config.json"), overrides)
    config = _model_config(raw, folder)
    generation = read_json(folder / "generation_config.json", optional=True)
    # An override names all the end tokens, whether it is given now or was when the checkpoint was converted.
    if pinned := [each for each in (overrides, manifest or {}) if each.get("eos_token_id") is not None]:
        eos_ids = _listed_eos(pinned[0])
    else:
        eos_ids = _listed_eos(raw) | _listed_eos(generation) | _tokenizers_eos(folder)
        eos_ids = frozenset(token for token in eos_ids if token < config.vocab_size)  # The model can write no other.
    quantized = config.quantized(options.quantization)
    return Checkpoint(name, folder, raw, manifest, config, quantized, eos_ids, _sampling(generation, name))


def _model_config(raw: dict[str, Any], folder: Path) -> ModelConfig:
    config = ModelConfig.from_json(raw)
    if not config.quantization and (folder / MODELOPT_FILE).exists():
        raise InputError(f"{MODELOPT_FILE} asks for ModelOpt's FP8 or FP4, which is not supported: {FOREIGN_ADVICE}")
    return config


def _listed_eos(settings: dict[str, Any]) -> frozenset[int]:
    given = settings.get("eos_token_id")
    if given is None:
        return frozenset()
    tokens = given if isinstance(given, list) else [given]
    for token in tokens:
        check_int("eos_token_id", token, 0)
    return frozenset(tokens)


def _tokenizers_eos(folder: Path) -> frozenset[int]:
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    older = read_json(folder / "special_tokens_map.json", optional=True)
    # As in `transformers`, the older file wins only over a config of its own age.
    first, second = (settings, older) if "added_tokens_decoder" in settings else (older, settings)
    piece = first.get("eos_token") or second.get("eos_token")
    piece = piece.get("content") if isinstance(piece, dict) else piece
    token = None
    if piece:
        with contextlib.suppress(Exception):  # `Tokenizer` reports a file that is missing or broken.
            token = tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json")).token_to_id(piece)
    return frozenset(() if token is None else (token,))


def _sampling(generation: dict[str, Any], name: str) -> dict[str, Any]:
    defaults = {}
    for option in (option for option in _SAMPLING_DEFAULTS if generation.get(option) is not None):
        try:
            SamplingParams(**{option: generation[option]})
            defaults[option] = generation[option]
        except InputError as error:
            logger.warning("ignoring a default in generation_config.json of %s: %s", name, error)
    return defaults


def config_file(name: str, revision: str | None = None) -> Path:
    """Takes a folder, a hub id, or the config file itself."""
    path = Path(name).expanduser()
    if path.suffix.lower() == ".json" and path.is_file():
        return path
    return _find_folder(name, ["config.json"], [MODELOPT_FILE], revision) / "config.json"


def read_config(name: str, options: EngineOptions) -> ModelConfig:
    """Takes whatever `config_file` does."""
    file = config_file(name, options.revision)
    raw = apply_overrides(read_json(file), parse_overrides(options.json_model_override_args))
    return _model_config(raw, file.parent).quantized(options.quantization)


def _find_folder(name: str, needed: Sequence[str], wanted: Sequence[str], revision: str | None) -> Path:
    try:
        folder = Path(name).expanduser()
        is_folder = bool(name) and folder.is_dir()
    except (OSError, RuntimeError, ValueError) as error:  # A name that is too long, or of an unknown user's home.
        raise InputError(f"model {name[:200]!r} is not a folder: {error}") from error
    if not is_folder:
        _refuse_gguf(name, folder)
        if folder.exists() or name.startswith((".", "/", "~")):
            raise InputError(f"model {name!r} is not a folder")
        return hub.fetch_small_files(name, needed, wanted, revision)
    if revision:
        raise InputError(f"a revision goes with a hub id, and {name} is a folder")
    if not (folder / "config.json").exists():
        _refuse_gguf(name, folder)
    return folder


def _refuse_gguf(name: str, path: Path) -> None:
    if name.lower().endswith((".gguf", "-gguf")) or (name and any(path.glob("*.gguf"))):
        raise InputError(f"{name} is in the GGUF format, which is not supported: {FOREIGN_ADVICE}")


def read_text(path: Path) -> str:
    """Reads UTF-8 with or without a byte-order mark, or UTF-16 as Windows shells write it."""
    try:
        data = path.read_bytes()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error}") from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content
