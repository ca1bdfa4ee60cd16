"""The gated delta op against its token-by-token reference. The Pallas kernels run in their interpreters."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from kernels_pallas.gated_delta import reference, xla
from kernels_pallas.gated_delta.api import XLA_DELTA, DeltaKernel, Sizes, check_sizes, make_plan, state_shapes
from kernels_pallas.kernel import Unsupported
from spectre_jax.config.options import EngineOptions
from spectre_jax.models.families import parse_config
from spectre_jax.parallel.mesh import make_mesh
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.platform.kernel_cases.case import Gpu
from spectre_jax.platform.kernel_cases.delta import DeltaSizes, delta_jobs
from spectre_jax.tools.preflight import hlo
from tests.support.configs import QWEN35_27B
from tests.support.delta import EPS, Layer, Run, abstract_step, jitted_op, joined_op, random_steps
from tests.support.gpu import on_gpu
from tests.support.sweeps import slow

ODD = Sizes(key_heads=2, group=3, key_dim=12, value_dim=10, taps=4)
WARP_WIDE = Sizes(key_heads=1, group=2, key_dim=64, value_dim=32, taps=4)
QWEN_27B = Sizes(key_heads=16, group=3, key_dim=128, value_dim=128, taps=4)
GPU, TPU = DeltaKernel("gpu", True), DeltaKernel("tpu", pltpu.InterpretParams(detect_races=True))
BACKENDS = ["xla", slow("static xla"), slow("tpu"), on_gpu("gpu")]


@jax.jit(static_argnums=0)
def static_op(kernel, qkvz, ba, weights, state, ragged, runs):
    """Runs the form that XLA's back end takes on a GPU."""
    return xla.gated_delta(qkvz, ba, weights, state, make_plan(ragged, runs, kernel), eps=EPS, static=True)


def tpu_op(*args):
    from jax._src.pallas.mosaic.interpret import interpret_pallas_call

    result = jax.block_until_ready(jitted_op(*args))
    assert not interpret_pallas_call.races.races_found
    return result


def layer_on(backend, dtype="float32", log_size=160, nodes=72, **options):
    """Tests that keep the defaults share a program."""
    kernel, sizes, step = {
        "xla": (XLA_DELTA, ODD, jitted_op),
        "static xla": (XLA_DELTA, ODD, static_op),
        "tpu": (TPU, ODD, tpu_op),
        "gpu": (GPU, WARP_WIDE, joined_op),
    }[backend]
    return Layer(kernel, options.pop("sizes", sizes), dtype, log_size=log_size, nodes=nodes, step=step, **options)


@pytest.mark.parametrize("backend", BACKENDS[:3])
def test_a_drafters_random_steps_equal_the_reference(backend):
    random_steps(layer_on(backend), 12 if backend == "tpu" else 80, drafter=True)


@pytest.mark.parametrize(
    ("backend", "dtype", "log_size"),
    [("xla", "float32", 1), slow("xla", "bfloat16", 32), slow("static xla", "float32", 1), slow("tpu", "bfloat16", 32)],
)
def test_a_targets_random_steps_equal_the_reference(backend, dtype, log_size):
    layer = layer_on(backend, dtype, log_size)
    if backend == "xla":  # A CPU keeps all of the state in float32.
        layer.state = jax.tree.map(lambda each: each.astype(jnp.float32), layer.state)
    random_steps(layer, 10 if backend == "tpu" else 60, drafter=False)


@pytest.mark.parametrize(
    ("sizes", "dtype", "log_size", "drafter"),
    [on_gpu(Sizes(2, 1, 32, 64, 4), "float32", 5, True), on_gpu(WARP_WIDE, "bfloat16", 1, False)],
)
def test_the_gpus_random_steps_equal_the_reference(sizes, dtype, log_size, drafter):
    """Its interpreter takes long over each node, so the steps are small."""
    random_steps(layer_on("gpu", dtype, log_size, nodes=7, sizes=sizes, slots=2, seed=1), 7, drafter=drafter)


@pytest.mark.parametrize("backend", BACKENDS[:3])
def test_a_deep_draft_of_repeated_tokens_is_exact(backend):
    """Near-equal keys with little decay are what break a solve by repeated squaring."""
    layer = layer_on(backend)
    layer.weights.a_log[:], (qkvz, ba) = -9, layer.token()
    ba[:, : layer.sizes.group] = 4
    layer.token = lambda: (qkvz + layer.rng.normal(0, 1e-3, qkvz.shape).astype(qkvz.dtype), ba)
    own = layer.begin(0)
    layer.step([Run(own, settled=64, chain=64)])
    layer.step([Run(own, settled=64, parents=range(63, 95))])
    layer.keep([(own, 95)])
    layer.step([Run(own, settled=96, parents=[95])])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_token_that_is_not_finite_spoils_only_its_descendants(backend):
    layer = layer_on(backend, **dict(nodes=11, log_size=8) if backend == "gpu" else {})
    sound, spoilt = layer.begin(2), layer.begin(0)
    layer.step([Run(spoilt, settled=5, chain=5, saves={1: 3}, spoilt=[3]), None, Run(sound, settled=2, chain=2)])
    layer.step([])
    restarted = layer.begin(0, snapshot=3)
    layer.step([Run(sound, settled=2, parents=[1, 2, 2, 3, 4], spoilt=[3]), Run(restarted, settled=3, chain=1)])
    layer.step([Run(sound, settled=2, parents=[6, 5])])
    layer.keep([(sound, 7)])
    layer.step([Run(sound, settled=6, parents=[5])])
    assert np.isfinite(layer.state.matrices[np.array([0, 2, 3])]).all()


