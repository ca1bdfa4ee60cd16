"""A pass made of several programs, on a model deep enough to get one on a CPU."""

import dataclasses
import math
from unittest import mock

import numpy as np
import pytest
import torch

from spectre_jax import SamplingParams
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.grown_tree import GrownTree, GrowthJob
from spectre_jax.core.request import PagedSequence, SamplingMetadata
from spectre_jax.models.drafters.head_config import parse_head_config
from spectre_jax.models.drafters.loading import build_local
from spectre_jax.runner.model_runner import ModelRunner
from spectre_jax.runner.programs import passes, remote
from spectre_jax.runner.programs.program_set import ProgramSet
from spectre_jax.runner.sizing import choose_scheduler_config
from spectre_jax.runner.worker import ModelWorker
from tests.support import forward
from tests.support.checkpoints import MOE, load_reference, reference_greedy, write_checkpoint
from tests.support.engines import prompt
from tests.support.heads import head_config

pytestmark = pytest.mark.slow

GREEDY = SamplingMetadata(SamplingParams(temperature=0), 0)
OPTIONS = EngineOptions(max_running_requests=2, chunked_prefill_size=4, max_total_tokens=256, page_size=4, tp_size=2)
KINDS = ("layers_0", "layers_2")  # two dense layers, and a dense one with a sparse one


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    dense = [layer for layer in range(18) if layer != 3]
    return write_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=18, **MOE, mlp_only_layers=dense)


@pytest.fixture(scope="module")
def model(folder):
    return forward.load(folder, tp_size=2)


@pytest.fixture(scope="module")
def runner(model):
    config = dataclasses.replace(choose_scheduler_config(model, OPTIONS, drafts=True), serves=False)
    return ModelRunner(ModelWorker(ProgramSet(model, config)))


def test_warm_up_runs_the_program_of_each_kind_of_run(runner):
    programs = runner.worker.executables
    assert {name for name, _ in programs} & {"forward", *KINDS} == set(KINDS)
    with mock.patch.dict(programs, {key: mock.Mock(wraps=program) for key, program in programs.items()}):
        runner.warm_up()
        assert [key for key, program in programs.items() if not program.called] == []


def test_chains_through_runs_of_layers_give_the_tokens_of_transformers(runner, folder):
    sequences = [PagedSequence(prompt(3), pages=[5, 2]), PagedSequence(prompt(5), pages=[0, 7, 3])]
    for sequence in sequences:
        sequence.computed = len(sequence.tokens) - 1
        runner.prefill({sequence: sequence.computed}, [None])
    runner.move([(offset, 4 * 9 + offset) for offset in range(4)])  # from page 0 to page 9, in every layer
    sequences[1].pages[0] = 9
    jobs = [
        GrowthJob(each, GREEDY, GrownTree(), n, n, min_prob=math.inf) for each, n in zip(sequences, (2, 6), strict=True)
    ]
    drafts = [list(tree.draft.tokens) for tree, _ in runner.grow(jobs)]
    assert drafts == [reference_greedy(folder, prompt(3), 2), reference_greedy(folder, prompt(5), 6)]


def test_head_gets_the_hidden_states_of_transformers_from_inside_the_runs(model, folder):
    head = build_local(parse_head_config(head_config(folder, "specforge-eagle3")), model.config, model.runtime)
    assert {layer % 2 for layer in head.feature_layers} == {0, 1}
    config = choose_scheduler_config(model, OPTIONS, local=head)
    programs = ProgramSet(model, dataclasses.replace(config, drafts=True), head)
    inputs = remote.pack_prefill({PagedSequence(prompt(4), computed=4, pages=[1]): 4}, [None], 4, programs.config)
    calls = [remote.set_inputs.call(4, inputs)]
    calls += [program.call(4) for program in programs.passes[4]]
    worker = ModelWorker(programs, programs.compile((name, 4) for name in ("embed", *KINDS, "final_norm")).result())
    worker.run(calls)
    features = worker.registers[passes.FEATURES]
    with torch.no_grad():
        states = load_reference(folder)(torch.tensor([prompt(4)]), output_hidden_states=True).hidden_states
    np.testing.assert_allclose(features, np.hstack([states[layer][0] for layer in head.feature_layers]), atol=2e-3)
