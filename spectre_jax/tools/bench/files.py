"""Files that the tools write and read back."""

import contextlib
import datetime
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO, TypeVar

import pydantic

from spectre_jax.core.errors import InputError
from spectre_jax.weights.text_files import read_text

Model = TypeVar("Model", bound=pydantic.BaseModel)


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[TextIO]:
    """Creates a file that must not exist yet. If it ends up empty it is removed, so that a retry can create it."""
    try:
        file = path.open("x", encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"cannot create {path}: {error.strerror}") from error
    try:
        with file:
            yield file
    finally:
        if not path.stat().st_size:
            path.unlink()


def now() -> str:
    """Returns the date and time, as a report or a recording shows them."""
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC")


def read_model(path: Path, model: type[Model], what: str) -> Model:
    try:
        return model.model_validate_json(read_text(path))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        complaint = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
        raise InputError(f"{path} is not {what} that this version can read: {complaint}") from error
