"""Finds a checkpoint, as Hugging Face has it or as we converted it, and reads its small files.

The HTTP process opens checkpoints too, so nothing here may import JAX.
"""

import abc
import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar, Self

from spectre_jax.config.model import FOREIGN_ADVICE, INT8_METHOD, MODELOPT_FILE, Json, ModelConfig, text_settings
from spectre_jax.config.options import EngineOptions, apply_overrides, parse_overrides
from spectre_jax.core.errors import InputError, check_int
from spectre_jax.core.params import GENERATION_CONFIG_OPTIONS, SamplingParams
from spectre_jax.models.families import parse_config
from spectre_jax.weights import hub, vocabulary
from spectre_jax.weights.converted import CHUNKS, MANIFEST, WEIGHTS, check_version, open_converted
from spectre_jax.weights.inventory import Inspection, stored_mtp, take_inventory, take_mtp_inventory
from spectre_jax.weights.name_map import MTP_PREFIX
from spectre_jax.weights.quantized import requantize, with_spared
from spectre_jax.weights.snapshot import Snapshot, Stamp, matching, stamp
from spectre_jax.weights.stored import Tensors, open_safetensors
from spectre_jax.weights.text_files import read_json

logger = logging.getLogger(__name__)

SAFETENSORS, PYTORCH = "model.safetensors", "pytorch_model.bin"
# For each single file, the pattern of the shards that may take its place.
_SHARDS = {SAFETENSORS: "*.safetensors", PYTORCH: "pytorch_model*.bin"}
_INDEX = ".index.json"  # follows the single file's name, for the list of its shards

_MAIN_COMPANIONS = ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_MINOR_COMPANIONS = ("special_tokens_map.json", "added_tokens.json", "additional_chat_templates/*.jinja")
# Beside config.json, these patterns are all that serving needs of a checkpoint but its weights.
COMPANION_FILES = (*_MAIN_COMPANIONS, *_MINOR_COMPANIONS)
_SMALL_FILES = ("config.json", *COMPANION_FILES, *vocabulary.SOURCE_FILES)
_NEEDED_FILES = ("config.json", *_MAIN_COMPANIONS, MANIFEST, SAFETENSORS + _INDEX)
_WANTED_FILES = (*_MINOR_COMPANIONS, *vocabulary.SOURCE_FILES, MODELOPT_FILE, PYTORCH + _INDEX, "LICENSE*")
_LISTINGS = (MANIFEST, SAFETENSORS + _INDEX, PYTORCH + _INDEX)
_NO_OPTIONS = EngineOptions()

OpenPytorch = Callable[[Path], Tensors]


