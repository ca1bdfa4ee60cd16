"""Opens `--draft-model` or the model's own MTP head, and decides where it runs: in a process, or beside the target."""

import dataclasses
import functools
import logging
import os
from collections.abc import Sequence
from typing import NamedTuple

import jax

from spectre_jax.config.model import ModelConfig
from spectre_jax.config.options import LOCAL_ALGORITHMS, MTP, EngineOptions
from spectre_jax.core.errors import InputError
from spectre_jax.engine import multihost
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.head_config import HeadConfig, mtp_config
from spectre_jax.models.drafters.loading import DraftCheckpoint, DraftConfig, fit_to_target, open_draft
from spectre_jax.models.drafters.mtp_weights import MtpCheckpoint, open_mtp
from spectre_jax.parallel.mesh import abstract_mesh
from spectre_jax.platform import devices
from spectre_jax.platform.cpu import runs_on_cpu_kernels
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.platform.devices import Footprint
from spectre_jax.runner.sizing import footprint
from spectre_jax.transport.follower_links import FollowerLinks
from spectre_jax.weights.checkpoint import Checkpoint
from spectre_jax.weights.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def with_own_head(options: EngineOptions, target: Checkpoint) -> EngineOptions:
    """Turns on the MTP head in the target's checkpoint, if it has one and the flags ask for nothing else."""
    if not (options.speculation.takes_own_head and target.config.mtp_layers == 1 and open_mtp(target)):
        return options
    logger.info("%s has an MTP head, which will draft whenever that pays; --mode plain turns it off", target.name)
    return dataclasses.replace(options, speculative_algorithm=MTP)


def declared_head(options: EngineOptions, target: ModelConfig) -> tuple[EngineOptions, HeadConfig | None]:
    """Does as `with_own_head` by the config alone, and also returns the head that is to draft, if any."""
    if options.speculation.takes_own_head and target.mtp_layers == 1:
        options = dataclasses.replace(options, speculative_algorithm=MTP)
    return options, mtp_config(target) if options.speculation.runs_own_head else None


def open_drafter(name: str, target: Checkpoint, tokenizer: Tokenizer, options: EngineOptions) -> DraftCheckpoint:
    """Opens a drafter's checkpoint, and refuses one that can't draft for this target."""
    draft = open_draft(name)
    check_drafter(draft.config, target.config, options, name, target.name)
    if isinstance(draft, Checkpoint) and Tokenizer(draft).fingerprint != tokenizer.fingerprint:
        raise InputError(
            f"{name} can't draft for {target.name}: their tokenizers differ; "
            "a drafter must share its target's vocabulary"
        )
    return draft


def must_share(draft: DraftConfig, options: EngineOptions) -> bool:
    """Tells whether a drafter has to run on its target's devices."""
    return isinstance(draft, HeadConfig) or options.speculation.shares_devices


def check_drafter(draft: DraftConfig, target: ModelConfig, options: EngineOptions, name: str, target_name: str) -> None:
    """Refuses a drafter whose config doesn't fit the target's, or the flags."""
    algorithm = options.speculative_algorithm if options.speculative_algorithm in LOCAL_ALGORITHMS else None
    if not isinstance(draft, HeadConfig):
        if algorithm not in (None, "STANDALONE"):
            raise InputError(f"{name} is a whole model, not a head: its algorithm is STANDALONE, not {algorithm}")
        return
    if algorithm:
        draft.check_algorithm(algorithm, name)
    if flag := options.speculation.process_flag:
        raise InputError(f"{name} is a head, which runs on its target's devices, and {flag} is for a drafter process")
    draft.check_target(target, name, target_name)


class ProcessDrafter(NamedTuple):
    """A draft model that is to run in a child process."""

    checkpoint: Checkpoint
    variables: dict[str, str]  # for its environment, which gives it its devices


def start_devices(
    options: EngineOptions, target: Checkpoint, tokenizer: Tokenizer, followers: FollowerLinks | None
) -> tuple[DraftCheckpoint | None, ProcessDrafter | None]:
    """Starts JAX on the target's devices. Returns the drafter that shares them, or else the one that gets a process."""
    if options.speculation.runs_own_head:
        head = _open_own_head(target, followers)
        devices.start_jax({})
        return head, None
    if not (options.speculation.enabled and options.draft_model):
        devices.start_jax({})
        return None, None
    draft = open_drafter(options.draft_model, target, tokenizer, options)
    ranks_without = multihost.ranks_without(draft, followers) if followers else []
    is_shared = must_share(draft.config, options)
    if ranks_without and (is_shared or devices.is_slice(options)):
        raise InputError(
            f"{draft.name} runs on the devices of all hosts, so the host of rank {ranks_without[0]} needs it too, "
            "as its --draft-model"
        )
    if isinstance(draft, Checkpoint) and not is_shared and (division := _divide(options, target, draft, ranks_without)):
        return None, ProcessDrafter(draft, division.drafter)
    devices.start_jax({})
    return fit_to_target(draft, target), None


def _open_own_head(target: Checkpoint, followers: FollowerLinks | None) -> MtpCheckpoint:
    head = open_mtp(target)
    if head is None:
        raise InputError(
            f"speculative_algorithm {MTP} drafts with the model's own MTP head, and {target.name} has none: "
            "leave the flag out, or give --draft-model"
        )
    if followers and (ranks := multihost.ranks_without(head, followers)):
        raise InputError(
            f"the MTP head of {target.name} runs on all hosts, and the host of rank {ranks[0]} has a --draft-model "
            "or a checkpoint without that head: give every host the same, or pass --mode plain"
        )
    return head


def _divide(
    options: EngineOptions, target: Checkpoint, draft: Checkpoint, ranks_without: Sequence[int]
) -> devices.Division | None:
    """Gives a draft model devices of its own and starts JAX on the rest, if the flags ask or a device is spare."""
    own = options.tp_size // options.nnodes
    compresses = options.draft_prompt_share < 1 or options.draft_prompt_cap  # Only a drafter process heeds these.
    is_free = not (options.speculation.process_flag or compresses or ranks_without)
    machine = None if is_free and devices.is_slice(options) else devices.find_machine(options)
    if machine is None or (is_free and not _has_spare(machine, own, target, options)):
        return None

    needs = functools.partial(footprints, target.config, draft.config, options, machine.device_bytes)
    division = devices.divide(machine, own, options.draft_tp_size, needs, os.environ)
    devices.start_jax(division.target)
    if jax.default_backend() != machine.platform:
        raise InputError(
            f"this process holds the {jax.default_backend()} devices already, so a drafter can't have any: "
            "load the model before any other use of JAX, or pass --draft-placement shared"
        )
    logger.info("the target and the drafter have %s", division.summary)
    return division


def _has_spare(machine: devices.Machine, own: int, target: Checkpoint, options: EngineOptions) -> bool:
    """The CPU's kernels give a pass every core and all of memory's bandwidth, so a process would only take from it."""
    return devices.has_spare(machine, own) and not (machine.platform == "cpu" and runs_on_cpu_kernels(target, options))


def footprints(
    target: ModelConfig, draft: ModelConfig, options: EngineOptions, card_bytes: float
) -> tuple[Footprint, Footprint]:
    """Estimates the needs of a target and its drafter process, on a GPU that they share."""

    def of(config: ModelConfig, own: EngineOptions, *, drafts: bool) -> Footprint:
        model = Decoder(config, runtime_config_for(own, abstract_mesh(own.tp_size), "gpu"))
        return footprint(model, own, card_bytes, drafts=drafts)

    return of(target, options, drafts=False), of(draft, options.for_drafter(), drafts=True)
