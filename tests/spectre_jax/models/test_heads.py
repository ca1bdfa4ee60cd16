"""Each head, in each layout, against its authors' package on random weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from kernels_pallas.tree_attention.batch import RaggedBatch
from spectre_jax import SamplingParams
from spectre_jax.core.tree import MAX_FAN
from spectre_jax.layers.attention import CACHE_AXES
from spectre_jax.layers.batch import ForwardBatch
from spectre_jax.models.drafters.base import Committed
from spectre_jax.models.drafters.head_weights import fit_head, load_head
from spectre_jax.models.drafters.loading import open_draft
from spectre_jax.models.drafters.trees import DraftBatch
from spectre_jax.parallel.mesh import sharding
from spectre_jax.sampling.noise import gumbel_noise
from spectre_jax.sampling.settings import pack_settings
from spectre_jax.weights.checkpoint import open_checkpoint
from tests.support import forward
from tests.support.head_references import open_reference
from tests.support.heads import LAYOUTS, write_deep_target, write_head
from tests.support.sweeps import exhaustive

pytestmark = pytest.mark.slow

PAGES, PAGE_SIZE = 8, 16
TOKENS = np.random.default_rng(0).integers(0, 256, 48, dtype=np.int32)
TABLE = np.array([[5, 1, 6], [3, 3, 3], [2, 7, 0]], np.int32)  # The middle row is not in use.
ROWS, ANCHORS = (0, 2), (41, 13)  # Both sequences begin with TOKENS. The second one's block crosses a page.
WINDOW = dict(use_sliding_window=True, sliding_window=9, layer_types=["sliding_attention", "full_attention"])
SCALES = dict(input_embedding_scale=1.5, output_multiplier=0.7, final_logit_softcapping=3.0)
BLOCK_CASES = {
    **{layout: (layout, {}) for layout, algorithm in LAYOUTS.items() if algorithm != "EAGLE3"},
    "default taps, scales, biases and a causal window": (
        "zlab-dflash",
        dict(WINDOW, attention_bias=True, dflash_config=dict(SCALES, target_layer_ids=None)),
    ),
    "a two-sided window inside a block of 32": (
        "zlab-dflash",
        dict(WINDOW, sliding_window=4, is_causal=False, dflash_config=dict(block_size=32)),
    ),
    "speculators' window, and the whole vocabulary": (
        "speculators-dflash",
        dict(transformer_layer_config=WINDOW, draft_vocab_size=264),
    ),
    "DFlash2 with speculators' window, and as many taps as rows": (
        "speculators-dflash2",
        dict(transformer_layer_config=WINDOW, conv_kernel_size=6, conv_group_size=1, sample_from_anchor=True),
    ),
    "DFlash2 with the published window, and one tap": (
        "zlab-dflash2",
        dict(WINDOW, is_causal=False, dflash_config=dict(SCALES, conv_kernel_size=1, conv_group_size=64)),
    ),
    "speculators' other switches": (
        "speculators-dspark",
        dict(
            transformer_layer_config=dict(WINDOW, model_type="llama", head_dim=None),
            sliding_window_non_causal=True,
            sample_from_anchor=False,
            confidence_head_with_markov=False,
        ),
    ),
}
EAGLE3_CASES = {
    **{layout: (layout, {}) for layout, algorithm in LAYOUTS.items() if algorithm == "EAGLE3"},
    "SpecForge's taps, and another width": (
        "specforge-eagle3",
        dict(
            eagle_config=dict(eagle_aux_hidden_state_layer_ids=[0, 4, 5]),
            hidden_size=48,
            target_hidden_size=64,
            fc_norm=True,
        ),
    ),
    "AngelSlim's taps, and the whole vocabulary": (
        "angelslim-eagle3",
        dict(aux_hidden_states_layer_ids=[0, 4, 5], draft_vocab_size=264),
    ),
    "norm_output set to false, and NVIDIA's nested norm": (
        "v3.1-eagle3",
        dict(norm_output=False, fc_norm=False, eagle_config=dict(norm_before_fc=True)),
    ),
    "a Qwen3 layer with a window, and speculators' norms": (
        "speculators-eagle3",
        dict(
            transformer_layer_config=dict(WINDOW, model_type="qwen3", layer_types=["sliding_attention"]),
            eagle_aux_hidden_state_layer_ids=None,
            norm_before_residual=True,
            norm_before_fc=True,
            norm_output=True,
        ),
    ),
}
NEAR_TWINS = (
    "speculators-dflash2",
    "DFlash2 with the published window, and one tap",
    "norm_output set to false, and NVIDIA's nested norm",
)


def on_one_device(cases):
    return [exhaustive(case, 1) if case in NEAR_TWINS else (case, 1) for case in cases]


@pytest.fixture(scope="module")
def target_folder(tmp_path_factory):
    return write_deep_target(tmp_path_factory.mktemp("deep"))


@functools.cache
def load_target(folder, devices):
    return forward.load(folder, tp_size=devices)


def load_both(folder, target_folder, devices, layout, overrides):
    """The target, our head and the authors'."""
    folder, target = write_head(folder, target_folder, layout, **overrides), load_target(target_folder, devices)
    fitted = fit_head(open_draft(folder), open_checkpoint(target_folder))
    assert fitted.config.algorithm == LAYOUTS[layout]
    return (
        target,
        load_head(fitted, target.config, target.runtime, progress=False),
        open_reference(folder, target_folder),
    )


