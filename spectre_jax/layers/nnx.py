"""The parts of Flax NNX that we use. Import them from here, since Flax alone doesn't load on the newest JAX."""

import jax._src.tree_util


class _PytreeTypes:
    """Flax, up to 0.12.12 at least, asks `in` of a private table that jax 0.12.2 has dropped."""

    def __contains__(self, kind: type) -> bool:
        return jax.tree_util.is_tree_node(kind)


vars(jax._src.tree_util).setdefault("_registry", _PytreeTypes())

from flax.nnx import List, Module, Param, data, iter_graph  # noqa: E402

__all__ = ["List", "Module", "Param", "data", "iter_graph"]
