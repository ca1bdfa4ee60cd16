"""Warm-up at the sizes of an H100, on a stand-in for the device. Nothing here is compiled."""

import collections
import dataclasses
import types

import pytest

from spectre_jax.config.model import ModelConfig, is_head
from spectre_jax.config.options import EngineOptions
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.head_config import parse_head_config
from spectre_jax.models.drafters.loading import build_local
from spectre_jax.parallel.mesh import make_mesh
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.runner import model_runner
from spectre_jax.runner.lowerings import lowerings_for
from spectre_jax.runner.model_runner import ModelRunner
from spectre_jax.runner.sizing import choose_scheduler_config
from tests.support.configs import EAGLE3_HEAD, QWEN3_06B, QWEN3_32B, dflash_head

TARGET = QWEN3_32B | dict(num_hidden_layers=7)
PARTS_OF_FORWARD = ("embed", "layers", "final_norm")
SET_UP_SECONDS, CALL_SECONDS = 5.0, 0.001


class StandInWorker:
    """It has a clock of its own, and each program's first call is slow, as with NCCL's set-up."""

    def __init__(self, draft=None, *, drafts=False, serves=True, **options):
        options = EngineOptions(**options)
        runtime, target = runtime_config_for(options, make_mesh(1), "gpu"), ModelConfig.from_json(TARGET)
        parse = parse_head_config if draft and is_head(draft) else ModelConfig.from_json
        model, local = Decoder(target, runtime), draft and build_local(parse(draft), target, runtime)
        config = choose_scheduler_config(model, options, 79e9, drafts=drafts, local=local)
        self.scheduler_config = dataclasses.replace(config, serves=serves)
        self.programs = lowerings_for(model, self.scheduler_config, local)
        self.calls, self.now = collections.Counter(), 0.0

    def call(self, call):
        key = (call.program.removeprefix("brief_"), call.bucket)
        self.now += CALL_SECONDS if self.calls[key] else SET_UP_SECONDS
        self.calls[key] += 1
        return types.SimpleNamespace(block_until_ready=lambda: None)

    def wait(self):
        pass


@pytest.mark.parametrize(
    "engine",
    [
        dict(),
        dict(drafter="any:1", max_running_requests=100, chunked_prefill_size=50),
        dict(drafts=True),
        dict(drafts=True, serves=False),
        dict(draft=QWEN3_06B | dict(num_hidden_layers=2), draft_model="any", drafts=True),
        dict(draft=EAGLE3_HEAD, draft_model="any"),
        dict(draft=dflash_head(TARGET), draft_model="any"),
    ],
    ids=["plain", "target", "drafter", "drafter process", "draft model", "EAGLE-3", "DFlash"],
)
def test_warm_up_runs_every_program_that_was_compiled(engine):
    worker = StandInWorker(**engine)
    ModelRunner(worker).warm_up()
    compiled = {("forward" if name.startswith(PARTS_OF_FORWARD) else name, size) for name, size in worker.programs}
    assert worker.calls.keys() == compiled


def test_no_time_is_taken_from_a_first_call(monkeypatch):
    worker = StandInWorker(QWEN3_06B | dict(num_hidden_layers=2), draft_model="any")
    monkeypatch.setattr(model_runner, "time", types.SimpleNamespace(perf_counter=lambda: worker.now))
    runner, config = ModelRunner(worker), worker.scheduler_config
    runner.warm_up()
    verifies = [size for size in config.buckets if size <= config.verified_rows]
    assert runner.time_passes() == pytest.approx(dict.fromkeys(verifies, 4 * CALL_SECONDS))
    local = runner.time_local_passes()
    assert tuple(local) == config.local_buckets
    assert all(0 < seconds < 2 * CALL_SECONDS for seconds in local.values())
