"""One model on several hosts. Only the leader schedules, since what a step holds depends on when drafts arrive."""

import collections
import functools
import hashlib
import importlib.metadata
import ipaddress
import json
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import jax

from spectre_jax.compile.program_cache import source_digest, without_jax_cache
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.addresses import split_address
from spectre_jax.core.errors import InputError, SpectreError, first_line
from spectre_jax.models.drafters.loading import DraftCheckpoint, fit_to_target, open_draft
from spectre_jax.models.drafters.mtp_weights import new_head, open_mtp
from spectre_jax.platform.devices import start_jax
from spectre_jax.runner.sizing import explaining_out_of_memory
from spectre_jax.runner.worker import ModelWorker
from spectre_jax.runner.worker_start import read_worker_config, start_worker
from spectre_jax.transport.access import hosts_token
from spectre_jax.transport.follower_links import FollowerLinks
from spectre_jax.transport.leader_link import LeaderLink
from spectre_jax.transport.ports import host_port, listen
from spectre_jax.weights.checkpoint import Checkpoint, open_checkpoint
from spectre_jax.weights.fingerprint import fingerprint
from spectre_jax.weights.staging import stage_weights

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 5
_UNFINISHED_MESSAGES = 2  # Most steps are one message, and a step with a grammar is two.


def open_to_followers(checkpoint: Checkpoint, options: EngineOptions, token: str | None) -> FollowerLinks:
    host, port = split_address("dist_init_addr", options.dist_init_addr)
    for needed in (port, port + 1):
        listen(_bind_host(host), needed).close()  # JAX would abort the process on a port in use.
    return FollowerLinks(_bind_host(host), port + 1, options.nnodes, _terms(checkpoint, options), token)


def join_jax(options: EngineOptions) -> None:
    """Makes the devices of all hosts one JAX program. It must come before JAX first uses a device."""
    host, port = split_address("dist_init_addr", options.dist_init_addr)
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM away from us.
    _bypass_proxy(host)
    try:
        jax.distributed.initialize(
            host_port(host, port),
            options.nnodes,
            options.node_rank,
            coordinator_bind_address=host_port(_bind_host(host), port),
            # Detection asks cloud metadata servers, and under Slurm it would leave each host one GPU.
            cluster_detection_method="deactivate",
            shutdown_timeout_seconds=30,
        )
    except RuntimeError as error:
        raise SpectreError(f"cannot join the other hosts: {first_line(error)}") from error


def follow(
    model: str,
    options: EngineOptions,
    on_failure: Callable[[SpectreError], None],
    on_ready: Callable[[], object],
    api_key: str | None = None,
) -> None:
    """Runs the leader's calls until it stops the job. `on_failure` must end the process, from any thread."""
    token = hosts_token(options, api_key)
    checkpoint = open_checkpoint(model, options)
    host, port = split_address("dist_init_addr", options.dist_init_addr)
    draft, address, terms = _open_own_draft(options, checkpoint), host_port(host, port + 1), _terms(checkpoint, options)
    leader = LeaderLink(
        address, options.node_rank, terms, on_failure, draft_model=_digest(draft) if draft else "", token=token
    )
    try:
        with explaining_out_of_memory(), without_jax_cache():
            join_jax(options)
            start_jax({})
            plan = read_worker_config(leader.worker_config())
            if draft and plan.local_runtime:
                draft = fit_to_target(draft, checkpoint)
            leader.report_weights(weights_fingerprint(checkpoint, draft if plan.local_runtime else None))
            worker = start_worker(checkpoint, draft, plan, progress=True)
            on_ready()
            logger.info("following the leader, with %d device(s)", options.tp_size // options.nnodes)
            unfinished = collections.deque[list[Any]]()
            for calls in leader.calls(functools.partial(_stage_weights, leader, worker, checkpoint, options)):
                unfinished.append(worker.run(calls))
                # A device's error shows only to one who waits. Waiting two messages behind keeps the device fed.
                if len(unfinished) > _UNFINISHED_MESSAGES:
                    jax.block_until_ready(unfinished.popleft())
    except Exception as error:
        if not isinstance(error, SpectreError):
            logger.exception("this host failed")
        leader.report(first_line(error))
        time.sleep(_REPORT_SECONDS)  # The leader's answer normally ends the process first.
        raise SpectreError(first_line(error)) from error


def ranks_without(draft: DraftCheckpoint, followers: FollowerLinks) -> list[int]:
    """Returns the followers that could not run this model or head on their devices."""
    return sorted(rank for rank, digest in followers.draft_models.items() if digest != _digest(draft))


def weights_fingerprint(target: Checkpoint, local: DraftCheckpoint | None) -> str:
    """Fingerprints all weights that the hosts share. It downloads them if need be, and reads only a sample."""
    return "".join(fingerprint(each.inventory()) for each in (target, local) if each)


def _stage_weights(
    leader: LeaderLink, worker: ModelWorker, served: Checkpoint, options: EngineOptions, source: str | None
) -> None:
    """Reads new weights on a thread of its own, since the old ones serve meanwhile."""

    def stage(source: str) -> None:
        try:
            head = functools.partial(new_head, worker.programs.context.drafter)
            worker.staged = stage_weights(worker.model, served, options, source, other_parts=head)
            leader.report_weights(worker.staged.fingerprint)
        except Exception as error:
            leader.report_weights(problem=error)

    worker.staged = None
    if source is not None:
        threading.Thread(target=stage, args=(source,), name="spectre-weights", daemon=True).start()


def _bypass_proxy(host: str) -> None:
    """JAX's coordinator is a gRPC server, and its client would go through `https_proxy`. Downloads still may."""
    direct = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112  gRPC reads lower case.
    os.environ["no_grpc_proxy"] = f"{direct},{host}" if direct else host  # noqa: SIM112


def _open_own_draft(options: EngineOptions, target: Checkpoint) -> DraftCheckpoint | None:
    """A follower needs its draft model, or else its MTP head, only if the leader runs that on its devices."""
    try:
        return open_draft(options.draft_model) if options.draft_model else open_mtp(target)
    except InputError as error:
        logger.warning("this host can't use its %s: %s", "--draft-model" if options.draft_model else "MTP head", error)
        return None


def _digest(checkpoint: DraftCheckpoint) -> str:
    config = json.dumps(checkpoint.raw_config, sort_keys=True)  # Floats derived from it can differ between CPUs.
    return hashlib.sha256(config.encode()).hexdigest()[:8]


def _terms(checkpoint: Checkpoint, options: EngineOptions) -> dict[str, str]:
    return {
        "spectre-jax": f"{importlib.metadata.version('spectre-jax')} with the source digest {source_digest()[:16]}",
        "jax": jax.__version__,
        "jaxlib": importlib.metadata.version("jaxlib"),
        "flax": importlib.metadata.version("flax"),
        "--nnodes": str(options.nnodes),
        "--tp": str(options.tp_size),
        "quantization": str(checkpoint.config.quantization),
        "a model config with the digest": _digest(checkpoint),
    }


def _bind_host(host: str) -> str:
    """A name gets every interface: on its own host it may resolve to loopback, or not yet at all."""
    try:
        return str(ipaddress.ip_address("127.0.0.1" if host == "localhost" else host))
    except ValueError:
        return "0.0.0.0"
