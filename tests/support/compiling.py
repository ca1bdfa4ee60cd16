"""Compiling takes most of the tests' time. These make it cheap, and do it once."""

import collections
import contextlib
import importlib.metadata
import os
import threading

# Each compiled program holds memory maps, of which Linux allows a process only so many.
_MOST_PROGRAMS = 256


def use_quick_code_generator():
    """Chooses XLA's quicker CPU emitters, here and in subprocesses. Call it before JAX starts."""
    # XLA aborts on a flag that it doesn't know, and a later release may drop its older, quicker emitters.
    if not importlib.metadata.version("jaxlib").startswith("0.10."):
        return
    flags = ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_parallel_codegen_split_count=1"]
    given = os.environ.get("XLA_FLAGS", "").split()
    os.environ["XLA_FLAGS"] = " ".join([flag for flag in flags if flag not in given] + given)


def optimize_machine_code(enabled):
    """Turns LLVM's passes on or off, here and in subprocesses. A tiny model gains less from them than they cost."""
    import jax

    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(int(not enabled))
    jax.config.update("jax_disable_most_optimizations", not enabled)


@contextlib.contextmanager
def nothing_compiled():
    """Asserts that no thread traces or compiles anything inside the block."""
    import jax

    events = []

    def listener(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert events == []


class LoadedPrograms:
    """Keeps programs in memory in front of the `ProgramCache`, since loading one takes a while."""

    def __init__(self, patch):
        from spectre_jax.compile import program_cache

        self._programs = collections.OrderedDict()
        self._lock = threading.Lock()
        self._salt = ""
        owner = program_cache.ProgramCache
        load, compile_lowered, digest = owner.load, owner.compile, program_cache.source_digest

        def load_once(cache, name):
            return self._keep(name, self._programs.get(name) or load(cache, name))

        def compile_once(cache, name, *others, **named):
            return self._keep(name, compile_lowered(cache, name, *others, **named))

        patch.setattr(program_cache, "source_digest", lambda *parts: digest(*parts) + self._salt)
        patch.setattr(owner, "load", load_once)
        patch.setattr(owner, "compile", compile_once)

    def forget(self):
        """Until `remember`, programs are traced afresh, and no other test gets them."""
        self._salt = os.urandom(8).hex()

    def remember(self):
        self._salt = ""

    def unload(self):
        """Drops the programs from memory, so that only the files are left, as for a new process."""
        self._programs.clear()

    def _keep(self, name, program):
        with self._lock:
            if program is not None:
                self._programs[name] = program
                self._programs.move_to_end(name)
            if len(self._programs) > _MOST_PROGRAMS:
                self._programs.popitem(last=False)
        return program
