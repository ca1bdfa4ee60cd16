"""Takes a running engine to new weights, on every host."""

import logging
import time

from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.core.options import EngineOptions
from spectre_jax.engine.loop import EngineLoop
from spectre_jax.transport.leader import Followers
from spectre_jax.weights.checkpoint import Checkpoint
from spectre_jax.weights.staging import StagedWeights, WeightSource, stage_weights

logger = logging.getLogger(__name__)

MAX_VERSION_LENGTH = 256


class WeightUpdater:
    """One update at a time, on any thread but the engine's."""

    def __init__(
        self, loop: EngineLoop, served: Checkpoint, options: EngineOptions, followers: Followers | None
    ) -> None:
        self._loop = loop
        self._worker = loop.engine.runner.worker
        self._served = served
        self._options = options
        self._followers = followers
        self._updates = 0

    def update(self, source: WeightSource, version: str | None) -> str:
        """Returns the version's name, once it serves. If it raises, the old weights still do."""
        if version is None:
            version = str(self._updates + 1)
        if not (isinstance(version, str) and 0 < len(version) <= MAX_VERSION_LENGTH and version.isprintable()):
            raise InputError(f"a weight version is a string of 1 to {MAX_VERSION_LENGTH} printable characters")
        start = time.monotonic()
        self._worker.staged = (
            self._stage_everywhere(source, self._followers) if self._followers else self._stage(source)
        )
        read = time.monotonic()
        if not self._loop.swap_weights(version).result():
            raise SpectreError(str(self._loop.error))
        self._updates = max(self._updates + 1, int(version) if version.isdecimal() else 0)  # No number comes twice.
        logger.info(
            "serving the weights of version %s: %.1f s to read them, and %.1f s to finish requests and swap",
            *(version, read - start, time.monotonic() - read),
        )
        return version

    def _stage(self, source: WeightSource) -> StagedWeights:
        return stage_weights(self._worker.model, self._served, self._options, source, self._check_alive)

    def _stage_everywhere(self, source: WeightSource, followers: Followers) -> StagedWeights:
        if not isinstance(source, str):
            raise InputError("on several hosts, weights come from a folder or a hub id that every host can read")
        if not (source and source.isprintable()):  # Such a name could not be sent to the others.
            raise InputError(f"model {source!r} is not a folder")
        followers.stage_weights(source)
        try:
            staged = self._stage(source)
            followers.check_weights(staged.fingerprint)
        except Exception:
            followers.drop_weights()
            raise
        return staged

    def _check_alive(self) -> None:
        if self._loop.error:
            raise SpectreError(str(self._loop.error))
