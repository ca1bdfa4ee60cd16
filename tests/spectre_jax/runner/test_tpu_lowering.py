"""Every program lowers for a TPU. That needs no libtpu, and so shows less than tests/compilers does."""

import dataclasses

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from spectre_jax.config.model import is_head
from spectre_jax.config.options import EngineOptions
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.head_config import parse_head_config
from spectre_jax.models.drafters.loading import build_local, layers_of
from spectre_jax.models.families import parse_config
from spectre_jax.parallel.mesh import abstract_mesh
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.runner.programs.program_set import ProgramSet
from spectre_jax.runner.sizing import choose_scheduler_config
from spectre_jax.tools.preflight.rehearsal import local_keys, with_first_kernels
from tests.support.configs import EAGLE3_HEAD, QWEN3_06B, QWEN3_32B, QWEN3_235B, dflash2_head, dflash_head, dspark_head
from tests.support.kernel_cases import SMEM_BYTES, equations, scalar_bytes

pytestmark = pytest.mark.slow

OPTIONS = EngineOptions(drafter="any:1")
TARGET = QWEN3_32B | {"num_hidden_layers": 4}
DRAFTERS = {
    "draft model": QWEN3_06B | {"num_hidden_layers": 1},
    "EAGLE-3": EAGLE3_HEAD,
    "DFlash": dflash_head(TARGET, num_layers=1),
    "DFlash2": dflash2_head(TARGET, num_layers=1),
    "DSpark": dspark_head(TARGET, num_layers=1),
}


def tpu_mesh():
    axes, device = abstract_mesh(8), AbstractDevice("TPU v6 lite", 1, "tpu")
    return AbstractMesh(axes.axis_sizes, axes.axis_names, axes.axis_types, abstract_device=device)


def on_tpu(config):
    return with_first_kernels(config, OPTIONS, runtime_config_for(OPTIONS, tpu_mesh(), "tpu"))


def lowered(lowering):
    with jax.sharding.use_abstract_mesh(tpu_mesh()):
        return lowering.trace().lower(lowering_platforms=("tpu",)).as_text()


def attends(text):
    return "tpu_custom_call" in text and "tree_attention_tpu" in text


@pytest.mark.parametrize(("config", "drafts"), [(QWEN3_32B, True), (QWEN3_235B, False)], ids=["drafter", "MoE target"])
def test_programs_lower_with_the_tpu_kernels(config, drafts):
    config = parse_config(config | {"num_hidden_layers": 1})
    model = Decoder(config, on_tpu(config))
    programs = ProgramSet(model, choose_scheduler_config(model, OPTIONS, 32e9, drafts=drafts))

    for (name, _), lowering in programs.largest().items():
        text, runs_layers = lowered(lowering), name.startswith(("forward", "layers_"))
        assert attends(text) == runs_layers, name
        assert ("grouped_matmul_tpu" in text) == (runs_layers and bool(config.mixture)), name


@pytest.mark.parametrize("raw", DRAFTERS.values(), ids=DRAFTERS)
def test_local_programs_lower_with_the_tpu_kernels(raw):
    config = parse_config(TARGET)
    draft = parse_head_config(raw) if is_head(raw) else parse_config(raw)
    model, local = Decoder(config, on_tpu(config)), build_local(draft, config, on_tpu(layers_of(draft)))
    sizes = choose_scheduler_config(model, OPTIONS, 32e9, local=local)
    programs = ProgramSet(model, sizes, local)
    lowerings, keys = programs.lowerings, local_keys(programs)

    assert attends(lowered(lowerings[keys["local_draft"]])) == is_head(raw)  # A model has read its root already.
    assert sizes.local.drafts_in_one_pass or attends(lowered(lowerings[keys["local_deepen"]]))
    # A head's context needs only keys and values.
    assert attends(lowered(lowerings[keys["local_extend"]])) != is_head(raw)


@pytest.mark.parametrize(
    ("context", "options"),
    [
        (40_960, {}),
        (262_144, {}),
        (262_144, dict(max_running_requests=1024, speculative_num_draft_tokens=8, kv_cache_dtype="fp8_e4m3")),
        (1_048_576, dict(page_size=16, chunked_prefill_size=32_768)),
        (1_048_576, dict(max_running_requests=1, page_size=256)),
    ],
    ids=str,
)
def test_kernels_take_at_most_half_of_scalar_memory_and_write_kv_without_a_scatter(context, options):
    config = parse_config(QWEN3_235B | {"num_hidden_layers": 1, "max_position_embeddings": context})
    options = dataclasses.replace(OPTIONS, **options)
    model = Decoder(config, with_first_kernels(config, options, runtime_config_for(options, tpu_mesh(), "tpu")))
    sizes = choose_scheduler_config(model, options, 100e9, drafts=True)
    assert sizes.context_length == context
    pool_values = sizes.num_pages * sizes.page_size * 2 * config.head_dim

    names = set()
    for key, lowering in ProgramSet(model, sizes).largest().items():
        if not key[0].startswith(("forward", "layers_", "compact")):
            continue
        with jax.sharding.use_abstract_mesh(tpu_mesh()):
            traced = lowering.trace()
        for equation in equations(traced.jaxpr.jaxpr):
            if equation.primitive.name == "pallas_call":
                names.add(equation.params["name"])
                assert 0 < scalar_bytes(equation) <= SMEM_BYTES // 2, (key, equation.params["name"])
            elif equation.primitive.name.startswith("scatter"):
                assert equation.outvars[0].aval.size < pool_values, key
    assert names == {"tree_attention_tpu", "write_kv_tpu", "grouped_matmul_tpu"}
