import dataclasses

from kernels_pallas.grouped_matmul.backend import gpu_candidates
from kernels_pallas.tree_attention.api import Backend
from spectre_jax.config.options import EngineOptions
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.families import parse_config
from spectre_jax.parallel.mesh import make_mesh
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.runner.sizing import choose_scheduler_config
from spectre_jax.runner.worker_start import WorkerConfig, read_worker_config, write_worker_config
from tests.support.configs import QWEN3_06B
from tests.support.gpu import CARDS


def test_a_follower_gets_the_leaders_gpu_kernels():
    portable = runtime_config_for(EngineOptions(), make_mesh(2), "gpu")
    sizes = choose_scheduler_config(Decoder(parse_config(QWEN3_06B), portable), EngineOptions(), 80e9)
    kernels = dict(attention=Backend("gpu", card=CARDS["tcgen05"]), matmul=gpu_candidates(10.0, 148, rounds=True)[-1])
    config = WorkerConfig(dataclasses.replace(portable, **kernels), sizes, portable)
    assert read_worker_config(write_worker_config(config)) == config
