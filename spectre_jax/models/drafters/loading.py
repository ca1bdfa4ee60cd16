"""Opens a drafter's checkpoint, tells which kind it is, and builds or loads that kind."""

from spectre_jax.config.model import ModelConfig, is_head
from spectre_jax.config.options import EngineOptions
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.base import LocalDrafter
from spectre_jax.models.drafters.head_config import HeadConfig, parse_head_config
from spectre_jax.models.drafters.head_weights import HeadCheckpoint, build_head, fit_head, load_head, open_head
from spectre_jax.models.drafters.mtp import MtpHead
from spectre_jax.models.drafters.mtp_weights import MtpCheckpoint, load_mtp
from spectre_jax.models.drafters.standalone import DraftModel
from spectre_jax.models.families import parse_config
from spectre_jax.weights.checkpoint import Checkpoint, config_file, open_model, take_snapshot
from spectre_jax.weights.loader import load_decoder
from spectre_jax.weights.text_files import read_json

DraftConfig = ModelConfig | HeadConfig
DraftCheckpoint = Checkpoint | HeadCheckpoint | MtpCheckpoint


def open_draft(name: str, options: EngineOptions | None = None) -> DraftCheckpoint:
    """Opens a folder or a hub id as a model or as a head, and fetches only its small files."""
    options = options or EngineOptions()
    snapshot = take_snapshot(name, options.revision)
    if is_head(read_json(snapshot.folder / "config.json")):
        return open_head(name, snapshot)
    return open_model(name, snapshot, options)


def read_draft_config(name: str) -> ModelConfig | HeadConfig:
    """Takes a folder, a hub id, or the config file itself."""
    raw = read_json(config_file(name))
    return parse_head_config(raw) if is_head(raw) else parse_config(raw)


def layers_of(config: DraftConfig) -> ModelConfig:
    return config.layers if isinstance(config, HeadConfig) else config


def fit_to_target(draft: DraftCheckpoint, target: Checkpoint) -> DraftCheckpoint:
    """Settles what a drafter borrows from its target, and so its size."""
    return fit_head(draft, target) if isinstance(draft, HeadCheckpoint) else draft


def build_local(config: DraftConfig, target: ModelConfig, runtime: RuntimeConfig) -> LocalDrafter:
    """Builds a drafter with abstract weights. It is padded as the target is, so any count of devices will do."""
    if isinstance(config, HeadConfig):
        return (MtpHead if config.algorithm == "NEXTN" else build_head)(config, target, runtime)
    return DraftModel(Decoder(config, runtime))


def load_local(draft: DraftCheckpoint, target: ModelConfig, runtime: RuntimeConfig, *, progress: bool) -> LocalDrafter:
    if isinstance(draft, HeadCheckpoint):
        return load_head(draft, target, runtime, progress=progress)
    if isinstance(draft, MtpCheckpoint):
        return load_mtp(draft, target, runtime, progress=progress)
    return DraftModel(load_decoder(draft, runtime, progress=progress))
