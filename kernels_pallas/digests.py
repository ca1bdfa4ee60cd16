"""Digests that name the entries of a cache by all that they were made from."""

import functools
import hashlib
from pathlib import Path

KERNELS = Path(__file__).parent
_SOURCE_SUFFIXES = (".py", ".c", ".h")


def digest_of(*parts: object) -> str:
    """Returns 32 hex digits. Each part's `repr` must be complete, and the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def digest_sources(*paths: Path) -> str:
    """Returns a digest of these files, and of the source files under these folders. Raises OSError for a lost path."""
    files: list[Path] = []
    for path in paths:
        files += (
            sorted(each for each in path.rglob("*") if each.suffix in _SOURCE_SUFFIXES) if path.is_dir() else [path]
        )
    return digest_of([(file.name, hashlib.sha256(file.read_bytes()).digest()) for file in files])
