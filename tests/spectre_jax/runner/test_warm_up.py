"""Warm-up at the sizes of an H100, on a stand-in for the device. Nothing here is compiled."""

import collections
import dataclasses
import types
from unittest import mock

import pytest

from spectre_jax.config.model import is_head
from spectre_jax.config.options import EngineOptions
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.head_config import parse_head_config
from spectre_jax.models.drafters.loading import build_local
from spectre_jax.models.families import parse_config
from spectre_jax.parallel.mesh import make_mesh
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.runner import model_runner
from spectre_jax.runner.model_runner import ModelRunner
from spectre_jax.runner.programs.program import registers_of
from spectre_jax.runner.programs.program_set import ProgramSet
from spectre_jax.runner.sizing import choose_scheduler_config
from tests.support.configs import EAGLE3_HEAD, QWEN3_06B, QWEN3_32B, dflash_head

TARGET = QWEN3_32B | dict(num_hidden_layers=7)
SET_UP_SECONDS, CALL_SECONDS = 5.0, 0.001


class StandInWorker:
    """It has a clock of its own, and each program's first call is slow, as with NCCL's set-up."""

    def __init__(self, draft=None, *, drafts=False, serves=True, **options):
        options = EngineOptions(**options)
        runtime, target = runtime_config_for(options, make_mesh(1), "gpu"), parse_config(TARGET)
        parse = parse_head_config if draft and is_head(draft) else parse_config
        model, local = Decoder(target, runtime), draft and build_local(parse(draft), target, runtime)
        config = choose_scheduler_config(model, options, 79e9, drafts=drafts, local=local)
        self.programs = ProgramSet(model, dataclasses.replace(config, serves=serves), local)
        self.model = model
        self.calls, self.now, self._sizes = collections.Counter(), 0.0, {}

    def run(self, calls):
        return list(map(self._call, calls))

    def _call(self, call):
        """It checks that each register holds what the program was compiled for."""
        program, context = self.programs.by_name[call.program], self.programs.context
        for register in registers_of(program.reads):
            if not (register.persistent or register.weights or self._sizes[register] == call.bucket):
                assert register.spec(context, self._sizes[register]) == register.spec(context, call.bucket), call
        self._sizes |= dict.fromkeys(registers_of(program.writes), call.bucket)
        if program.function:
            key = (program.executable or program.name, call.bucket)
            self.now += CALL_SECONDS if self.calls[key] else SET_UP_SECONDS
            self.calls[key] += 1
        return mock.Mock()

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
def test_warm_up_runs_every_compiled_program_on_inputs_of_its_own_bucket(engine):
    worker = StandInWorker(**engine)
    ModelRunner(worker).warm_up()
    assert worker.calls.keys() == worker.programs.lowerings.keys()


def test_no_time_is_taken_from_a_first_call():
    worker = StandInWorker(QWEN3_06B | dict(num_hidden_layers=2), draft_model="any")
    runner, config = ModelRunner(worker), worker.programs.config
    runner.warm_up()
    verifies = [size for size in config.buckets if size <= config.verified_rows]
    with mock.patch.object(model_runner, "time", types.SimpleNamespace(perf_counter=lambda: worker.now)):
        passes, local = runner.time_passes(), runner.time_local_passes()
    assert list(passes) == verifies
    assert all(CALL_SECONDS < seconds < 5 * CALL_SECONDS for seconds in passes.values())
    assert tuple(local) == config.local_buckets
    assert all(0 < seconds < 2 * CALL_SECONDS for seconds in local.values())


def test_head_warms_up_where_the_largest_step_is_short_and_a_smaller_one_is_not():
    """A CPU has such buckets. The stand-in fails any call whose inputs are of another size."""
    worker = StandInWorker(EAGLE3_HEAD, draft_model="any")
    context = worker.programs.context
    config = dataclasses.replace(worker.programs.config, max_running=8, buckets=(4, 6, 8, 32), least_rows=1)
    worker.programs = ProgramSet(context.model, config, context.drafter)
    ModelRunner(worker).warm_up()
    assert worker.calls["local_extend", 6] == worker.calls["local_extend_short", 32] == 1
