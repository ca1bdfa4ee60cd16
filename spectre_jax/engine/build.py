"""Builds a running engine. Whatever can be refused is checked before the weights load."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable

from spectre_jax import logs
from spectre_jax.compile.program_cache import without_jax_cache
from spectre_jax.config.options import EngineOptions
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.engine import multihost
from spectre_jax.engine.draft_layout import with_draft_layout
from spectre_jax.engine.draft_placement import start_devices, with_own_head
from spectre_jax.engine.drafter_process import DrafterProcess
from spectre_jax.engine.engine import Engine, kv_share
from spectre_jax.engine.ipc.client import EngineClient, Hardware
from spectre_jax.engine.ipc.dispatcher import Dispatcher
from spectre_jax.engine.loop import EngineLoop
from spectre_jax.engine.weight_updates import WeightUpdater
from spectre_jax.grammar.matcher import Grammars
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.base import LocalDrafter
from spectre_jax.models.drafters.loading import DraftCheckpoint, build_local
from spectre_jax.parallel.mesh import make_mesh
from spectre_jax.platform.autotuning import autotune, choose_kernels, choose_rounding, describe
from spectre_jax.platform.bandwidth import BYTES_PER_SECOND
from spectre_jax.platform.cpu import describe_weights, with_cpu_kernels
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.runner.model_runner import ModelRunner
from spectre_jax.runner.sizing import choose_scheduler_config, explaining_out_of_memory, fit_pool_to_steps, static_share
from spectre_jax.runner.worker_start import WorkerConfig, abstract_models, start_worker, write_worker_config
from spectre_jax.speculation.policy.mode_policy import ModePolicy
from spectre_jax.speculation.policy.tuner import Overrides
from spectre_jax.speculation.remote.request_state import Compression
from spectre_jax.speculation.speculator import Speculator
from spectre_jax.transport.access import DraftAddress, check_links
from spectre_jax.transport.client import GrpcLink
from spectre_jax.transport.security import client_credentials, server_credentials
from spectre_jax.transport.service import DraftServer
from spectre_jax.weights.checkpoint import Checkpoint, open_checkpoint
from spectre_jax.weights.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_TURN_START = "<|im_start|>"  # in ChatML, which every hybrid that we serve speaks


@dataclasses.dataclass
class DrafterLinks:
    """Connects a target to its remote drafters."""

    options: EngineOptions
    fingerprint: str  # of the tokenizer
    token: str | None
    process: DrafterProcess | None = None  # the drafter that this engine has started itself

    def connect(self, stack: contextlib.ExitStack, kind: type[GrpcLink] = GrpcLink) -> list[GrpcLink]:
        """Returns a new link to each drafter, which `stack` closes."""
        addresses = (self.process.wait_for_address(),) if self.process else self.options.speculation.drafters
        tls = client_credentials(self.options.drafter_tls_ca)
        return [
            stack.enter_context(contextlib.closing(kind(address, self.fingerprint, token=self.token, tls=tls)))
            for address in addresses
        ]

    def speculator(self, links: list[GrpcLink], policy: ModePolicy, config: SchedulerConfig) -> Speculator:
        compression = Compression(self.options.draft_prompt_share, self.options.draft_prompt_cap)
        return Speculator(links, policy, config, time.monotonic, compression)


@dataclasses.dataclass(eq=False, kw_only=True)
class RunningEngine:
    """A warm engine on its thread, with its links to drafters and its own draft port, where it has them."""

    options: EngineOptions
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    grammars: Grammars
    hardware: Hardware
    scheduler_config: SchedulerConfig
    model: Decoder
    local_model: LocalDrafter | None
    drafters: DrafterLinks
    policy: ModePolicy
    loop: EngineLoop
    dispatcher: Dispatcher
    client: EngineClient
    draft_port: int | None
    stop_drafting: Callable[[], None]  # closes the draft port, so that its targets move on
    close: Callable[[], None]


def build_engine(
    model: str,
    options: EngineOptions,
    *,
    draft_address: DraftAddress | None = None,
    api_key: str | None = None,
    serves: bool = True,
    progress: bool = False,
    precheck: Callable[[Tokenizer, int], None] = lambda *_: None,
    on_lost_host: Callable[[SpectreError], None] = logger.error,
) -> RunningEngine:
    """Unless it `serves`, the engine only drafts, and must be sent no request. `api_key` is the links' default token.

    `precheck` gets the tokenizer and the context length, and may raise to spare the user the loading.

    `on_lost_host` hears, on another thread, of a follower that fails before the engine runs. This thread may be busy
    for a long while then, or stuck in a collective.
    """
    if options.node_rank:
        raise InputError("only rank 0 takes requests: start the other hosts with `spectre serve --node-rank`")
    if options.draft_tls_cert and not draft_address:
        raise InputError("draft_tls_cert is for a draft port; a target takes drafter_tls_ca")
    tls = server_credentials(options.draft_tls_cert, options.draft_tls_key)
    tokens = check_links(options, draft_address, api_key)
    checkpoint = open_checkpoint(model, options)
    if not draft_address:  # A drafter's steps are for its targets, and a head would only slow them.
        options = with_own_head(options, checkpoint)
    tokenizer = Tokenizer(checkpoint)
    grammars = Grammars(tokenizer, checkpoint)
    drafters = DrafterLinks(options, tokenizer.fingerprint, tokens.for_drafters)
    followers = loop = draft_server = None

    def stop_drafting() -> None:
        if draft_server:
            draft_server.close()

    with contextlib.ExitStack() as stack, explaining_out_of_memory(), without_jax_cache():
        # Take the devices.
        if options.nnodes > 1:
            followers = hosts = multihost.open_to_followers(checkpoint, options, tokens.for_hosts)
            stack.push(lambda _, error, __: hosts.close(error or (loop.failure if loop else None)))
            followers.wait_until_joined()
            multihost.join_jax(options)
            followers.on_failure(on_lost_host)
        local, in_process = start_devices(options, checkpoint, tokenizer, followers)

        # Choose the kernels and the sizes.
        plan = _estimate(checkpoint, local, options, drafts=draft_address is not None, serves=serves)
        links = drafters.connect(stack) if options.speculation.enabled else []
        heartbeat = logs.heartbeat(lambda: "checking the kernels and sizing the KV pool")  # minutes, on a GPU
        with heartbeat if progress else contextlib.nullcontext():
            plan = _measure(checkpoint, local, options, plan)
        config = plan.scheduler_config
        precheck(tokenizer, config.context_length)
        if in_process:  # It starts after the kernels are timed, since it may share their card.
            drafters.process = DrafterProcess(in_process.checkpoint, options, in_process.variables)
            stack.callback(drafters.process.close)

        # Load, compile and warm up, on every host.
        if followers:
            followers.send_worker_config(write_worker_config(plan))
            followers.check_weights(multihost.weights_fingerprint(checkpoint, local))
        worker = start_worker(checkpoint, local, plan, progress=progress)
        runner = ModelRunner(worker, followers.announce) if followers else ModelRunner(worker)
        if followers:
            followers.wait_until_ready()
        runner.warm_up()
        if drafters.process:
            logger.info("waiting for the drafter to warm up")
            links = drafters.connect(stack)

        # Start to serve.
        policy = ModePolicy(Overrides.of(options), config)
        speculator = drafters.speculator(links, policy, config) if options.speculation.enabled else None
        if speculator:
            _seed_times(policy, runner)  # This comes last, when a drafter of ours no longer competes for cores.
        turn_token = tokenizer.token_id(_TURN_START)
        engine = Engine(runner, speculator, time.monotonic, options, turn_token, kv_share(worker.model))
        loop = EngineLoop(engine, options.watchdog_timeout)
        updater = WeightUpdater(loop, checkpoint, options, followers)
        dispatcher = Dispatcher(loop, grammars, stop_drafting, updater)
        stack.callback(dispatcher.close)
        stack.callback(loop.close)
        if followers:
            followers.on_failure(loop.abandon)
        if draft_address:
            terms = (tokenizer.fingerprint, config.context_length)
            draft_server = DraftServer(loop, *terms, draft_address, token=tokens.for_targets, tls=tls)
            stack.callback(draft_server.close)

        runtime, local_model = worker.model.runtime, worker.programs.context.drafter
        if options.mem_fraction_static is None:  # `/get_server_info` promises a number.
            options = dataclasses.replace(options, mem_fraction_static=static_share(worker.model, local_model, config))
        logger.info(
            "%s is ready on %d %s device(s): %s, attention by %s, a context of %d tokens, KV for %d",
            *(model, runtime.mesh.size, runtime.platform, describe_weights(runtime), describe(runtime.attention)),
            *(config.context_length, config.num_pages * config.page_size),
        )
        if config.is_hybrid:
            logger.info("recurrent states: %d running requests, %d snapshots", config.max_running, config.snapshots)
        return RunningEngine(
            options=options,
            checkpoint=checkpoint,
            tokenizer=tokenizer,
            grammars=grammars,
            hardware=Hardware(runtime.mesh.devices.flat[0].device_kind, runtime.mesh.size, runtime.dtype.name),
            scheduler_config=config,
            model=worker.model,
            local_model=local_model,
            drafters=drafters,
            policy=policy,
            loop=loop,
            dispatcher=dispatcher,
            client=dispatcher.connect_in_process(),
            draft_port=draft_server.port if draft_server else None,
            stop_drafting=stop_drafting,
            close=stack.pop_all().close,
        )


def _estimate(
    target: Checkpoint, draft: DraftCheckpoint | None, options: EngineOptions, *, drafts: bool, serves: bool
) -> WorkerConfig:
    """Sizes the engine without compiling anything, and refuses a model that can't fit."""
    portable = runtime_config_for(options, make_mesh(options.tp_size))
    runtime = with_cpu_kernels(target, options, portable)
    local_runtime = None
    if draft:
        local_runtime = with_draft_layout(
            with_cpu_kernels(draft, options, portable),
            draft.config,
            Decoder(target.config, runtime),
            options,
            bytes_per_second=BYTES_PER_SECOND.get(portable.mesh.devices.flat[0].device_kind),
            hosts=options.nnodes,
        )
    model, local = abstract_models(target, draft, runtime, local_runtime)
    sizes = choose_scheduler_config(model, options, drafts=drafts, local=local)
    return WorkerConfig(runtime, dataclasses.replace(sizes, serves=serves), local_runtime)


