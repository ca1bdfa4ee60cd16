"""The sizes that default flags give on accelerators that we only describe."""

import dataclasses

import jax
import pytest

from spectre_jax.config.options import EngineOptions
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.standalone import DraftModel
from spectre_jax.models.families import parse_config
from spectre_jax.parallel.mesh import abstract_mesh
from spectre_jax.platform.defaults import GPU_MEMORY_SHARE, runtime_config_for
from spectre_jax.runner.programs.program_set import ProgramSet
from spectre_jax.runner.sizing import DoesNotFit, bytes_per_device, choose_scheduler_config, with_pool
from tests.support.configs import QWEN3_06B, QWEN3_32B, QWEN35_27B, parameter_count

OPTIONS = EngineOptions(draft_model="small")
H100_BYTES = GPU_MEMORY_SHARE * 85e9


def model(config, platform="gpu"):
    return Decoder(parse_config(config), runtime_config_for(OPTIONS, abstract_mesh(1), platform))


@pytest.fixture(scope="module")
def pair():
    return model(QWEN3_32B), DraftModel(model(QWEN3_06B))


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_padding_is_at_most_a_quarter_of_the_live_rows_above_64(platform):
    config = choose_scheduler_config(model(QWEN3_06B | dict(num_hidden_layers=1), platform), OPTIONS, 180e9)
    assert config.step_nodes >= 128
    assert all(rows <= config.bucket(rows) <= 1.25 * rows for rows in range(65, config.step_nodes + 1))


@pytest.mark.parametrize(("gibibytes", "chunk"), [(24, 2048), (40, 4096), (80, 8192), (140, 8192), (179, 16384)])
def test_prefill_chunk_is_the_one_that_sglang_gives_such_a_card(pair, gibibytes, chunk):
    assert choose_scheduler_config(pair[1].model, OPTIONS, GPU_MEMORY_SHARE * gibibytes * 2**30).prefill_chunk == chunk


@pytest.mark.parametrize("temporary_bytes", [10**9, 3 * 10**9])
def test_32b_and_its_drafter_share_an_h100_and_the_pool_takes_what_the_steps_leave(pair, temporary_bytes):
    target, drafter = pair
    estimated = choose_scheduler_config(target, OPTIONS, H100_BYTES, local=drafter)
    config = with_pool(estimated, target, OPTIONS, drafter, H100_BYTES, temporary_bytes)
    weights = 2 * (parameter_count(QWEN3_32B) + parameter_count(QWEN3_06B))
    pools = config.num_pages * config.page_size * (64 + 28) * 8 * 256 * 2  # layers, KV heads, a key and a value, bytes
    assert 1e9 < H100_BYTES - weights - pools - temporary_bytes < 2.2e9  # logits, penalties, and some slack


def test_small_change_in_the_memory_at_hand_leaves_the_pool_and_so_the_programs_alone(pair):
    pools = {choose_scheduler_config(pair[1].model, OPTIONS, H100_BYTES + extra * 2e7).num_pages for extra in range(20)}
    assert len(pools) <= 2


def test_a_gpus_fp8_pool_has_the_tokens_that_were_asked_for_past_2_gib_a_layer():
    options = EngineOptions(kv_cache_dtype="fp8_e4m3", max_total_tokens=1_600_000)
    small = Decoder(parse_config(QWEN3_06B), runtime_config_for(options, abstract_mesh(1), "gpu"))
    config = choose_scheduler_config(small, options, 110e9)
    assert config.num_pages * config.page_size == 1_600_000


def test_running_request_of_the_27b_takes_at_most_250_mb_beside_its_kv_with_a_tree_of_32_nodes():
    options, hybrid = dataclasses.replace(OPTIONS, speculative_num_draft_tokens=32), model(QWEN35_27B)
    config = choose_scheduler_config(hybrid, options, H100_BYTES)

    def held(requests):
        sizes = dataclasses.replace(config, max_running=requests, num_pages=0)
        return jax.tree.leaves(list(ProgramSet(hybrid, sizes).state_specs().values()))

    assert 48 * 48 * 128 * 128 * 4 < bytes_per_device(held(2)) - bytes_per_device(held(1)) <= 250e6
    assert {each.dtype.name for each in held(1) if each.shape[-2:] == (128, 128)} == {"float32"}


def test_27b_on_an_h100_runs_as_many_requests_as_leave_room_for_kv_and_snapshots():
    hybrid = model(QWEN35_27B)
    config = choose_scheduler_config(hybrid, OPTIONS, H100_BYTES)
    assert 24 <= config.max_running < 128
    assert config.snapshots >= config.max_running - 1
    assert config.num_pages * config.page_size > 100_000
    assert 0.9 < bytes_per_device((hybrid, hybrid.state_specs(config))) / H100_BYTES < 0.98
    with pytest.raises(DoesNotFit, match=r"recurrent states \(--max-running-requests 128, --max-snapshots"):
        choose_scheduler_config(hybrid, dataclasses.replace(OPTIONS, max_running_requests=128), H100_BYTES)


def test_recurrent_states_give_way_to_a_context_that_was_asked_for():
    config = choose_scheduler_config(
        model(QWEN35_27B), dataclasses.replace(OPTIONS, context_length=262_144), H100_BYTES
    )
    assert config.context_length == 262_144
    assert min(config.max_running, config.snapshots) >= 4


def test_hybrid_gets_large_trees_only_where_their_logs_cost_no_running_request():
    def sizes(shape, **options):
        config = choose_scheduler_config(model(shape), dataclasses.replace(OPTIONS, **options), H100_BYTES)
        return config.tree_nodes, config.log_size, config.verified_rows >= config.tree_nodes

    assert sizes(QWEN35_27B) == (32, 32, True)
    assert sizes(QWEN35_27B, max_running_requests=8) == (128, 128, True)
    assert sizes(QWEN35_27B, speculative_num_draft_tokens=64) == (64, 64, True)
    assert sizes(QWEN3_32B) == sizes(QWEN3_32B, max_running_requests=1) == (128, 128, True)
