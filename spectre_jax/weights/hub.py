"""Downloads from the Hugging Face hub, or finds what is in its cache."""

import contextlib
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars

from spectre_jax import logs
from spectre_jax.core.errors import InputError, first_line

logger = logging.getLogger(__name__)


def fetch_small_files(repo: str, needed: Sequence[str], wanted: Sequence[str], revision: str | None) -> Path:
    """Downloads the files that match either list of patterns. Offline, the cache may lack those only `wanted`."""
    with _explaining(repo), disable_progress_bars():
        # A mirror's listing can name a later commit than the one whose files it has, so a file says which that is.
        with contextlib.suppress(errors.RemoteEntryNotFoundError):  # A tokenizer's repository has no config.
            revision = Path(huggingface_hub.hf_hub_download(repo, "config.json", revision=revision)).parent.name
        try:
            return _snapshot(repo, [*needed, *wanted], revision)
        except errors.LocalEntryNotFoundError:
            logger.info("the hub is out of reach, so %s comes from the cache", repo)
            return _snapshot(repo, needed, revision, local_files_only=True)


def fetch_weights(repo: str, names: Sequence[str], commit: str) -> None:
    with _explaining(repo), contextlib.ExitStack() as stack:
        if not sys.stderr.isatty():  # On a terminal the hub draws its own bars.
            what = f"downloading the weights of {repo}"
            logger.info(what)
            stack.enter_context(disable_progress_bars())
            stack.enter_context(logs.heartbeat(lambda: what))
        _snapshot(repo, names, commit)


def _snapshot(repo: str, patterns: Sequence[str], revision: str | None, **options: Any) -> Path:
    return Path(huggingface_hub.snapshot_download(repo, allow_patterns=list(patterns), revision=revision, **options))


@contextlib.contextmanager
def _explaining(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise InputError(f"unknown model {repo!r}: it is neither a folder nor a Hugging Face id") from error
    except errors.GatedRepoError as error:
        raise InputError(
            f"cannot get model {repo!r}: it is gated. Accept its terms on its page of the Hugging Face hub, "
            "and set HF_TOKEN to a token of that account"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"cannot get model {repo!r}: it is not a folder, and the Hugging Face hub does not know it. "
            "If it is private, set HF_TOKEN to a token that may read it"
        ) from error
    except Exception as error:  # The hub's client passes on the errors of whichever HTTP library it uses.
        reason = first_line(error)
        raise InputError(
            f"cannot get model {repo!r}: it is not a folder, and the Hugging Face hub did not give it ({reason})"
        ) from error
