"""JAX's own compilation cache, which holds our kernel trials and a few small programs."""

import contextlib
import logging
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

logger = logging.getLogger(__name__)

_DAMAGED = re.compile(r"Error reading persistent compilation cache entry for '(\w+)'")


@contextlib.contextmanager
def repairing_jax_cache() -> Iterator[None]:
    """JAX only warns of a damaged entry, and never overwrites one. Once that is removed, it stores a new one."""
    show = warnings.showwarning

    def repair(message: Warning | str, *where: Any) -> None:
        damaged, folder = _DAMAGED.match(str(message)), jax.config.values["jax_compilation_cache_dir"]
        if not damaged or "://" in folder:
            return show(message, *where)
        logger.warning("%s in %s is damaged, and will be compiled again", damaged[1], folder)
        for entry in Path(folder).glob(f"{damaged[1]}-*-cache"):  # The warning names the function, not the file.
            with contextlib.suppress(OSError):
                entry.unlink()

    warnings.showwarning = repair  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = show
