"""A source of drafts on the target's own devices: a small model, or a head."""

from spectre_jax.config.model import ModelConfig, is_head
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.head_config import HeadConfig, parse_head_config
from spectre_jax.models.drafters.head_weights import (
    Head,
    HeadCheckpoint,
    build_head,
    load_head,
    open_head,
)
from spectre_jax.weights.checkpoint import (
    Checkpoint,
    config_file,
    open_model,
    take_snapshot,
)
from spectre_jax.weights.loader import load_decoder
from spectre_jax.weights.text_files import read_json

LocalModel = Decoder | Head
DraftConfig = ModelConfig | HeadConfig
DraftCheckpoint = Checkpoint | HeadCheckpoint


def open_draft(name: str) -> Checkpoint | HeadCheckpoint:
    """Takes a folder or a hub id, of a model or of a head. Only small files are fetched."""
    snapshot = take_snapshot(name)
    return (open_head if is_head(read_json(snapshot.folder / "config.json")) else open_model)(name, snapshot)


def read_draft_config(name: str) -> ModelConfig | HeadConfig:
    """Takes a folder, a hub id, or the config file itself."""
    raw = read_json(config_file(name))
    return parse_head_config(raw) if is_head(raw) else ModelConfig.from_json(raw)


def layers_of(config: DraftConfig) -> ModelConfig:
    return config.layers if isinstance(config, HeadConfig) else config


def feature_layers(local: LocalModel | None) -> tuple[int, ...]:
    """The target's layers whose hidden states it reads."""
    return () if local is None or isinstance(local, Decoder) else local.feature_layers


def build_local(config: DraftConfig, target: ModelConfig, runtime: RuntimeConfig) -> LocalModel:
    """With abstract weights. It is split over the target's devices as the target is, so any count of them will do."""
    return build_head(config, target, runtime) if isinstance(config, HeadConfig) else Decoder(config, runtime)


def load_local(draft: DraftCheckpoint, target: ModelConfig, runtime: RuntimeConfig, *, progress: bool) -> LocalModel:
    if isinstance(draft, HeadCheckpoint):
        return load_head(draft, target, runtime, progress=progress)
    return load_decoder(draft, runtime, progress=progress)
