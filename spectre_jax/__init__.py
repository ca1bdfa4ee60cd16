"""SPECTRE in JAX. The names in `__all__` are the whole Python API; every submodule is internal."""

from typing import TYPE_CHECKING, Any

from spectre_jax.core.completion import Completion
from spectre_jax.core.errors import SpectreError
from spectre_jax.core.params import SamplingParams

if TYPE_CHECKING:
    from spectre_jax._llm import LLM

__all__ = ["LLM", "Completion", "SamplingParams", "SpectreError"]


def __getattr__(name: str) -> Any:
    # Loaded on use, so that `spectre --help` and the scheduler don't import JAX.
    if name == "LLM":
        from spectre_jax._llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
