"""A CPU's compiler lacks the TPU's options, and so stands for a libtpu that has dropped them."""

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