@dataclasses.dataclass(frozen=True)
class CheckpointFiles(abc.ABC):
    """The files of a model or of a draft head. Its weights may not be downloaded yet."""

    has_tokenizer: ClassVar[bool]

    name: str
    snapshot: Snapshot
    raw_config: Json  # with the user's overrides
    manifest: Json | None  # of a converted checkpoint

    @property
    def folder(self) -> Path:
        return self.snapshot.folder

    @property
    def on_hub(self) -> bool:
        return self.snapshot.stamps is None

    def declares_dtype(self, dtype: str) -> bool:
        """Tells whether config.json says that the weights have this type."""
        return dtype in map(text_settings(self.raw_config).get, ("dtype", "torch_dtype"))

    def tensors(self, open_pytorch: OpenPytorch | None = None) -> Tensors:
        """Downloads the weights if need be. Call `check_unchanged` after reading them, and before using them."""
        if self.manifest is not None:
            self._fetch([f"{WEIGHTS}/*"])
            return open_converted(self.snapshot, self.manifest)
        tensors: Tensors = {}
        for file in self.weight_files(pytorch=open_pytorch is not None):
            is_pickle = file.suffix == ".bin"
            held = open_pytorch(file) if open_pytorch and is_pickle else open_safetensors(file, self.snapshot)
            if twice := held.keys() & tensors.keys():
                raise InputError(f"{self.name} holds the tensor {min(twice)} twice, the second time in {file.name}")
            tensors |= held
        return tensors

    def tensor_names(self) -> list[str]:
        """Lists the stored tensors, without a download if the checkpoint has an index of them."""
        if self.on_hub and self.manifest is None and _listed_shards(self.folder, SAFETENSORS):
            return list(read_json(self.folder / (SAFETENSORS + _INDEX))["weight_map"])
        return list(self.tensors())

    @abc.abstractmethod
    def inventory(self) -> Tensors:
        """Returns the tensors that are used, once their names, shapes and types have been checked."""

    @abc.abstractmethod
    def for_conversion(self, open_pytorch: OpenPytorch) -> tuple[Tensors, Json]:
        """Returns the tensors that `spectre convert` writes, and the config.json that goes with them."""

    @abc.abstractmethod
    def as_model(self, flag: str) -> "Checkpoint":
        """Returns this checkpoint for a `flag` that only a whole model takes, or raises InputError."""

    def converted_bytes(self, stored_bytes: int) -> int:
        """Estimates the size of the weights after conversion, without downloading them."""
        return stored_bytes

    def weight_files(self, *, pytorch: bool) -> list[Path]:
        if self.manifest is not None:
            return matching(self.folder, CHUNKS)
        for single in (SAFETENSORS, PYTORCH) if pytorch else (SAFETENSORS,):
            if files := _find_weights(self.folder, single, self._fetch):
                return files
        _refuse_gguf(self.name, self.folder)
        other = f" or {PYTORCH}" if pytorch else f"; if its weights are {PYTORCH} files, run `spectre convert` on it"
        raise InputError(f"{self.name} has no {SAFETENSORS}{other}")

    def small_files(self) -> list[Path]:
        """Lists the files of the configs and of the tokenizer."""
        return _expand(self.folder, _SMALL_FILES)

    def check_unchanged(self) -> dict[Path, Stamp]:
        """Raises InputError unless the files are as they were when it was opened. Returns the weight files' stamps."""
        if (stamps := self.snapshot.stamps) is None:
            return {}
        files = self.weight_files(pytorch=True)
        self.snapshot.check_settled(files)
        removed = [file for file in stamps.keys() - set(files) if not file.exists()]
        self.snapshot.check([*removed, *self.small_files(), *(self.folder / name for name in _LISTINGS)])
        return {file: found for file in files if (found := stamps.get(file))}

    def listed_bytes(self) -> int | None:
        """Returns the size of the weights, if an index of shards gives it."""
        indexes = (read_json(self.folder / (single + _INDEX), optional=True) for single in _SHARDS)
        metadata = next(filter(None, indexes), {}).get("metadata")
        size = metadata.get("total_size") if isinstance(metadata, dict) else None
        return size if isinstance(size, int) else None

    def _fetch(self, names: list[str]) -> None:
        if self.on_hub and not all((self.folder / name).exists() for name in names):
            hub.fetch_weights(self.name, names, commit=self.folder.name)


@dataclasses.dataclass(frozen=True)
class Checkpoint(CheckpointFiles):
    """A model whose config has been accepted."""

    has_tokenizer = True

    stored_config: ModelConfig
    config: ModelConfig  # after `--quantization`
    token_count: int  # The rows of the embedding past these are padding.
    eos_ids: frozenset[int]
    sampling_defaults: Json  # the options of `SamplingParams` that generation_config.json sets

    def inventory(self) -> Tensors:
        return take_inventory(self.tensors(), self.stored_config, self.name)[0]

    def for_conversion(self, open_pytorch: OpenPytorch) -> tuple[Tensors, Json]:
        found = self.tensors(open_pytorch)
        tensors, tied = take_inventory(found, self.stored_config, self.name)
        tensors = requantize(Inspection(tensors, self.name).tensors, self.stored_config, self.config)
        if block := stored_mtp(found, self.stored_config):
            head = Inspection(take_mtp_inventory(found, block, self.name), self.name).tensors
            tensors |= requantize(head, block, self.as_served(block))
        config = self.raw_config | {"tie_word_embeddings": tied}
        if (quantization := self.config.quantization) and quantization.dtype == "int8":
            config["quantization_config"] = {"quant_method": INT8_METHOD, "weight_block_size": list(quantization.block)}
        return tensors, config

    def as_served(self, stored: ModelConfig) -> ModelConfig:
        """Returns the config of another part of this checkpoint, as `--quantization` changes it."""
        is_changed = self.config.quantization != self.stored_config.quantization
        return dataclasses.replace(stored, quantization=self.config.quantization) if is_changed else stored

    def as_model(self, flag: str) -> Self:
        return self

    def converted_bytes(self, stored_bytes: int) -> int:
        if self.stored_config.quantization or not self.config.quantization:
            return stored_bytes
        return stored_bytes // (4 if self.declares_dtype("float32") else 2)


