"""The device's end of a step. Every host has one, and all make the same calls in the same order."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernels_pallas.cpu.zeros import lazy_zeros
from spectre_jax.compile.compiler import Key, compile_programs
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import Call
from spectre_jax.core.params import MAX_LISTED_LOGPROBS
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.loading import LocalModel, feature_layers
from spectre_jax.parallel.mesh import sharding
from spectre_jax.runner.device_state import state_spec
from spectre_jax.runner.draft_selection import no_drafts
from spectre_jax.runner.layer_runs import ForwardInRuns, layers_per_move
from spectre_jax.runner.local_extend import local_state_spec
from spectre_jax.weights.staging import StagedWeights

_MOST_SENT_ELEMENTS = 1 << 20


class ModelWorker:
    """Owns the weights, the device state and the compiled programs."""

    def __init__(
        self,
        model: Decoder,
        config: SchedulerConfig,
        local: LocalModel | None = None,
        *,
        progress: bool = False,
        programs: dict[Key, Any] | None = None,
    ) -> None:
        """It compiles the `programs` unless they are given."""
        self.scheduler_config = config
        self.programs = programs or compile_programs(model, config, local, progress=progress)
        self.model = model
        self.staged: StagedWeights | None = None  # what the call `swap_weights` installs
        self._local_model = local
        self._layers_per_move = layers_per_move(model)
        self._flatten_weights()
        spec = (*state_spec(model, config), None if local is None else local_state_spec(local, config))
        zeros = jax.tree.map(functools.partial(_zeros, lazily=model.runtime.packs), spec)
        self._requests, self._penalties, self._caches, self._local = jax.block_until_ready(zeros)
        self._everywhere = sharding(model.runtime.mesh)
        self._no_drafts = jax.jit(functools.partial(no_drafts, config.max_running), out_shardings=self._everywhere)()
        self._list_tokens(np.zeros(config.max_running * MAX_LISTED_LOGPROBS, np.int32))
        # These pass from one call of a step to the next.
        self._drafts = self._no_drafts
        self._inputs: Any = None
        self._rows: Any = None
        self._hidden: Any = None
        self._last_first: Any = None
        self._features: Any = None
        self._logits: Any = None
        self._result: Any = None
        self._moves: Any = None

    def call(self, call: Call) -> Any:
        """Queues a program without waiting. Returns the array that the host may want to read or wait for, if any.

        `forward`, `logprobs` and `compact` take their input from the device unless the call brings one.
        """
        if call.program == "list_tokens":
            return self._list_tokens(call.buffer)
        if call.program == "swap_weights":
            return self._swap_weights()
        program, buffer = self._program(call.program, call.bucket), call.buffer
        match call.program:
            case "update":
                self._requests = program(self._requests, buffer)
            case "load_penalties":
                self._penalties = program(self._penalties, buffer)
            case "select":
                self._drafts = program(self._requests, buffer)
            case "local_draft":
                drafts = self._drafts
                self._drafts, self._local = program(self._both_weights, self._local, self._requests, drafts, buffer)
                return self._drafts.counts
            case "local_extend":
                step = () if self._features is None else ((self._features, self._inputs, self._rows),)
                self._local = program(self._both_weights, self._local, self._requests, *step, buffer)
            case "prepare":
                self._inputs, self._rows = program(self._requests, self._drafts, buffer)
                self._drafts = self._no_drafts
                return self._rows
            case "forward" | "brief_forward":
                inputs = buffer if buffer.size else self._inputs
                self._last_first = None  # There is no room for it beside a large pass.
                hidden, self._features, self._caches = program(self._weights, self._caches, inputs)
                self._hidden, self._last_first = hidden
                return self._hidden
            case "pick":
                self._hidden = program(self._last_first, buffer)
            case "logits":
                self._logits = program(self._weights, self._hidden)
            case "penalize":
                self._logits, self._penalties = program(self._logits, self._penalties, self._requests, self._rows)
            case "mask":
                self._logits = program(self._logits, buffer)
            case "sample":
                self._requests, self._result, self._moves = program(self._logits, self._requests, self._rows)
                return self._result
            case "logprobs":
                result = buffer.reshape(-1, call.bucket) if buffer.size else self._result
                return program(self._logits, self._requests, result, self._listed)
            case "compact":
                moves, count = buffer if buffer.size else self._moves, self._layers_per_move
                for start in range(0, len(self._caches), count):
                    self._caches[start : start + count] = program(self._caches[start : start + count], moves)
            case "local_compact":
                self._local = self._local._replace(caches=program(self._local.caches, buffer))
            case "guess":
                return program(self._logits, buffer)
            case "draft":
                drafted, self._caches = program(self._weights, self._caches, buffer)
                return drafted
        return None

    def wait(self) -> None:
        """For every call so far. A device's error shows only to one who waits."""
        state = (self._requests, self._penalties, self._caches, self._local)
        jax.block_until_ready((state, self._drafts, self._hidden, self._logits))

    def _flatten_weights(self) -> None:
        self._weights = jax.tree.leaves(self.model)
        self._both_weights = jax.tree.leaves((self.model, self._local_model))
        self._in_runs = ForwardInRuns(self.model, self.programs, feature_layers(self._local_model))

    def _swap_weights(self) -> None:
        assert self.staged
        self.wait()
        self.staged.install()
        self.staged = None
        self._flatten_weights()

    def _list_tokens(self, buffer: np.ndarray) -> None:
        """Takes every slot's `token_ids_logprob`."""
        table = buffer.reshape(-1, MAX_LISTED_LOGPROBS)
        self._listed = jax.make_array_from_callback(table.shape, self._everywhere, lambda _: table)

    def _program(self, name: str, bucket: int) -> Any:
        if name not in ("forward", "brief_forward"):
            return self.programs[name, bucket]
        whole = self.programs.get(("forward", bucket))
        return whole or functools.partial(self._in_runs, bucket, briefly=name == "brief_forward")


def _zeros(like: jax.ShapeDtypeStruct, *, lazily: bool) -> jax.Array:
    """Sending a small array takes less time than compiling the program that would fill it."""
    if like.size > _MOST_SENT_ELEMENTS:
        if lazily and like.dtype == jnp.float32:
            return lazy_zeros(like.shape, like.sharding)
        return jnp.zeros(like.shape, like.dtype, device=like.sharding)
    shard = like.sharding.shard_shape(like.shape)
    return jax.make_array_from_callback(like.shape, like.sharding, lambda _: np.zeros(shard, like.dtype))