def empty_caches(model):
    """Full of NaN, so that reading a slot that was never written shows."""
    layers = model.sharded.config
    cache = np.full((PAGES, model.sharded.kv_heads, PAGE_SIZE, 2 * layers.head_dim), np.nan, np.float32)
    return [jax.device_put(cache, sharding(model.runtime.mesh, *CACHE_AXES))] * layers.num_layers


def addresses(row, slots):
    return TABLE[row, slots // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE


@functools.cache
def features_of(target_folder, devices, layers):
    target, slots = load_target(target_folder, devices), np.arange(len(TOKENS))
    nodes = ForwardBatch(
        TOKENS, slots, addresses(0, slots), RaggedBatch(np.array([len(slots)]), TABLE[:1], slots + 1, 0 * slots)
    )
    return jax.jit(lambda model, *args: jnp.hstack(model(*args, feature_layers=layers)[1]))(
        target, nodes, empty_caches(target)
    )


def context(lengths):
    """The positions and KV slots of both sequences' features, with each slot from its length on skipped."""
    slots = np.arange(len(TOKENS))
    mapping = [
        np.where(slots < n, addresses(row, slots), PAGES * PAGE_SIZE) for row, n in zip(ROWS, lengths, strict=True)
    ]
    return ForwardBatch(None, np.tile(slots, 2), np.concatenate(mapping), None)


def run(program, *arguments):
    compiled = jax.jit(program).lower(*arguments).compile()
    assert "all-gather" not in compiled.as_text()  # Weights and KV stay where they are.
    return compiled(*arguments)


def check_logits(head, reference, ours, theirs):
    size, ours = theirs.shape[-1], np.asarray(ours)
    np.testing.assert_allclose(ours[..., :size], theirs, atol=2e-4, rtol=0)
    assert np.isneginf(ours[..., size:]).all()
    tokens = np.arange(size) if head.token_ids() is None else np.asarray(head.token_ids())[:size]
    np.testing.assert_array_equal(tokens, reference.token_of(torch.arange(size)))


@pytest.mark.parametrize(
    ("case", "devices"),
    [*on_one_device(BLOCK_CASES), ("zlab-dflash", 8), ("speculators-dspark", 8), ("speculators-dflash2", 8)],
)
@torch.no_grad()
def test_block_head_matches_its_authors_package(target_folder, tmp_path, case, devices):
    target, head, reference = load_both(tmp_path, target_folder, devices, *BLOCK_CASES[case])
    config = head.config
    anchors = [min(anchor, len(TOKENS) - config.block_size) for anchor in ANCHORS]
    positions, previous = np.array([anchors[0], 20, anchors[1]]), TOKENS[: 2 * config.depth]

    def draft(target, head, features, caches):
        _, caches = head.extend(target, Committed(context(anchors), jnp.tile(features, (2, 1))), caches)
        live = jnp.array([True, False, True])
        hidden, caches = head(target, *map(jnp.asarray, (TOKENS[positions], positions, TABLE)), live, caches)
        hidden = hidden[np.array(ROWS)].reshape(2 * config.depth, -1)
        bias = head.markov_bias(previous) if config.markov_rank else 0
        confidence = head.confidence(hidden, previous) if config.has_confidence else None
        return head.logits(target, hidden) + bias, confidence, caches

    features = features_of(target_folder, devices, head.feature_layers)
    logits, confidence, caches = run(draft, target, head, features, empty_caches(head))

    tokens, previous = torch.tensor(TOKENS).long(), torch.tensor(previous).long()
    blocks = [reference.blocks(reference.states(tokens), tokens, torch.tensor([anchor])) for anchor in anchors]
    hidden, expected = (torch.cat(parts, dim=1)[0] for parts in zip(*blocks, strict=True))
    is_dspark = config.algorithm == "DSPARK"
    check_logits(head, reference, logits, expected + (reference.markov_bias(previous) if is_dspark else 0))
    if BLOCK_CASES[case][0].endswith("dspark"):
        np.testing.assert_allclose(confidence, reference.confidence(hidden, previous), atol=1e-4)
    assert all(np.isnan(np.asarray(cache)[TABLE[1]]).all() for cache in caches), "the unused row wrote to its pages"


@pytest.mark.parametrize(("devices", "count"), [(1, 3), (8, 10), exhaustive(8, 40)])  # A shard has 33 tokens.
@torch.no_grad()
def test_dflash2_ranks_the_children_of_every_parent_by_speculators_scores(target_folder, tmp_path, devices, count):
    """The first request is greedy, and the second is sampled. Each depth's frontier is all the candidates above it."""
    overrides = dict(selector_top_k=count)
    target, head, reference = load_both(tmp_path, target_folder, devices, "speculators-dflash2", overrides)
    depths, temperature, seed, lengths = head.config.depth, 0.8, 7, np.array([11, 30])
    hidden = torch.randn((2, depths, 64), generator=torch.Generator().manual_seed(0))
    logits, anchors = reference.module.lm_head(hidden), torch.tensor([5, 200])
    highest = logits.topk(count)
    parents = torch.cat([anchors[:, None, None].expand(2, 1, count), highest.indices[:, :-1].flip(2)], dim=1)
    each_parent = [each[:, :, None].expand(-1, -1, count, -1) for each in (logits, hidden)]
    candidates, scores = reference.module.candidate_selector.select(*each_parent, parents)

    @jax.jit
    def draft(target, head, hidden, parents, children):
        settings = jnp.array([pack_settings(SamplingParams(temperature=each), seed) for each in (0, temperature)])
        unused = dict.fromkeys(("config", "page_table", "roots", "max_depths", "min_probs"))
        given = dict(lengths=jnp.array(lengths), settings=settings, logit_scales=jnp.ones(2))
        rank = head.ranker(
            target, DraftBatch(mesh=head.runtime.mesh, width=count, **given, **unused), parents[:, 0, 0], hidden
        )
        top = jax.lax.map(lambda depth: rank(parents[:, depth].ravel(), depth), jnp.arange(depths))
        steps = head.candidate_selector(*(each.reshape(2 * depths, -1) for each in (hidden, parents, children)))
        return steps, [each.reshape(depths, 2, count, -1).swapaxes(0, 1) for each in top]

    steps, (tokens, probs) = draft(target, head, hidden.numpy(), parents.int().numpy(), highest.indices.int().numpy())
    np.testing.assert_allclose(np.reshape(steps, scores.shape), scores - highest.values[:, :, None], atol=1e-4)

    keys = np.zeros(depths, np.uint32), np.full(depths, seed, np.uint32), lengths[1] + np.arange(depths)
    scores[1] += temperature * torch.tensor(np.array(gumbel_noise(*keys, highest.indices[1].numpy())))[:, None]
    best = scores.softmax(dim=3).topk(fan := min(count, MAX_FAN))
    coverage = logits.softmax(dim=2).gather(2, highest.indices).sum(dim=2)[..., None, None]
    np.testing.assert_array_equal(tokens[..., :fan], candidates.gather(3, best.indices))
    np.testing.assert_allclose(probs[..., :fan], coverage * best.values, atol=1e-4)
    assert (tokens[..., fan:] == -1).all()
    assert len(np.unique(tokens[0, 1:, :, 0])) > depths - 1, "no parent made a difference"


@pytest.mark.parametrize(("case", "devices"), [*on_one_device(EAGLE3_CASES), ("specforge-eagle3", 8)])
@torch.no_grad()
def test_eagle3_head_matches_its_authors_package_at_two_depths(target_folder, tmp_path, case, devices):
    target, head, reference = load_both(tmp_path, target_folder, devices, *EAGLE3_CASES[case])
    roots = np.array(ANCHORS)

    def draft(target, head, features, caches):
        next_tokens = np.tile(np.roll(TOKENS, -1), 2)
        fused, caches = head.extend(target, Committed(context(roots), jnp.tile(features, (2, 1)), next_tokens), caches)
        carry, logits = fused[roots], []
        for depth in range(2):
            slots = roots + 2 * depth  # As in a tree, a node's slot is not its position.
            batch = RaggedBatch(*map(jnp.array, ([1, 0, 1], TABLE, roots + 1, [2 * depth] * 2)))
            nodes = ForwardBatch(TOKENS[roots + depth + 1], roots + depth, addresses(np.array(ROWS), slots), batch)
            carry, caches = head(target, carry, nodes, [jnp.nan_to_num(caches[0], nan=9.0)] if depth else caches)
            logits.append(head.logits(target, carry))
        return jnp.stack(logits)

    logits = run(draft, target, head, features_of(target_folder, devices, head.feature_layers), empty_caches(head))
    tokens = torch.tensor(TOKENS).long()
    check_logits(head, reference, logits, reference.depths(reference.states(tokens), tokens, 2)[:, roots])
