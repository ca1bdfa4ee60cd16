"""The output of `spectre generate --input`, from which an interrupted run resumes."""

import codecs
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from spectre_jax.core.errors import InputError

Row = dict[str, Any]
_ROW_START = b'{"index": '


class AnswerFile:
    """A file of JSON rows. Each is appended as it finishes, and they are sorted once all are there."""

    def __init__(self, path: Path, prompts: Sequence[object], settings: object, older_settings: object = None) -> None:
        """Rows carry a hash of `settings`, all that they depend on beside the prompts, so that two runs can't mix.

        `older_settings` is the part of it that the first release hashed.
        """
        self.done: dict[int, bytes] = {}  # the lines, by index
        self._path, self._prompts = path, prompts
        self.has_older_rows = False
        self.has_rows_without_fingerprint = False
        self.fingerprints: dict[str, str] = {}  # the first line that each checkpoint answered, by fingerprint
        self._fingerprint: str | None = None
        self._settings = _hash(settings)
        self._older_settings = _hash(settings if older_settings is None else older_settings)

    def __enter__(self) -> Self:
        if self._path.exists() and not self._path.is_file():
            raise InputError(f"{self._path} is not a regular file; without --output, rows go to standard output")
        try:
            self._file = self._path.open("a+b", buffering=0)
        except OSError as error:
            raise InputError(f"cannot create {self._path}: {error.strerror}") from error
        try:
            self._lock()
            self._read()
        except InputError:
            self._file.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            if not self.done:
                self._path.unlink()
            elif len(self.done) == len(self._prompts) and list(self.done) != sorted(self.done):
                self._sort()

    def use_checkpoint(self, fingerprint: str) -> None:
        """Marks the rows to come with this fingerprint. Raises InputError if an earlier row has another."""
        for other, place in self.fingerprints.items():
            if other != fingerprint:
                raise InputError(f"{place} is from other weights or model files; give --output a new file")
        self._fingerprint = fingerprint

    def append(self, row: Row) -> None:
        origin = {"settings": self._settings, "fingerprint": self._fingerprint}
        line = json.dumps(row | origin, ensure_ascii=False).encode() + b"\n"
        try:
            rest = line
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise InputError(f"cannot write {self._path}: {error.strerror}; run again to resume") from error
        self.done[row["index"]] = line

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"another run is writing {self._path}") from error
        except OSError:  # Some network file systems have no locks.
            pass

    def _read(self) -> None:
        """Reads the finished rows, and cuts off a half-written one. A file with any foreign line is left as it is."""
        self._file.seek(0)
        data = self._file.read()
        *lines, last = data.removeprefix(codecs.BOM_UTF8).split(b"\n")
        torn = _parse(last) is None and _ROW_START.startswith(last[: len(_ROW_START)])
        for number, line in enumerate(lines if torn else [*lines, last], start=1):
            if line.strip():
                self.done[self._index(_parse(line), f"{self._path}, line {number}")] = line + b"\n"
        if torn:
            self._file.truncate(len(data) - len(last))
        else:
            self._file.write(b"\n")

    def _index(self, row: Any, place: str) -> int:
        match row:
            case {"index": int(index), "prompt": prompt, "settings": settings, "output_ids": list()}:
                if index in self.done or not 0 <= index < len(self._prompts) or prompt != self._prompts[index]:
                    raise InputError(f"{place} answers another input; give --output a new file")
                if settings not in (self._settings, self._older_settings):
                    raise InputError(f"{place} is from another model or other settings; give --output a new file")
                self.has_older_rows |= settings != self._settings
                if fingerprint := row.get("fingerprint"):
                    self.fingerprints.setdefault(str(fingerprint), place)
                else:
                    self.has_rows_without_fingerprint = True
                return index
        raise InputError(f"{place} is not an answer of `spectre generate`; give --output a new file")

    def _sort(self) -> None:
        path = self._path.resolve()
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as file:
            file.writelines(line for _, line in sorted(self.done.items()))
            file.flush()
            os.fsync(file.fileno())
        shutil.copymode(path, file.name)
        os.replace(file.name, path)


def _hash(settings: object) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()[:12]


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