def test_the_state_does_not_depend_on_how_its_tokens_were_verified():
    states = []
    for at_once in (1, 6):
        layer = layer_on("xla")
        own, tokens = layer.begin(1), [layer.token() for _ in range(13)]
        layer.token = lambda own=own, tokens=tokens: tokens[own.length % 13]
        while own.length < 12:
            layer.step([Run(own, own.length, parents=range(own.length - 1, own.length + at_once - 1))])
            layer.keep([(own, own.length - 1)])
        layer.step([Run(own, 12, parents=[11])])
        states.append(layer.state.matrices[1])
    np.testing.assert_array_equal(*states)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_reference_equals_transformers(dtype):
    torch = pytest.importorskip("torch")
    from transformers.models.qwen3_5 import modeling_qwen3_5 as hf

    def tensor(values):
        return torch.tensor(np.float32(values)).to(getattr(torch, values.dtype.name))

    layer, (heads, group, key_dim, value_dim, _) = layer_on("xla", dtype), ODD
    tokens, weights, past, outputs = [layer.token() for _ in range(20)], layer.weights, reference.empty(ODD), []
    for token in tokens:
        out, past = reference.step(past, *token, weights, EPS)
        outputs.append(out)

    qkvz, ba = (tensor(np.stack(each)) for each in zip(*tokens, strict=True))
    inputs, z = qkvz.split([ODD.channels, ODD.values], dim=2)
    mixed = hf.causal_conv1d_fn(inputs.flatten(1).T[None], tensor(weights.conv).mT.flatten(0, 1), activation="silu")
    q, k, v = mixed.mT.unflatten(2, (heads, -1)).split([key_dim, key_dim, ODD.values], dim=3)
    b, a = (each.flatten(1)[None] for each in ba.split(group, dim=2))
    g = -tensor(weights.a_log).flatten().exp() * torch.nn.functional.softplus(a + tensor(weights.dt_bias).flatten())
    o, state = hf.torch_recurrent_gated_delta_rule(
        q, k, v.reshape(1, 20, -1, value_dim), g, b.sigmoid(), output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    norm = hf.Qwen3_5RMSNormGated(value_dim, EPS)
    norm.weight.data = tensor(weights.norm)
    expected = norm(o, z.reshape(o.shape)).detach().float().numpy()
    errors = abs(np.reshape(outputs, o.shape) - expected) / (1 + abs(expected))
    # In bfloat16 nearly all are equal, but a value at the edge between two numbers may round to either.
    assert np.quantile(errors, 1 if dtype == "float32" else 0.99) < 1e-5
    assert errors.max() < 2e-2
    np.testing.assert_allclose(past.matrices.reshape(state.shape), state.numpy(), atol=1e-5)


@pytest.mark.parametrize("kernel", [slow(TPU), on_gpu(GPU)], ids=str)
def test_the_kernels_pass_the_check_at_start_up(kernel):
    (case,) = DeltaSizes(WARP_WIDE, jnp.dtype("float32")).cases(small=True)
    assert case.error_of(case.result(kernel)) < case.tolerance


@pytest.mark.slow
def test_the_check_at_start_up_expects_the_right_prefill():
    case = DeltaSizes(ODD, jnp.dtype("float32")).cases(small=False)[-1]
    assert len(case.args[0]) > 512  # Smaller steps have no chunks.
    assert case.error_of(case.result(XLA_DELTA)) < case.tolerance


@pytest.mark.optimized
@pytest.mark.parametrize(("nodes", "sequences", "log_size"), [(1, 1, 1), slow(24, 3, 32)])
def test_a_cpu_updates_the_state_in_place(nodes, sequences, log_size):
    args = abstract_step(ODD, "float32", nodes, sequences, log_size, slots=37)
    text, sizes = (
        jitted_op.lower(XLA_DELTA, *args).compile().as_text(),
        {each.size for each in jax.tree.leaves(args[3])},
    )
    assert not [each for each in hlo.instructions(text) if each.op in ("copy", "transpose") and each.sizes & sizes]


def test_a_slot_of_the_27b_takes_at_most_240_megabytes():
    def size(slots):
        shapes = state_shapes(QWEN_27B, "bfloat16", slots, 0, 32)
        return 48 * sum(math.prod(each.shape) * each.dtype.itemsize for each in jax.tree.leaves(shapes))

    assert size(0) == 0
    assert size(1) <= 240e6


@pytest.mark.parametrize("name", ["gpu", "tpu"])
def test_a_kernel_refuses_sizes_that_it_does_not_take(name):
    check_sizes(QWEN_27B, DeltaKernel(name))
    with pytest.raises(Unsupported, match=re.escape("not (12, 10)")):
        check_sizes(ODD, DeltaKernel(name))


@pytest.mark.parametrize(
    ("capability", "dtype", "chunks"), [(9.0, "bfloat16", True), (9.0, "float32", False), (10.0, "bfloat16", False)]
)
def test_hopper_also_checks_chunks_for_a_bfloat16_model(capability, dtype, chunks):
    runtime = runtime_config_for(EngineOptions(dtype=dtype), make_mesh(1))
    (job,) = delta_jobs(parse_config(QWEN35_27B), runtime, Gpu(capability, 132), interpret=False).values()
    assert list(map(str, job.candidates)) == ["gpu with chunks"] * chunks + ["gpu"]


def test_inputs_that_do_not_fit_the_state_are_refused():
    qkvz, ba, *others = abstract_step(ODD, "float32", 4, 2, 1)
    with pytest.raises(ValueError, match="do not fit 4 nodes"):
        jitted_op.trace(XLA_DELTA, ba, qkvz, *others)
