"""Another name for `without_jax_cache`."""

from spectre_jax.compile.program_cache import without_jax_cache as repairing_jax_cache

__all__ = ["repairing_jax_cache"]
