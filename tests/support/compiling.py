"""Compiling takes most of the tests' time. These make it cheap, and do it once."""

import copy
import importlib.metadata
import os

# Each compiled program holds memory maps, of which Linux allows a process only so many.
_MOST_ENGINES = 8


def use_quick_code_generator():
    """Call it before JAX starts. Subprocesses inherit it."""
    # XLA aborts on a flag that it doesn't know, and a later release may drop its older, quicker emitters.
    if not importlib.metadata.version("jaxlib").startswith("0.10."):
        return
    flags = ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_parallel_codegen_split_count=1"]
    given = os.environ.get("XLA_FLAGS", "").split()
    os.environ["XLA_FLAGS"] = " ".join([flag for flag in flags if flag not in given] + given)


def optimize_machine_code(enabled):
    """Here and in subprocesses. A tiny model gains less from LLVM's passes than they cost."""
    import jax

    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(int(not enabled))
    jax.config.update("jax_disable_most_optimizations", not enabled)


class ProgramCache:
    """Stands in for `compile_programs`. JAX's own cache spares the compiler, but not tracing and lowering."""

    def __init__(self, compile_programs):
        self._compile_programs = compile_programs
        self._programs = {}
        self.enabled = True

    def __call__(self, model, config, local=None, *, progress=False):
        import jax

        if progress or not self.enabled:
            return self._compile_programs(model, config, local, progress=progress)
        # The structure holds the model's config and placement. Weights are arguments, so their values don't count.
        weights, structure = jax.tree.flatten((model, local))
        shapes = tuple((weight.shape, weight.dtype, weight.sharding) for weight in weights)
        key = (structure, shapes, config)
        programs = self._programs.pop(key, None) or self._compile_programs(model, config, local, progress=False)
        self._programs[key] = programs
        if len(self._programs) > _MOST_ENGINES:
            del self._programs[next(iter(self._programs))]  # the least recently used
        return copy.copy(programs)

    def clear(self):
        self._programs.clear()
