"""`spectre trace` with each kind of drafter, against `transformers` and the heads' own references."""

import json

import pytest

from launch.cli import main
from spectre_jax.core.tree import MAX_FAN
from spectre_jax.tools.simulate import recording
from spectre_jax.tools.simulate.trace import Trace
from tests.support.checkpoints import HYBRID, reference_greedy, write_checkpoint
from tests.support.engines import compiling_on_demand
from tests.support.heads import train_head, write_deep_target
from tests.support.mtp import train_mtp
from tests.support.sweeps import exhaustive

NEW_TOKENS = 14


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "prompts.txt").write_text("A few words to go on from")

    def run(model, *flags):
        load = [f"--dataset={tmp_path / 'prompts.txt'}", "--raw", f"--max-new-tokens={NEW_TOKENS}"]
        sizes = ["--max-running-requests=1", "--chunked-prefill-size=32"]
        with compiling_on_demand():
            assert main(["trace", f"--model={model}", *load, *sizes, *flags, f"--output={tmp_path / 'out'}"]) == 0
        found = Trace.read(tmp_path / "out")
        (tmp_path / "out").unlink()
        return found

    return run


@pytest.mark.parametrize("flags", [[], exhaustive(["--speculative-algorithm=NGRAM"])], ids=str)
def test_trace_without_a_drafter_has_the_targets_answers(trace, target_model, flags):
    found = trace(target_model, *flags)
    (answer,) = found.answers
    assert answer.output == reference_greedy(target_model, answer.prompt, NEW_TOKENS, eos_token_id=None)
    assert found.acceptance is None


@pytest.mark.slow
def test_model_that_drafts_for_itself_is_right_with_the_same_type_of_kv(trace, target_model, monkeypatch):
    built, build = [], recording.build_engine

    def build_engine(model, options, **more):
        built.append(options.kv_cache_dtype)
        return build(model, options, **more)

    monkeypatch.setattr(recording, "build_engine", build_engine)
    flags = [f"--draft-model={target_model}", "--draft-placement=shared", "--kv-cache-dtype=fp8_e4m3"]
    found = trace(target_model, *flags)
    assert built == ["fp8_e4m3"] * 2
    assert found.acceptance == 1
    assert {len(each) for each in found.answers[0].guesses} == {MAX_FAN}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["DFLASH", exhaustive("EAGLE3"), exhaustive("NEXTN")])
def test_head_that_has_learnt_its_answer_is_right_at_every_depth(trace, target_model, tmp_path, algorithm):
    prompt = trace(target_model).answers[0].prompt
    is_own = algorithm == "NEXTN"
    model = (
        write_checkpoint(tmp_path / "model", mtp=True, **HYBRID) if is_own else write_deep_target(tmp_path / "model")
    )
    answer = reference_greedy(model, prompt, NEW_TOKENS, eos_token_id=None)
    if is_own:
        model, flags = train_mtp(model, tmp_path / "head", prompt + answer, len(prompt)), []
    else:
        flags = [f"--draft-model={train_head(tmp_path / 'head', model, algorithm, [(prompt, answer)])}"]
    found = trace(model, *flags, "--speculative-num-steps=3")
    assert found.answers[0].output == answer
    # After prefill's token, three rounds gain 4 tokens each, or six gain 2. The last token needs no draft.
    assert [(each.accepted, each.tried) for each in found.head.by_depth] == [(3, 3)] * 3
    assert [(each.accepted, each.tried) for each in found.head.by_rank] == [(6, 6)] + [(0, 6)] * (MAX_FAN - 1)


def test_running_drafter_is_refused(tmp_path, capsys):
    assert main(["trace", "--model=m", "--drafter=127.0.0.1:1", f"--output={tmp_path / 'out'}"]) == 1
    assert "give its model as --draft-model" in capsys.readouterr().err


def test_tallies_that_make_no_sense_are_refused():
    tallies = [dict(accepted=2, tried=1)]
    trace = dict(format=1, source="", answers=[dict(prompt=[1], output=[2, 3])])
    with pytest.raises(ValueError, match="more tokens are accepted"):
        Trace.model_validate_json(json.dumps(trace | dict(head=dict(by_depth=tallies, by_rank=tallies))))