def _measure(
    target: Checkpoint, draft: DraftCheckpoint | None, options: EngineOptions, estimated: WorkerConfig
) -> WorkerConfig:
    """Picks the kernels that pass their check, and then sizes the pool by the compiler's figures."""
    runtime, local_runtime = choose_kernels(target.config, options, estimated.runtime), estimated.local_runtime
    sizes = estimated.scheduler_config
    if not sizes.serves:
        runtime = choose_rounding(target.config, options, runtime, autotune)
    if draft and local_runtime:
        as_long = dataclasses.replace(options, context_length=sizes.context_length)
        drafter = build_local(draft.config, target.config, local_runtime).as_model
        local_runtime = choose_rounding(
            drafter, options, choose_kernels(draft.config, as_long, local_runtime), autotune
        )
    model, local = abstract_models(target, draft, runtime, local_runtime)
    if any(each and (each.int8_layers or each.int8_output) for each in (runtime, local_runtime)):
        resized = choose_scheduler_config(model, options, drafts=sizes.drafts, local=local)
        sizes = dataclasses.replace(resized, serves=sizes.serves)
    sizes = fit_pool_to_steps(model, options, sizes, local)
    if sizes.context_length < (wanted := options.context_length or model.config.max_positions):
        logger.warning(
            "the KV pool holds %d tokens, so that is the context length, not %d", sizes.context_length, wanted
        )
    return WorkerConfig(runtime, sizes, local_runtime)


def _seed_times(policy: ModePolicy, runner: ModelRunner) -> None:
    for bucket, seconds in runner.time_passes().items():
        policy.target_steps.seed(seconds, bucket)
    if policy.local:
        for requests, seconds in runner.time_local_passes().items():
            policy.local.passes.seed(seconds, requests)
