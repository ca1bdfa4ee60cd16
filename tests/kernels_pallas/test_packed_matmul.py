"""The CPU's matmul against float64, on each instruction set that this machine has."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kernels_pallas.grouped_matmul.groups import make_groups
from kernels_pallas.packed_matmul.api import packed_matmul, packed_rows, packed_shape
from spectre_jax.weights.loader import pack_into
from tests.support.cpu_kernels import load, on_each_instruction_set

multiply = jax.jit(packed_matmul, static_argnames=("width", "instructions"))


def random_weights(rng, experts, width, depth, block=0):
    """Packed, their scales, and their values. They are int8 if there is a `block`."""
    if block:
        stored = rng.integers(-128, 128, (experts, width, depth), np.int8)
        scales = rng.uniform(0.001, 0.1, (experts, depth // block, width)).astype(np.float32)
        values = stored * np.repeat(scales, block, axis=1).swapaxes(1, 2).astype(np.float64)
    else:
        stored, scales = rng.normal(size=(experts, width, depth)).astype(jnp.bfloat16), None
        values = stored.astype(np.float64)
    packed = np.zeros((experts, *packed_shape(width, depth, stored.dtype)), np.uint32)
    pack_into(packed, stored)
    return packed, scales, values


def assert_product(actual, inputs, matrix):
    """Rounding errors scale with the sum of the terms' sizes."""
    assert actual.shape == (len(inputs), len(matrix))
    errors = np.abs(actual - inputs.astype(np.float64) @ matrix.T) / (np.abs(inputs) @ np.abs(matrix).T)
    assert errors.max() < 4 * np.finfo(np.float32).eps


@pytest.mark.slow
@on_each_instruction_set
@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    rows=st.integers(1, 13) | st.integers(1, 200),
    width=st.integers(1, 200),
    depth=st.integers(1, 700),
    block=st.sampled_from([0, 0, 0, 4, 12, 128]),
)
@example(rows=1, width=1, depth=1, block=0)
@example(rows=193, width=129, depth=513, block=0)
def test_product_is_float64s_within_float32s_rounding(instructions, rows, width, depth, block):
    load(instructions)
    rng, depth = np.random.default_rng(0), -(-depth // block) * block if block else depth
    weights, scales, (matrix,) = random_weights(rng, 1, width, depth, block)
    inputs = rng.normal(size=(rows, depth)).astype(np.float32)
    assert_product(multiply(inputs, weights, width, scales, instructions=instructions), inputs, matrix)


@pytest.mark.slow
@on_each_instruction_set
@pytest.mark.parametrize("block", [0, 64], ids=["bfloat16", "int8"])
def test_a_rows_bits_depend_on_neither_its_neighbours_nor_the_threads(instructions, block):
    rng = np.random.default_rng(0)
    weights, scales, (matrix,) = random_weights(rng, 1, 300, 640, block)
    inputs = rng.normal(size=(101, 640)).astype(np.float32)
    load(instructions, threads=1)
    together = np.asarray(multiply(inputs, weights, 300, scales, instructions=instructions))
    assert_product(together, inputs, matrix)
    for rows in range(1, 9):  # every size of tile
        load(instructions, threads=rows)
        alone = multiply(inputs[-rows:], weights, 300, scales, instructions=instructions)
        np.testing.assert_array_equal(alone, together[-rows:])


@pytest.mark.parametrize("block", [0, 8], ids=["bfloat16", "int8"])
def test_each_tile_of_rows_gets_its_own_experts_weights(block):
    load()
    rng = np.random.default_rng(0)
    weights, scales, matrices = random_weights(rng, 5, 70, 40, block)
    inputs, chosen = rng.normal(size=(9, 40)).astype(np.float32), np.array([[3, 0]] * 6 + [[4, 3]] * 3)
    groups = jax.jit(make_groups, static_argnums=(1, 2))(chosen, 5, 4)
    outputs = np.asarray(multiply(inputs[groups.tokens], weights, 70, scales, groups))
    for (token, choice), row in np.ndenumerate(groups.rows):
        assert_product(outputs[row][None], inputs[token][None], matrices[chosen[token, choice]])


def test_devices_may_call_at_the_same_time():
    load()
    rng = np.random.default_rng(0)
    weights, _, (matrix,) = random_weights(rng, 1, 1024, 512)

    def call_often(device, inputs):
        there = jax.device_put((inputs, weights), device)
        for output in [multiply(*there, 1024) for _ in range(30)]:
            assert_product(output, inputs, matrix)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(call_often, jax.devices()[:3], rng.normal(size=(3, 2, 512)).astype(np.float32)))


def test_rows_come_out_of_a_packed_table_exactly():
    weights, _, (table,) = random_weights(np.random.default_rng(0), 1, 37, 21)
    rows = np.array([36, 0, 17, 17, 15])
    np.testing.assert_array_equal(jax.jit(packed_rows, static_argnums=2)(weights[0], rows, 21), table[rows])


@pytest.mark.parametrize(
    ("depth", "width", "blocks", "message"),
    [(26, 64, 0, "no packed bfloat16"), (24, 65, 0, "no packed bfloat16"), (48, 64, 8, "whole words")],
)
def test_shapes_that_would_be_read_out_of_bounds_are_refused(depth, width, blocks, message):
    scales = np.ones((1, blocks, width), np.float32) if blocks else None
    with pytest.raises(ValueError, match=message):
        packed_matmul(np.ones((1, depth), np.float32), np.ones((1, 4, 12, 16), np.uint32), width, scales)
