"""Finds the MTP head in its target's own checkpoint, loads it, and finds its new weights in an update."""

import dataclasses
import logging
from typing import NoReturn

from spectre_jax.config.model import ModelConfig
from spectre_jax.core.errors import InputError
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.drafters.base import LocalDrafter
from spectre_jax.models.drafters.head_config import HeadConfig, mtp_config
from spectre_jax.models.drafters.mtp import MtpHead
from spectre_jax.weights.checkpoint import Checkpoint, CheckpointFiles, OpenPytorch
from spectre_jax.weights.inventory import Inspection, stored_mtp, take_mtp_inventory
from spectre_jax.weights.loader import (
    PROVENANCE,
    Provenance,
    as_parameters,
    exact_runtime,
    fill_parameters,
    parameters,
)
from spectre_jax.weights.name_map import mtp_map
from spectre_jax.weights.staging import Part
from spectre_jax.weights.stored import Tensors

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class MtpCheckpoint(CheckpointFiles):
    """A model's files, seen as those of the head that they hold."""

    has_tokenizer = False

    stored_layers: ModelConfig
    config: HeadConfig  # after `--quantization`

    def inventory(self) -> Tensors:
        try:
            return take_mtp_inventory(self.tensors(), self.stored_layers, self.name)
        except InputError as error:
            raise InputError(f"{error}. To serve it without its MTP head, pass --mode plain") from error

    def for_conversion(self, open_pytorch: OpenPytorch) -> NoReturn:
        self.as_model("spectre convert")

    def as_model(self, flag: str) -> NoReturn:
        raise InputError(f"{flag} applies to all of {self.name}, and not to its MTP head alone")


def open_mtp(target: Checkpoint) -> MtpCheckpoint | None:
    """Returns None unless the checkpoint has the head that its config declares. Trainers often save without it."""
    stored = stored_mtp(target.tensor_names(), target.stored_config)
    if stored is None:
        return None
    config = dataclasses.replace(mtp_config(target.config), layers=target.as_served(stored))
    return MtpCheckpoint(target.name, target.snapshot, target.raw_config, target.manifest, stored, config)


def load_mtp(head: MtpCheckpoint, target: ModelConfig, runtime: RuntimeConfig, *, progress: bool) -> MtpHead:
    tensors = head.inventory()
    model, inspection = MtpHead(head.config, target, exact_runtime(runtime, tensors)), Inspection(tensors, head.name)
    views = as_parameters(inspection.tensors, head.stored_layers, head.config.layers, model.as_model)
    fill_parameters(parameters(model, mtp_map(model.sharded)), views, progress=progress)
    PROVENANCE[model] = Provenance(head.check_unchanged(), inspection.filled_rows)
    return model


def new_head(drafter: LocalDrafter | None, found: Tensors, stored: ModelConfig, name: str) -> list[Part]:
    """Returns what an update of a target replaces of its drafter: only an MTP head, and only if there is a new one."""
    if not isinstance(drafter, MtpHead):
        return []
    block, served = stored_mtp(found, stored), drafter.config.layers
    if block is None:
        logger.info("%s has no MTP head, so the one that is served drafts on", name)
        return []
    theirs, ours = (each.quantization.dtype if each.quantization else None for each in (block, served))
    if block.quantization != served.quantization and (ours != "int8" or theirs == "int8"):  # Any other can be rounded.
        raise InputError(f"the MTP head of {name} is not quantized as the served one is: that takes a restart")
    tensors = take_mtp_inventory(found, block, name)
    return [Part(drafter, mtp_map(drafter.sharded), tensors, (block, served, drafter.as_model))]
