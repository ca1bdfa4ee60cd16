"""Takes a running engine to new weights, on every host."""

import functools
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future

from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.engine.ipc.messages import UpdateWeights
from spectre_jax.engine.loop import EngineLoop
from spectre_jax.models.drafters.mtp_weights import new_head
from spectre_jax.transport.follower_links import FollowerLinks
from spectre_jax.weights.checkpoint import Checkpoint
from spectre_jax.weights.staging import StagedWeights, WeightSource, stage_weights

logger = logging.getLogger(__name__)

MAX_VERSION_LENGTH = 256


class WeightUpdater:
    """Reads new weights and has the engine swap them in. It runs one update at a time, off the engine's thread."""

    def __init__(
        self, loop: EngineLoop, served: Checkpoint, options: EngineOptions, followers: FollowerLinks | None
    ) -> None:
        self._loop = loop
        self._worker = loop.engine.runner.worker
        self._served = served
        self._options = options
        self._followers = followers
        self._updates = 0

    def update(self, command: UpdateWeights, cancelled: Future[None]) -> str:
        """Returns the version once it serves. After an error, or once `cancelled` is done, the old weights serve on."""

        def check_wanted() -> None:
            if self._loop.error or cancelled.done():
                raise SpectreError(str(self._loop.error or "the update was cancelled"))

        def stage(source: WeightSource) -> StagedWeights:
            head = functools.partial(new_head, self._worker.programs.context.drafter)
            return stage_weights(self._worker.model, self._served, self._options, source, check_wanted, head)

        source, version = command.source, command.version
        if version is None:
            version = str(self._updates + 1)
        if not (isinstance(version, str) and 0 < len(version) <= MAX_VERSION_LENGTH and version.isprintable()):
            raise InputError(f"a weight version is a string of 1 to {MAX_VERSION_LENGTH} printable characters")
        start = time.monotonic()
        check_wanted()
        self._worker.staged = _stage_everywhere(stage, source, self._followers) if self._followers else stage(source)
        read = time.monotonic()
        if not self._loop.swap_weights(version, cancelled, abort_all=command.abort_all).result():
            if not self._loop.error:
                logger.info("the update to version %s was cancelled", version)
                self._worker.staged = None
                if self._followers:
                    self._followers.drop_weights()
            check_wanted()
        self._updates = max(self._updates + 1, int(version) if version.isdecimal() else 0)  # No version repeats.
        logger.info(
            "serving the weights of version %s: %.1f s to read them, and %.1f s to finish requests and swap",
            *(version, read - start, time.monotonic() - read),
        )
        return version


def _stage_everywhere(
    stage: Callable[[WeightSource], StagedWeights], source: WeightSource, followers: FollowerLinks
) -> StagedWeights:
    if not isinstance(source, str):
        raise InputError("on several hosts, weights come from a folder or a hub id that every host can read")
    if not (source and source.isprintable()):  # Such a name could not be sent to the others.
        raise InputError(f"model {source!r} is not a folder")
    followers.stage_weights(source)
    try:
        staged = stage(source)
        followers.check_weights(staged.fingerprint)
    except Exception:
        followers.drop_weights()
        raise
    return staged
