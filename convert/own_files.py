"""Tells the files that `spectre convert` wrote in a folder from those that someone has put there since."""

import contextlib
import fnmatch
import re
from collections.abc import Iterator
from pathlib import Path

from spectre_jax.core.errors import InputError
from spectre_jax.weights.converted import MANIFEST, WEIGHTS
from spectre_jax.weights.text_files import read_json

# A manifest that lists no `files` was written with some of these.
_UNLISTED = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja", "LICENSE*"),
)
_PART = rf"{WEIGHTS}/\d{{5}}"
_FOLDERS = re.compile(rf"additional_chat_templates|{WEIGHTS}|{_PART}(/[^/]+)?")
_WEIGHT_FILES = re.compile(
    rf"{_PART}/(_METADATA|_CHECKPOINT_METADATA|_sharding|commit_success\.txt|array_metadatas/process_\d+"
    r"|[^/]+/(\.zarray|\d+(\.\d+)*))"
)


def foreign_files(folder: Path) -> list[Path]:
    return [path for path, is_ours in _entries(folder) if not is_ours]


def remove_own_files(folder: Path) -> None:
    """Removes the folder too, unless it holds something else."""
    # The manifest goes after the files that it lists, so that an interrupted removal can be taken up again.
    own = sorted((path for path, is_ours in _entries(folder) if is_ours), key=lambda path: path.name == MANIFEST)
    for path in (*own, folder):
        with contextlib.suppress(OSError):
            path.rmdir() if path.is_dir() else path.unlink()


def _entries(folder: Path) -> Iterator[tuple[Path, bool]]:
    """Yields each entry and whether we wrote it, with a folder after its contents."""
    try:
        listed = read_json(folder / MANIFEST).get("files")
    except InputError:
        listed = None
    names, patterns = ([MANIFEST, *listed], ()) if isinstance(listed, list) else ([MANIFEST], _UNLISTED)
    for path in sorted(folder.rglob("*"), reverse=True):
        name = path.relative_to(folder).as_posix()
        if path.is_dir():
            is_ours = bool(_FOLDERS.fullmatch(name))
        else:
            matches = any(fnmatch.fnmatchcase(name, each) and name.count("/") == each.count("/") for each in patterns)
            is_ours = name in names or matches or bool(_WEIGHT_FILES.fullmatch(name))
        yield path, is_ours and not path.is_symlink()
