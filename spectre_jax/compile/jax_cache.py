"""JAX's own compilation cache, which holds our kernel trials and a few small programs."""

import contextlib
import logging
import os
import re
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from kernels_pallas.private_files import is_private, make_private_folder
from spectre_jax.platform.host import cache_folder

logger = logging.getLogger(__name__)

_DAMAGED = re.compile(r"Error reading persistent compilation cache entry for '(\w+)'")
_SETTING = "jax_compilation_cache_dir"
_given_before: dict[str | None, str] = {}  # the user's setting, by the one that we put in its place


def given_cache_folder() -> Path | None:
    """Returns the local folder that JAX's cache was set to, even if the cache has been moved from there."""
    setting = jax.config.values[_SETTING]
    return _local_folder(_given_before.get(setting, setting))


def keep_jax_cache_private() -> None:
    """JAX runs whatever it finds in its cache, so that is moved from a folder in which others could put an entry."""
    given = jax.config.values[_SETTING]
    if (folder := _local_folder(given)) is None or _is_only_ours(folder):
        return
    own = cache_folder() / "compiled"
    instead = str(own) if _is_only_ours(own) else None
    logger.info("%s is not private, so JAX's own cache is %s", folder, f"in {own}" if instead else "off")
    _given_before[instead] = given
    jax.config.update(_SETTING, instead)
    compilation_cache.reset_cache()


def _local_folder(setting: str | None) -> Path | None:
    path = (setting or "").removeprefix("file://")
    return Path(path) if path and "://" not in path else None


def _is_only_ours(folder: Path) -> bool:
    """Tells whether another user can neither have written an entry, nor put another folder in this one's place."""
    try:
        if not folder.exists():
            make_private_folder(folder)
        path = folder.absolute()
        parents = [each.stat() for each in {*path.parents, *path.resolve().parents}]
        links = [each.lstat() for each in (path, *path.parents) if each.is_symlink()]
        entries = [entry.lstat() for entry in folder.glob("*-cache")]
        status = folder.stat()
    except OSError:
        return False
    if any(each.st_uid not in (os.geteuid(), 0) for each in (*parents, *links, *entries)):
        return False
    # Only its owner can rename an entry of a sticky folder, such as /tmp.
    is_fixed = all(is_private(parent) or parent.st_mode & stat.S_ISVTX for parent in parents)
    is_closed = not status.st_mode & (stat.S_IXGRP | stat.S_IXOTH)
    return is_fixed and is_private(status) and (is_closed or all(map(is_private, entries)))


@contextlib.contextmanager
def repairing_jax_cache() -> Iterator[None]:
    """Keeps the cache private, and removes a damaged entry, of which JAX only warns. It then stores a new one."""
    keep_jax_cache_private()
    show = warnings.showwarning

    def repair(message: Warning | str, *where: Any) -> None:
        damaged, folder = _DAMAGED.match(str(message)), jax.config.values[_SETTING]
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


def enable_compile_cache() -> None:
    """Keeps compiled steps across runs, unless JAX's cache is configured already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    keep_jax_cache_private()
