"""Starts a host's worker. Compiling needs only the weights' shapes, so it goes on while they load."""

import contextlib
import logging

from spectre_jax.models.decoder import Decoder
from spectre_jax.models.placement import Placement
from spectre_jax.runtime.compiler import Compilation
from spectre_jax.runtime.cpu_kernels import load_cpu_kernels
from spectre_jax.runtime.local_model import DraftCheckpoint, LocalModel, build_local, load_local
from spectre_jax.runtime.model_worker import ModelWorker
from spectre_jax.runtime.worker_config import WorkerConfig
from spectre_jax.weights.checkpoint import Checkpoint
from spectre_jax.weights.loader import load_decoder

logger = logging.getLogger(__name__)

Models = tuple[Decoder, LocalModel | None]


def start_worker(
    target: Checkpoint, draft: DraftCheckpoint | None, plan: WorkerConfig, *, progress: bool
) -> tuple[Decoder, LocalModel | None, ModelWorker]:
    """`draft` is loaded only if the leader has placed it on the target's devices."""
    if any(placement and placement.packs for placement in (plan.placement, plan.local_placement)):
        load_cpu_kernels()  # A follower has yet to.
    model, local = expected = abstract_models(target, draft, plan.placement, plan.local_placement)
    with contextlib.closing(Compilation(model, plan.scheduler_config, local)) as compilation:
        model, local = loaded = _load_models(target, draft, plan, progress=progress)
        # A checkpoint may hold an output layer, though its config says that the embedding serves as one. Or it may
        # not be bfloat16, though its config says so.
        is_as_expected = _configs(loaded) == _configs(expected)
        programs = compilation.result(progress=progress) if is_as_expected else None
    return model, local, ModelWorker(model, plan.scheduler_config, local, progress=progress, programs=programs)


def abstract_models(
    target: Checkpoint, draft: DraftCheckpoint | None, placement: Placement, local_placement: Placement | None
) -> Models:
    local = build_local(draft.config, target.config, local_placement) if draft and local_placement else None
    return Decoder(target.config, placement), local


def _configs(models: Models) -> list[object]:
    return [(model.config, model.placement) for model in models if model is not None]


def _load_models(target: Checkpoint, draft: DraftCheckpoint | None, plan: WorkerConfig, *, progress: bool) -> Models:
    model = load_decoder(target, plan.placement, progress=progress)
    if not (draft and plan.local_placement):
        return model, None
    logger.info("%s drafts on the target's own devices", draft.name)
    return model, load_local(draft, target.config, plan.local_placement, progress=progress)
