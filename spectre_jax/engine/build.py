"""Puts a running engine together. Whatever can be refused is checked before the weights load."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable

from spectre_jax import logs
from spectre_jax.compile.jax_cache import repairing_jax_cache
from spectre_jax.config.options import EngineOptions
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.engine.draft_placement import open_drafter, start_devices
from spectre_jax.engine.drafter_process import DrafterProcess
from spectre_jax.engine.engine import Engine
from spectre_jax.engine.ipc.client import Hardware
from spectre_jax.engine.ipc.dispatcher import Dispatcher
from spectre_jax.engine.loop import EngineLoop
from spectre_jax.engine.multihost import join_jax, open_to_followers, ranks_without, weights_fingerprint
from spectre_jax.engine.weight_updates import WeightUpdater
from spectre_jax.grammar.matcher import Grammars
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.drafters.head_weights import HeadCheckpoint, fit_head
from spectre_jax.models.drafters.loading import DraftCheckpoint, layers_of
from spectre_jax.parallel.mesh import make_mesh
from spectre_jax.platform.autotuning import choose_kernels, describe
from spectre_jax.platform.cpu import describe_weights, with_cpu_kernels
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.runner.model_runner import ModelRunner
from spectre_jax.runner.sizing import choose_scheduler_config, explaining_out_of_memory, static_share
from spectre_jax.runner.step_memory import fit_pool_to_steps
from spectre_jax.runner.worker_start import WorkerConfig, abstract_models, start_worker, write_worker_config
from spectre_jax.speculation.policy.mode_policy import ModePolicy
from spectre_jax.speculation.policy.tuner import Overrides
from spectre_jax.speculation.remote.compression import Compression
from spectre_jax.speculation.speculator import Speculator
from spectre_jax.transport.access import DraftAddress, check_links
from spectre_jax.transport.client import GrpcLink
from spectre_jax.transport.leader import FollowerLinks
from spectre_jax.transport.security import client_credentials, server_credentials
from spectre_jax.transport.service import DraftServer
from spectre_jax.weights.checkpoint import Checkpoint, open_checkpoint
from spectre_jax.weights.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class RunningEngine:
    """A warm engine on its thread, with its links to drafters and its own draft port, where it has them."""

    def __init__(
        self,
        model: str,
        options: EngineOptions,
        *,
        draft_address: DraftAddress | None = None,
        api_key: str | None = None,
        serves: bool = True,
        progress: bool = False,
        precheck: Callable[[Tokenizer, int], None] = lambda *_: None,
        on_lost_host: Callable[[SpectreError], None] = logger.error,
    ) -> None:
        """`precheck` gets the tokenizer and the context length, and may raise to spare the user the loading.

        Unless it `serves`, it only drafts, and must be sent no request. `api_key` is the links' default token.

        `on_lost_host` hears, on another thread, of a follower that fails before the engine runs. This thread may be
        busy for a long while then, or stuck in a collective.
        """
        if options.node_rank:
            raise InputError("only rank 0 takes requests: start the other hosts with `spectre serve --node-rank`")
        if options.draft_tls_cert and not draft_address:
            raise InputError("draft_tls_cert is for a draft port; a target takes drafter_tls_ca")
        tls = server_credentials(options.draft_tls_cert, options.draft_tls_key)
        self._tokens = check_links(options, draft_address, api_key)
        self.options = options
        self.checkpoint = open_checkpoint(model, options)
        self.tokenizer = Tokenizer(self.checkpoint)
        config, drafts = self.checkpoint.config, draft_address is not None
        self.grammars = Grammars(self.tokenizer, self.checkpoint)

        with contextlib.ExitStack() as stack, explaining_out_of_memory(), repairing_jax_cache():
            followers = self._gather_followers(options, stack) if options.nnodes > 1 else None
            if followers:
                followers.on_failure(on_lost_host)
            drafter = None
            if options.speculates and options.draft_model:
                drafter = open_drafter(options.draft_model, self.checkpoint, self.tokenizer, options)
            lacking = ranks_without(drafter, followers) if drafter and followers else []
            division = start_devices(options, self.checkpoint, drafter, lacking)
            local = None if division else drafter
            portable = runtime_config_for(options, make_mesh(options.tp_size))
            if isinstance(local, HeadCheckpoint):  # Its size depends on what it can borrow from the target.
                local = fit_head(local, self.checkpoint)
            runtime = with_cpu_kernels(self.checkpoint, options, portable)
            local_runtime = with_cpu_kernels(local, options, portable) if local else None
            estimated = self._estimate_sizes(local, runtime, local_runtime, drafts=drafts, serves=serves)

            self.drafter_process: DrafterProcess | None = None
            links = self.connect_drafters(stack) if options.speculates else []
            heartbeat = logs.heartbeat(lambda: "checking the kernels and sizing the KV pool")  # minutes, on a GPU
            with heartbeat if progress else contextlib.nullcontext():
                runtime = choose_kernels(config, options, runtime)
                if local and local_runtime:
                    local_runtime = choose_kernels(layers_of(local.config), options, local_runtime)
                plan = self._settle_sizes(local, WorkerConfig(runtime, estimated, local_runtime))
            device = runtime.mesh.devices.flat[0].device_kind
            self.hardware = Hardware(device, runtime.mesh.size, runtime.dtype.name)
            self.scheduler_config = plan.scheduler_config
            precheck(self.tokenizer, self.scheduler_config.context_length)
            # Started after the kernels are timed, since it may share their card.
            if division and isinstance(drafter, Checkpoint):
                self.drafter_process = DrafterProcess(drafter, options, division.drafter)
                stack.callback(self.drafter_process.close)
            if followers:
                followers.send_worker_config(write_worker_config(plan))
                followers.check_weights(weights_fingerprint(self.checkpoint, local))

            self.model, self.local_model, worker = start_worker(self.checkpoint, local, plan, progress=progress)
            if options.mem_fraction_static is None:  # `/get_server_info` promises a number.
                share = static_share(self.model, self.local_model, self.scheduler_config)
                self.options = dataclasses.replace(options, mem_fraction_static=share)
            runner = ModelRunner(worker, followers.announce) if followers else ModelRunner(worker)
            if followers:
                followers.wait_until_ready()
            runner.warm_up()
            if self.drafter_process:
                logger.info("waiting for the drafter to warm up")
                links = self.connect_drafters(stack)

            self.policy = ModePolicy(Overrides.of(options), self.scheduler_config)
            speculator = self.make_speculator(links, self.policy) if options.speculates else None
            if speculator:
                self._time_steps(runner)  # Last, when a drafter of ours no longer competes for cores.
            self.loop = EngineLoop(Engine(runner, speculator, time.monotonic, options), options.watchdog_timeout)
            updater = WeightUpdater(self.loop, self.checkpoint, options, followers)
            self.dispatcher = Dispatcher(self.loop, self.grammars, self.stop_drafting, updater)
            self.client = self.dispatcher.connect_in_process()
            stack.callback(self.dispatcher.close)
            stack.callback(self.loop.close)
            if followers:
                followers.on_failure(self.loop.abandon)

            self.draft_port, self._draft_server = None, None
            if draft_address:
                terms = (self.tokenizer.fingerprint, self.scheduler_config.context_length)
                token = self._tokens.for_targets
                self._draft_server = DraftServer(self.loop, *terms, draft_address, token=token, tls=tls)
                stack.callback(self._draft_server.close)
                self.draft_port = self._draft_server.port
            self.close = stack.pop_all().close
        logger.info(
            "%s is ready on %d %s device(s): %s, attention by %s, a context of %d tokens, KV for %d",
            *(model, runtime.mesh.size, runtime.platform),
            *(describe_weights(self.model.runtime), describe(runtime.attention)),
            *(self.scheduler_config.context_length, self.scheduler_config.num_pages * self.scheduler_config.page_size),
        )

    def connect_drafters(self, stack: contextlib.ExitStack, kind: type[GrpcLink] = GrpcLink) -> list[GrpcLink]:
        """A new link to each drafter, which `stack` closes."""
        addresses = (self.drafter_process.wait_for_address(),) if self.drafter_process else self.options.drafters
        token, tls = self._tokens.for_drafters, client_credentials(self.options.drafter_tls_ca)
        return [
            stack.enter_context(contextlib.closing(kind(address, self.tokenizer.fingerprint, token=token, tls=tls)))
            for address in addresses
        ]

    def make_speculator(self, links: list[GrpcLink], policy: ModePolicy) -> Speculator:
        compression = Compression(self.options.draft_prompt_share, self.options.draft_prompt_cap)
        return Speculator(links, policy, self.scheduler_config, time.monotonic, compression)

    def stop_drafting(self) -> None:
        """Closes the draft port, so that its targets move on."""
        if self._draft_server:
            self._draft_server.close()

    def _estimate_sizes(
        self,
        draft: DraftCheckpoint | None,
        runtime: RuntimeConfig,
        local_runtime: RuntimeConfig | None,
        *,
        drafts: bool,
        serves: bool,
    ) -> SchedulerConfig:
        """Refuses a model that can't fit, before anything is compiled."""
        model, local = abstract_models(self.checkpoint, draft, runtime, local_runtime)
        sizes = choose_scheduler_config(model, self.options, drafts=drafts, local=local)
        return dataclasses.replace(sizes, serves=serves)

    def _settle_sizes(self, draft: DraftCheckpoint | None, plan: WorkerConfig) -> WorkerConfig:
        model, local = abstract_models(self.checkpoint, draft, plan.runtime, plan.local_runtime)
        sizes = fit_pool_to_steps(model, self.options, plan.scheduler_config, local)
        wanted = self.options.context_length or model.config.max_positions
        if sizes.context_length < wanted:
            logger.warning(
                "the KV pool holds %d tokens, so that is the context length, not %d", sizes.context_length, wanted
            )
        return plan._replace(scheduler_config=sizes)

    def _time_steps(self, runner: ModelRunner) -> None:
        for bucket, seconds in runner.time_passes().items():
            self.policy.target_steps.seed(seconds, bucket)
        if self.policy.local:
            for requests, seconds in runner.time_local_passes().items():
                self.policy.local.passes.seed(seconds, requests)

    def _gather_followers(self, options: EngineOptions, stack: contextlib.ExitStack) -> FollowerLinks:
        followers = open_to_followers(self.checkpoint, options, self._tokens.for_hosts)
        stack.push(lambda _, error, __: followers.close(error or self.loop.failure))
        followers.wait_until_joined()
        join_jax(options)
        return followers


build_engine = RunningEngine
