"""The device's end of a step. Every host has one, and all make the same calls in the same order."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spectre_jax.core.batch import Call, SchedulerConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.runtime.compiler import cache_shape, compile_programs


class ModelWorker:
    """Owns the weights, the KV tensors and the compiled programs."""

    def __init__(self, model: Decoder, config: SchedulerConfig, *, progress: bool = False) -> None:
        self.scheduler_config = config
        self.programs = compile_programs(model, config, progress=progress)
        self._weights = jax.tree.leaves(model)
        like = cache_shape(model, config)
        self._caches = [jnp.zeros(like.shape, like.dtype, device=like.sharding) for _ in model.blocks]
        self._hidden: Any = None
        self._logits: Any = None
        self._result: Any = None
        jax.block_until_ready(self._caches)

    def call(self, call: Call) -> None:
        """Queues a program without waiting. Hidden states and logits pass from one call to the next."""
        program = self.programs[call.program, call.bucket]
        match call.program:
            case "forward":
                self._hidden, self._caches = program(self._weights, self._caches, call.buffer)
            case "logits":
                self._logits = program(self._weights, self._hidden)
            case "edit" | "mask":
                self._logits = program(self._logits, call.buffer)
            case "verify" | "guess":
                self._result = program(self._logits, call.buffer)
            case "logprobs":
                self._result = program(self._logits, self._result)
            case "draft":
                self._result, self._caches = program(self._weights, self._caches, call.buffer)
            case "compact":
                self._caches = program(self._caches, call.buffer)

    def wait(self) -> None:
        jax.block_until_ready(self._caches[-1])

    def result(self) -> np.ndarray:
        """Of the last `verify`, `guess`, `logprobs` or `draft`."""
        return np.asarray(self._result)
