"""The MTP head in the engine: when it is on, and its tokens and drafts against plain decoding and a reference."""

import contextlib
import dataclasses

import pytest

from spectre_jax import SamplingParams
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.batch import Source
from spectre_jax.core.errors import InputError
from spectre_jax.engine.draft_placement import declared_head, with_own_head
from spectre_jax.engine.ipc.messages import UpdateWeights
from spectre_jax.weights.checkpoint import open_checkpoint
from tests.support.checkpoints import HYBRID, edit_tensors, edited_copy, in_bfloat16, reference_greedy, write_checkpoint
from tests.support.compiling import nothing_compiled
from tests.support.engines import assert_every_page_free, complete, deploy, prompt
from tests.support.mtp import mtp_reference, train_mtp
from tests.support.sources import drafting, recorded_drafts

PROMPT = prompt(19)
GREEDY = SamplingParams(temperature=0, max_new_tokens=21, ignore_eos=True)
CHAINS = dict(depth=3, draft_tokens=4, fan=1)


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("untrained"), mtp=True, **HYBRID)


@pytest.fixture(scope="module")
def answer(untrained):
    return reference_greedy(untrained, PROMPT, GREEDY.max_new_tokens, eos_token_id=None)


@pytest.fixture(scope="module")
def trained(untrained, answer, tmp_path_factory):
    return train_mtp(untrained, tmp_path_factory.mktemp("trained"), PROMPT + answer, len(PROMPT))


@pytest.fixture(scope="module")
def target(trained):
    """No flag asks for the head."""
    sizes = dict(max_running_requests=2, chunked_prefill_size=8, page_size=4, speculative_num_draft_tokens=8)
    with contextlib.closing(deploy(trained, warm=False, speculative_eagle_topk=2, **sizes)) as deployment:
        yield deployment


@pytest.mark.parametrize(
    ("flags", "is_on"),
    [
        ({}, True),
        (dict(drafter="a:1"), True),
        (dict(speculative_algorithm="EAGLE"), True),
        (dict(mode="plain"), False),
        (dict(speculative_algorithm="NGRAM"), False),
        (dict(speculative_algorithm="SPECTRE", drafter="a:1"), False),
        (dict(speculative_branches=0, drafter="a:1"), False),
        (dict(draft_model="other"), False),
    ],
    ids=str,
)
def test_head_is_on_unless_the_flags_ask_for_something_else(untrained, flags, is_on):
    options, checkpoint = EngineOptions(**flags), open_checkpoint(untrained)
    assert with_own_head(options, checkpoint).speculation.runs_own_head == is_on
    assert (declared_head(options, checkpoint.config)[1] is not None) == is_on


def test_checkpoint_saved_without_its_head_serves_plainly_unless_the_head_is_asked_for(untrained, tmp_path):
    def drop_head(tensors):
        for name in [name for name in tensors if name.startswith("mtp.")]:
            del tensors[name]

    folder = edit_tensors(edited_copy(untrained, tmp_path), drop_head)
    assert not with_own_head(EngineOptions(), open_checkpoint(folder)).speculation.enabled
    with pytest.raises(InputError, match="has none"):
        deploy(folder, speculative_algorithm="NEXTN")


@pytest.mark.slow
@pytest.mark.parametrize("shape", [CHAINS, dict(depth=3, draft_tokens=8)], ids=["chains", "trees"])
def test_every_draft_of_a_learnt_answer_is_accepted_cold_and_from_cached_pages(target, answer, shape):
    target.loop.flush_cache().result()
    for cached in (False, True):
        with drafting(target, overlap=cached, **shape) as stats:
            (found,) = complete(target, [(PROMPT, GREEDY)])
        assert found.output_ids == answer
        assert (found.cached_tokens >= 16) == cached
        assert (found.spec_verify_ct, stats.accepted_by[Source.LOCAL]) == (5, 15)
    assert_every_page_free(target)


@pytest.mark.slow
def test_drafts_are_the_references_on_pages_that_another_text_left(target, trained):
    """The second prompt leaves the first at a page's end, where the head's last row no longer holds."""
    with drafting(target, **CHAINS):
        complete(target, [(PROMPT, GREEDY)])
    prompts = [PROMPT[:16] + prompt(2), prompt(3)]
    with drafting(target, overlap=True, **CHAINS), recorded_drafts(target) as drafts:
        found = complete(target, [(tokens, dataclasses.replace(GREEDY, max_new_tokens=7)) for tokens in prompts])
    assert [each.output_ids for each in found] == [reference_greedy(trained, p, 7, eos_token_id=None) for p in prompts]
    assert len(drafts) > 6
    for tokens, draft in drafts:
        assert draft == mtp_reference(trained).draft(tokens, len(draft))


@pytest.mark.slow
def test_weight_update_replaces_the_head(target, untrained, trained, answer):
    for source, accepted in ((untrained, range(3)), (trained, [15])):
        target.client.ask(UpdateWeights(source)).result(120)
        with drafting(target, **CHAINS) as stats:
            assert complete(target, [(PROMPT, GREEDY)])[0].output_ids == answer
        assert stats.accepted_by[Source.LOCAL] in accepted


@pytest.mark.slow
def test_head_of_a_deep_model_on_the_cpus_kernels_drafts_as_the_reference_does(tmp_path):
    """Such a model's pass is several programs, of which the last has the head's input."""
    exact = write_checkpoint(tmp_path / "exact", mtp=True, **HYBRID | dict(num_hidden_layers=12))
    folder, sizes = in_bfloat16(exact, tmp_path / "rounded"), dict(max_running_requests=1, chunked_prefill_size=4)
    edited_copy(folder, tmp_path / "served", dtype="bfloat16")
    exactly = dict(speculative_draft_model_quantization="unquant")
    with contextlib.closing(deploy(str(tmp_path / "served"), warm=False, **sizes | exactly)) as target:
        assert target.model.runtime.packs
        with drafting(target, **CHAINS), recorded_drafts(target) as drafts:
            (found,) = complete(target, [(prompt(7), dataclasses.replace(GREEDY, max_new_tokens=7))])
    assert found.output_ids == reference_greedy(folder, prompt(7), 7, eos_token_id=None)
    assert len(drafts) > 2
    for tokens, draft in drafts:
        assert draft == mtp_reference(folder).draft(tokens, len(draft))


@pytest.mark.slow
def test_8_bit_copy_of_the_output_layer_follows_a_weight_update(trained, answer, tmp_path):
    def reverse_output_layer(tensors):
        tensors["lm_head.weight"] = tensors["lm_head.weight"].flip(0)

    other = edit_tensors(edited_copy(trained, tmp_path), reverse_output_layer)
    options = dict(speculative_draft_model_quantization="int8", max_running_requests=1, chunked_prefill_size=8)
    with contextlib.closing(deploy(other, warm=False, **options)) as target:
        assert target.local_model.borrowed_output.weight[...].dtype == "int8"
        with nothing_compiled():
            target.client.ask(UpdateWeights(trained)).result(120)
        with drafting(target, **CHAINS) as stats:
            assert complete(target, [(PROMPT, GREEDY)])[0].output_ids == answer
    assert stats.accepted_by[Source.LOCAL] == 15