def small_files(name: str, revision: str | None = None) -> Path:
    """Returns the folder with a model's config and tokenizer, whether or not we can run the model."""
    return _find_folder(name, _NEEDED_FILES, _WANTED_FILES, revision)[0]


def take_snapshot(name: str, revision: str | None = None) -> Snapshot:
    """Finds a model's folder, and notes the state of its files before any of them is used."""
    folder, on_hub = _find_folder(name, _NEEDED_FILES, _WANTED_FILES, revision)
    if on_hub:
        return Snapshot(folder, None)
    files = _expand(folder, (*_SMALL_FILES, *_LISTINGS, *_SHARDS.values(), CHUNKS))
    files += [folder / shard for single in _SHARDS for shard in _listed_shards(folder, single)]
    return Snapshot(folder, {file: stamp(file) for file in files})


def _expand(folder: Path, patterns: Sequence[str]) -> list[Path]:
    """Lists the matching files. A name without a wildcard is listed even if missing, so that a removal is noticed."""
    return [file for each in patterns for file in (matching(folder, each) if "*" in each else [folder / each])]


def read_manifest(folder: Path, name: str) -> Json | None:
    """Returns the manifest of a converted checkpoint, and None for any other."""
    if not (folder / MANIFEST).exists():
        return None
    manifest = read_json(folder / MANIFEST)
    check_version(manifest, name)
    return manifest


def open_checkpoint(name: str, options: EngineOptions = _NO_OPTIONS) -> Checkpoint:
    """Opens a folder or a hub id. Only small files are fetched, so a model that we can't run fails fast."""
    return open_model(name, take_snapshot(name, options.revision), options)


def open_model(name: str, snapshot: Snapshot, options: EngineOptions = _NO_OPTIONS) -> Checkpoint:
    folder = snapshot.folder
    manifest = read_manifest(folder, name)
    overrides = parse_overrides(options.json_model_override_args)
    raw = apply_overrides(read_json(folder / "config.json"), overrides)
    config = _model_config(raw, folder)
    generation = read_json(folder / "generation_config.json", optional=True)
    tokenizers_eos, token_count = _ask_tokenizer(folder, config)
    # An override names all the end tokens, whether it is given now or was when the checkpoint was converted.
    if pinned := [each for each in (text_settings(overrides), manifest or {}) if each.get("eos_token_id") is not None]:
        eos_ids = _listed_eos(pinned[0])
    else:
        eos_ids = _listed_eos(raw) | _listed_eos(text_settings(raw)) | _listed_eos(generation) | tokenizers_eos
        eos_ids = frozenset(token for token in eos_ids if token < config.vocab_size)  # The model can write no other.
    quantized = config.quantized(options.quantization)
    sampling = _sampling(generation, name)
    checkpoint = Checkpoint(name, snapshot, raw, manifest, config, quantized, token_count, eos_ids, sampling)
    if not (config.quantization and config.delta_net):
        return checkpoint
    config = with_spared(config, [each for each in checkpoint.tensor_names() if not each.startswith(MTP_PREFIX)])
    return dataclasses.replace(checkpoint, stored_config=config, config=config.quantized(options.quantization))


def _model_config(raw: Json, folder: Path) -> ModelConfig:
    config = parse_config(raw)
    if not config.quantization and (folder / MODELOPT_FILE).exists():
        raise InputError(f"{MODELOPT_FILE} asks for ModelOpt's FP8 or FP4, which is not supported: {FOREIGN_ADVICE}")
    return config


def _listed_eos(settings: Json) -> frozenset[int]:
    given = settings.get("eos_token_id")
    if given is None:
        return frozenset()
    tokens = given if isinstance(given, list) else [given]
    for token in tokens:
        check_int("eos_token_id", token, 0)
    return frozenset(tokens)


def _ask_tokenizer(folder: Path, config: ModelConfig) -> tuple[frozenset[int], int]:
    """Returns the tokenizer's end token, if it has one, and the number of its tokens."""
    settings = vocabulary.read_settings(folder)
    try:
        backend = vocabulary.read_backend(folder, settings)
    except InputError:  # `Tokenizer` reports a file that is missing or broken, and an update needs none.
        return frozenset(), config.vocab_size
    vocabulary.add_declared_tokens(backend, folder, settings)
    piece = vocabulary.named_tokens(settings).get("eos_token")
    token = backend.token_to_id(piece) if piece else None
    return frozenset(() if token is None else (token,)), backend.get_vocab_size()


