import contextlib
import gc
import os
import signal
import sys
from pathlib import Path
from unittest import mock

# Set before JAX loads, and inherited by the servers that tests start.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8", TPU_SKIP_MDS_QUERY="1")
# An interpreted warpgroup holds one of XLA's threads while it waits at a barrier for another, which needs one too.
# So does each of the 8 devices as it waits for its turn. Python 3.11 has no JAX that interprets them.
os.environ.setdefault("PJRT_NPROC", str(max(12 if sys.version_info >= (3, 12) else 4, os.cpu_count() or 1)))
# On a busy machine, torch's threads spin while they wait for each other, for many times as long as they work.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Otherwise every subprocess would compile our source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import pytest

from tests.support.compiling import LoadedPrograms, optimize_machine_code, use_quick_code_generator
from tests.support.gpu import one_device_at_a_time, runs_gpu_kernels, use_gpu, with_ampere_modelled

# Fixtures import what they need, so that the kernel and compiler tests run in environments without torch.

# These start first, slowest first, so that the workers end together.
SLOWEST_FILES = [
    "test_real_models.py",
    "test_commands.py",
    "test_hybrids.py",
    "test_hosts.py",
    "test_heads.py",
    "test_benchmarks.py",
    "test_tree_attention.py",
    "test_overflow.py",
    "test_serve_processes.py",
    "test_fused_kernels.py",
    "test_speculation.py",
    "test_shared_drafter.py",
    "test_drafter_faults.py",
    "test_bench.py",
    "test_modes.py",
    "test_trees.py",
    "test_tensor_parallelism.py",
    "test_record.py",
    "test_protocol.py",
]


def pytest_addoption(parser):
    parser.addoption("--require-hub", action="store_true", help="fail, not skip, if real weights can't be had")
    parser.addoption("--full-compile", action="store_true", help="compile every program as a user's server does")
    parser.addoption("--exhaustive", action="store_true", help="also run the cases that take too long for CI")
    parser.addoption("--gpu", action="store_true", help="run tests/gpu and tests/kernels_pallas on an NVIDIA GPU")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the files that have the most tests.
    # A shell's background job ignores SIGINT, and so would the servers that tests start.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.getoption("--gpu"):
        config.option.full_compile = True
        use_gpu()
    if not config.getoption("--full-compile"):
        use_quick_code_generator()


def pytest_collection_modifyitems(config, items):
    for item in () if config.getoption("--exhaustive") else items:
        if item.get_closest_marker("exhaustive"):
            item.add_marker(pytest.mark.skip("it needs --exhaustive"))
    ranks = {name: rank for rank, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks all of torch, transformers and JAX.
    gc.set_threshold(50_000)  # Tracing makes millions of short-lived objects.


@pytest.hookimpl(tryfirst=True)  # before any fixture compiles
def pytest_runtest_setup(item):
    is_marked = any(mark.name in ("optimized", "real_weights") for mark in item.iter_markers())
    optimize_machine_code(is_marked or item.config.getoption("--full-compile"))


@pytest.fixture(scope="session", autouse=True)
def _compile_cache(pytestconfig, tmp_path_factory):
    """Keeps compiled programs between runs. JAX compiles again if it meets an entry that is still being written."""
    import jax

    folder = os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(pytestconfig.rootpath / ".pytest_cache" / "compiled")
    os.environ.update(JAX_COMPILATION_CACHE_DIR=folder, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    # Kernel choices stay with each worker. The hub's downloads stay where they are.
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(home / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="session", autouse=True)
def _loaded_programs():
    """Engines of one shape share their programs, except after `jax.clear_caches` in the same test."""
    import jax

    clear_jax_caches = jax.clear_caches
    with pytest.MonkeyPatch.context() as patch:
        programs = LoadedPrograms(patch)

        def clear_caches():
            programs.forget()
            clear_jax_caches()

        patch.setattr(jax, "clear_caches", clear_caches)
        yield programs


@pytest.fixture(autouse=True)
def _patched_code_is_compiled_afresh(request, _loaded_programs):
    if "monkeypatch" in request.fixturenames:
        _loaded_programs.forget()
    yield
    _loaded_programs.remember()


@pytest.fixture(autouse=True)
def _gpu_kernels(request):
    """With the marker, an engine that asks for Pallas gets the kernels of a GPU, by default an H100's."""
    marker = request.node.get_closest_marker("gpu_kernel")
    if not marker or request.config.getoption("--gpu"):
        yield
        return
    if not runs_gpu_kernels():
        pytest.skip("Mosaic GPU's interpreter runs the kernels from jax 0.12.1")
    from spectre_jax.platform import autotuning

    gpu = autotuning.Gpu(marker.kwargs.get("capability", 9.0), cores=2)  # Few, since programs run one by one.
    with one_device_at_a_time(), with_ampere_modelled(), mock.patch.object(autotuning, "gpu_of", return_value=gpu):
        yield


@pytest.fixture(scope="session")
def target_model(tmp_path_factory):
    from tests.support.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft_model(tmp_path_factory):
    """The target with its weights disturbed, so that it agrees often but not always."""
    from tests.support.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("drafter"), noise=0.04)


@pytest.fixture(scope="session")
def moe_model(tmp_path_factory):
    """Like the real ones, it has 4 KV heads: fewer than 8 devices."""
    from tests.support.checkpoints import MOE, write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("moe"), **MOE, num_attention_heads=8, num_key_value_heads=4)


@pytest.fixture(scope="session")
def plain(target_model):
    """An engine with no drafter, for the others to be compared with."""
    from tests.support.engines import deploy

    with contextlib.closing(deploy(target_model, warm=True)) as deployment:
        yield deployment
