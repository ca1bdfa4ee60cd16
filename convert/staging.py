"""Where a conversion is built, so that its destination appears whole or not at all.

DST.partial/job     what is being converted; locked while that runs
DST.partial/new/    becomes DST, by one rename
DST.partial/old/    the checkpoint that `--overwrite` replaces, from just before that rename

Only files that a conversion wrote are ever removed.
"""

import contextlib
import fcntl
import fnmatch
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from spectre_jax.core.errors import InputError
from spectre_jax.weights.converted import MANIFEST, WEIGHTS
from spectre_jax.weights.text_files import read_json

logger = logging.getLogger(__name__)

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


def check_destination(given: str, *, overwrite: bool) -> Path:
    if not given or re.match(r"\w+://", given):
        raise InputError(f"the destination must be a folder on a mounted disk, not {given!r}")
    destination = Path(given).expanduser().resolve()
    if destination.exists():
        ours = destination.is_dir() and ((destination / MANIFEST).exists() or not any(destination.iterdir()))
        if not ours or destination.is_mount():
            raise InputError(
                f"{given} exists, and --overwrite replaces only a converted checkpoint or an empty folder: "
                "name a new folder"
            )
        if not overwrite:
            raise InputError(f"{given} exists already; --overwrite replaces it")
        _check_only_ours(destination)
    return destination


def _check_only_ours(folder: Path) -> None:
    if foreign := [path for path, is_ours in _entries(folder) if not is_ours]:
        raise InputError(
            f"{folder} holds {foreign[0].relative_to(folder)}, which convert did not write and would be lost with it: "
            "move that away, or name a new folder"
        )


class Staging:
    def __init__(self, destination: Path) -> None:
        self._destination = destination
        self.root = destination.with_name(destination.name + ".partial")
        self.folder = self.root / "new"

    @contextlib.contextmanager
    def claimed(self, job: str) -> Iterator[None]:
        """Locks the staging folder. It keeps what an earlier run of the same `job` left there, and nothing else."""
        marker = self.root / "job"
        if self.root.exists() and not marker.is_file() and (self.root.is_file() or any(self.root.iterdir())):
            raise InputError(f"{self.root} is in the way, and is not from a conversion")
        _check_only_ours(self.root / "old")
        self.root.mkdir(parents=True, exist_ok=True)
        with marker.open("a+", errors="replace") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise InputError(f"another conversion is writing {self._destination}") from error
            file.seek(0)
            if file.read() != job:
                if self.folder.exists():
                    logger.warning("%s is from another source or other options; starting again", self.root)
                    shutil.rmtree(self.folder)
                file.truncate(0)
                file.write(job)
                file.flush()
            self.folder.mkdir(exist_ok=True)
            try:
                yield
            finally:
                if not (self.root / "old").exists() and not any(self.folder.glob("*")):
                    self._remove()  # Published, or with nothing to resume.

    def _remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.folder.rmdir()
        if [path.name for path in self.root.iterdir()] == ["job"]:
            shutil.rmtree(self.root)

    def publish(self, *, overwrite: bool) -> None:
        check_destination(str(self._destination), overwrite=overwrite)  # One may have appeared meanwhile.
        for path in (*self.folder.rglob("*"), self.folder):
            _sync(path)  # Or a power cut could keep the rename and lose the data.
        old = self.root / "old"
        if self._destination.exists():
            _remove_own_files(old)
            self._destination.rename(old)
        self.folder.rename(self._destination)
        _sync(self._destination.parent)
        _remove_own_files(old)
        if old.exists():
            logger.warning("%s keeps what could not be removed, or was added during the conversion", old)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_own_files(folder: Path) -> None:
    """Removes the files that a conversion wrote, and the folder unless it holds something else."""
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