def _sampling(generation: Json, name: str) -> Json:
    defaults = {}
    for option in (option for option in GENERATION_CONFIG_OPTIONS if generation.get(option) is not None):
        try:
            SamplingParams(**{option: generation[option]})
            defaults[option] = generation[option]
        except InputError as error:
            logger.warning("ignoring a default in generation_config.json of %s: %s", name, error)
    return defaults


def config_file(name: str, revision: str | None = None) -> Path:
    """Finds config.json, given a folder, a hub id, or the file itself."""
    path = Path(name).expanduser()
    if path.suffix.lower() == ".json" and path.is_file():
        return path
    return _find_folder(name, ["config.json"], [MODELOPT_FILE], revision)[0] / "config.json"


def read_config(name: str, options: EngineOptions) -> ModelConfig:
    """Reads a model's config alone, given a folder, a hub id, or the file itself."""
    file = config_file(name, options.revision)
    raw = apply_overrides(read_json(file), parse_overrides(options.json_model_override_args))
    return _model_config(raw, file.parent).quantized(options.quantization)


def _find_folder(name: str, needed: Sequence[str], wanted: Sequence[str], revision: str | None) -> tuple[Path, bool]:
    """Returns the folder, with its links resolved, and whether it is in the hub's cache."""
    try:
        folder = Path(name).expanduser().resolve()
        is_folder = bool(name) and folder.is_dir()
    except (OSError, RuntimeError, ValueError) as error:  # A name that is too long, or of an unknown user's home.
        raise InputError(f"model {name[:200]!r} is not a folder: {error}") from error
    if not is_folder:
        _refuse_gguf(name, folder)
        if folder.exists() or name.startswith((".", "/", "~")):
            raise InputError(f"model {name!r} is not a folder")
        return hub.fetch_small_files(name, needed, wanted, revision), True
    if revision:
        raise InputError(f"a revision goes with a hub id, and {name} is a folder")
    if not (folder / "config.json").exists():
        _refuse_gguf(name, folder)
    return folder, False


def _refuse_gguf(name: str, path: Path) -> None:
    if name.lower().endswith((".gguf", "-gguf")) or (name and matching(path, "*.gguf")):
        raise InputError(f"{name} is in the GGUF format, which is not supported: {FOREIGN_ADVICE}")


def _listed_shards(folder: Path, single: str) -> list[str]:
    """Returns the files that the index names, or none if there is no index."""
    index = folder / (single + _INDEX)
    weight_map = read_json(index, optional=True).get("weight_map", {})
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise InputError(f"the weight_map in {index} must map tensors to files")
    names = sorted(set(weight_map.values()))
    if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise InputError(f"{index} names {outside[0]}, which is outside its folder")
    return names


def _find_weights(folder: Path, single: str, fetch: Callable[[list[str]], None]) -> list[Path]:
    """Returns the files in one format, or none. `fetch` downloads what matches its patterns, for a hub model."""
    names, whole = _listed_shards(folder, single), folder / single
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
    fetch([_SHARDS[single]])
    found = [file for file in matching(folder, _SHARDS[single]) if not file.name.startswith("adapter_")]
    if missing and not found:
        raise _lacks(folder, missing[0], single)
    return [file for file in found if "-of-" in file.name] or found


def _lacks(folder: Path, shard: Path, single: str) -> InputError:
    return InputError(f"{folder} has no {shard.relative_to(folder)}, which {single}{_INDEX} lists")


def _later_save(shards: list[Path], whole: Path) -> list[Path]:
    """Picks the newer layout, since a save leaves the other behind. `transformers` and SGLang each prefer one."""
    if whole in shards or not whole.is_file():
        return shards
    chosen = [whole] if _is_newer(whole, set(shards)) else shards
    logger.info("%s holds both %s and shards; reading the newer, %s", whole.parent, whole.name, chosen[0].name)
    return chosen


def _is_newer(file: Path, others: set[Path]) -> bool:
    ours, *theirs = (found.modified_ns if (found := stamp(each)) else -1 for each in (file, *others))
    return ours >= max(0, *theirs)
