"""A CPU's compiler lacks the TPU's options, and so stands for a libtpu that has dropped them."""

import concurrent.futures
from unittest import mock

import jax

from spectre_jax.compile import options
from spectre_jax.config.options import EngineOptions
from spectre_jax.parallel.mesh import make_mesh
from spectre_jax.platform.defaults import runtime_config_for


def test_an_option_that_the_compiler_lacks_is_left_out_with_a_warning(monkeypatch, caplog):
    known = {"xla_cpu_prefer_vector_width": 256}
    monkeypatch.setattr(options, "_ON_TPUS", options._ON_TPUS | known)
    chosen = options.compiler_options(runtime_config_for(EngineOptions(), make_mesh(1), "tpu"), {})
    assert chosen == known
    assert caplog.text.count("refuses the option xla_tpu_") == 2
    assert jax.jit(lambda x: x + 1, compiler_options=chosen)(1) == 2


def test_threads_that_ask_together_make_one_probe(monkeypatch):
    known = {"xla_cpu_prefer_vector_width": 128, "xla_cpu_parallel_codegen_split_count": 1}
    monkeypatch.setattr(options, "_ON_TPUS", known)
    monkeypatch.setattr(options, "_empty_program", probe := mock.Mock(wraps=options._empty_program))
    runtime = runtime_config_for(EngineOptions(), make_mesh(1), "tpu")
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(options.compiler_options, [runtime] * 4, [{}] * 4)) == [known] * 4
    assert probe.call_count == 1
