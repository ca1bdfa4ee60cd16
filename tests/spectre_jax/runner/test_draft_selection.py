"""The device's choice of draft nodes: on cases worked by hand, and against the simulator's plain Python."""

import functools
import math
import random

import jax
import numpy as np
import pytest

from spectre_jax import SamplingParams
from spectre_jax.config.scheduler import LocalDrafterConfig, SchedulerConfig
from spectre_jax.core.batch import NO_SOURCE, Candidates, LocalDraft, Proposal, Source
from spectre_jax.core.request import PagedSequence, Request, SamplingMetadata
from spectre_jax.core.tree import MAX_DEPTH, TokenTree
from spectre_jax.runner.programs.merging import DraftNodes
from spectre_jax.runner.programs.requests import RequestState
from spectre_jax.runner.programs.selection import pack_proposal, select_drafts
from spectre_jax.tools.simulate import selection

CONFIG = SchedulerConfig(50, 4096, 16, 64, 4, 32, 8, (8, 32), local=LocalDrafterConfig(4), tree_nodes=128)
BASE = 60  # The ring of recent tokens wraps just past it.
SELECT = jax.jit(functools.partial(select_drafts, 8, CONFIG))
#  root ─ 10 ─ 12 ─ 14
#     │     └─ 13
#     └─ 11 ─ 12
TREE = TokenTree((10, 11, 12, 13, 12, 14), (-1, -1, 0, 0, 1, 2))


def offer(index, tree, committed=(), *, max_nodes=127, room=99, source=Source.REMOTE, hit_rate=0.5):
    tokens = [0] * BASE + list(committed)
    request = Request(
        index, PagedSequence(tokens), SamplingMetadata(SamplingParams(), 0), len(tokens) + room, index=index
    )
    return Candidates(request, source, BASE, tree, max_nodes, hit_rate)


def local_table(trees):
    """Every node has been run, in the order of the tree."""
    table = np.zeros((4, 128, 10), np.int32)
    for rows, tree in zip(table, trees, strict=False):
        own = rows[1 : 1 + len(tree)].T
        own[0], own[2], own[3] = tree.tokens, [*map(len, tree.paths())], np.add(tree.parents, 1)
        own[1], own[4] = np.float32(tree.probs).view(np.int32), np.arange(1, 1 + len(tree))
    return table


def proposal_of(offers, budget=999, **bounds):
    """Takes a local drafter's trees as candidates too."""
    local = [each.request for each in offers if each.source is Source.LOCAL]
    sent = [each for each in offers if each.source is not Source.LOCAL]
    return Proposal(sent, budget, local=LocalDraft(local, 31) if local else None, **bounds)


def on_device(*candidates, **bounds):
    """The first source, the draft and its nodes' sources, for each request that has an offer which holds."""
    length, max_length, recent = np.zeros(4, np.int32), np.zeros(4, np.int32), np.zeros((4, MAX_DEPTH), np.int32)
    for request, *_ in candidates:
        length[request.index], max_length[request.index] = len(request.sequence.tokens), request.max_len
        for position, token in enumerate(request.sequence.tokens):
            recent[request.index, position % MAX_DEPTH] = token
    state = RequestState(length, max_length, length, length, length, length, recent, length)
    local = local_table([each.tree for each in candidates if each.source is Source.LOCAL])
    _, buffer = pack_proposal(proposal_of(candidates, **bounds), CONFIG)
    counts, sources, nodes = map(np.asarray, SELECT(state, local, buffer))
    drafts = {}
    for index in np.flatnonzero(sources != NO_SOURCE):
        draft = DraftNodes.of(nodes[index, : counts[index]])
        tree = TokenTree(*(tuple(each.tolist()) for each in (draft.tokens, draft.parents, draft.probs.view("f4"))))
        assert draft.depths.tolist() == list(map(len, tree.paths()))
        masks = [int.from_bytes(words.tobytes(), "little") for words in draft.masks]
        assert masks == [sum(1 << node for node in path) for path in tree.paths()]
        drafts[index] = (sources[index], tree, draft.sources.tolist())
    return drafts


def draft_of(candidates, **bounds):
    return on_device(candidates, **bounds).get(0, (None, None))[1]


def chain(*probs):
    return TokenTree(tuple(range(len(probs))), tuple(range(-1, len(probs) - 1)), probs)


def sizes(*candidates, budget):
    return [len(tree) for _, tree, _ in on_device(*candidates, budget=budget).values()]


def test_committed_tokens_leave_their_subtree():
    assert draft_of(offer(0, TREE)) == TREE
    assert draft_of(offer(0, TREE, [10])) == TokenTree((12, 13, 14), (-1, -1, 0))
    assert draft_of(offer(0, TREE, [11])) == TokenTree.chain([12])
    assert draft_of(offer(0, TREE, [12])) is None


def test_node_that_is_ruled_out_takes_what_hangs_from_it_along():
    assert draft_of(offer(0, TREE), max_depth=1) == draft_of(offer(0, TREE, room=2)) == TokenTree((10, 11), (-1, -1))
    assert draft_of(offer(0, TREE, max_nodes=3)) == TokenTree((10, 11, 12), (-1, -1, 0))
    assert draft_of(offer(0, TREE), max_fan=1) == TokenTree.chain([10, 12, 14])
    for outside in (50, 2**32 - 1):
        assert draft_of(offer(0, TokenTree.chain([1, outside, 2]))) == TokenTree.chain([1])


def test_budget_goes_to_the_likeliest_nodes_of_the_batch():
    sure, unsure = offer(0, chain(0.99, 0.98, 0.9, 0.8, 0.3)), offer(1, chain(0.4, 0.1, 0.05))
    assert [sizes(sure, unsure, budget=budget) for budget in (0, 4, 5, 7, 9)] == [
        [0, 0],
        [4, 0],
        [4, 1],
        [5, 2],
        [5, 3],
    ]


def test_chances_count_from_the_last_committed_token():
    surprised = offer(0, chain(0.1, 0.09, 0.08), committed=[0])
    assert sizes(surprised, offer(1, chain(0.5, 0.4)), budget=2) == [2, 0]


def test_trees_without_chances_share_the_budget_evenly():
    assert sizes(*(offer(index, TokenTree.chain(range(9))) for index in range(3)), budget=9) == [3, 3, 3]


@pytest.mark.parametrize("probs", [(math.nan, 0.5, 0.2), (0.1, 0.9, math.inf), (-1.0, 0.0, 7.0)])
def test_chances_that_make_no_sense_still_give_the_start_of_the_tree(probs):
    assert draft_of(offer(0, chain(*probs)), budget=2) == TokenTree.chain([0, 1])


def merged(committed=(), bounds=None, **trees):
    """Returns the first source, and each path of the one request's draft with its source and its probability."""
    one = offer(0, TREE, committed)
    offers = [one._replace(source=Source[name.upper()], tree=tree) for name, tree in trees.items()]
    first, tree, sources = on_device(*offers, **bounds or {})[0]
    paths = [tuple(tree.tokens[node] for node in path) for path in tree.paths()]
    return first, dict(zip(paths, zip(sources, tree.probs, strict=True), strict=True))


def test_every_source_adds_its_paths_to_one_tree():
    first, paths = merged(
        remote=TokenTree((1, 2), (-1, 0), (0.5, 0.2)),
        local=TokenTree((1, 3, 4), (-1, -1, 0), (0.4, 0.2, 0.1)),
        lookup=TokenTree.chain((1, 2, 5), (0.9, 0.8, 0.7)),
    )
    assert first == Source.REMOTE
    assert {path: source for path, (source, _) in paths.items()} == {
        (1,): Source.REMOTE,
        (1, 2): Source.REMOTE,
        (3,): Source.LOCAL,
        (1, 4): Source.LOCAL,
        (1, 2, 5): Source.LOOKUP,
    }


@pytest.mark.parametrize("other", ["local", "lookup"])
def test_node_that_two_sources_offer_is_likelier_than_either_says(other):
    _, paths = merged(remote=TokenTree.chain((1, 2), (0.5, 0.25)), **{other: TokenTree.chain((1,), (0.6,))})
    assert paths[1,][1] == pytest.approx(1 - 0.5 * 0.4, rel=1e-3)
    assert paths[1, 2][1] == pytest.approx(0.8 * 0.5, rel=1e-3)


def test_drafter_that_is_sure_of_another_token_outweighs_only_a_doubtful_match():
    def best(match):
        return next(iter(merged(local=TokenTree.chain([1], (0.9,)), lookup=TokenTree.chain([2], (match,)))[1]))

    assert (best(0.6), best(0.98)) == ((1,), (2,))


def test_chains_stay_chains_where_the_flags_ask_for_those():
    trees = dict(local=TokenTree.chain((1, 2), (0.9, 0.1)), lookup=TokenTree.chain((1, 3, 4), (0.9, 0.85, 0.8)))
    assert list(merged(bounds=dict(max_fan=1), **trees)[1]) == [(1,), (1, 3), (1, 3, 4)]


def test_offer_that_has_rolled_back_leaves_the_others():
    for committed, source in (([10], Source.REMOTE), ([7], Source.LOOKUP)):
        first, paths = merged(committed, remote=TREE, lookup=TokenTree.chain([*committed, 3]))
        assert first == source
        assert (3,) in paths


def random_tree(rng, size, vocabulary, back):
    """Its probabilities are powers of two, so that float32 and float64 rank them alike."""
    tokens, parents, probs = [], [], []
    for node in range(size):
        parent = max(-1, node - rng.choice(back))
        taken = {token for token, other in zip(tokens, parents, strict=True) if other == parent}
        tokens.append(rng.choice([token for token in range(max(vocabulary, len(taken) + 1)) if token not in taken]))
        parents.append(parent)
        probs.append((probs[parent] if parent >= 0 else 1.0) / rng.choice([1, 1, 1, 2]))
    return TokenTree(tuple(tokens), tuple(parents), tuple(probs))


def random_offer(rng, index):
    tree = random_tree(
        rng, rng.choice([1, 5, 40, 256, 256, 256]), rng.choice([50, 51]), rng.choice([(1, 1, 1, 2, 5, 30), (3, 9, 30)])
    )
    tree = TokenTree(tree.tokens, tree.parents, tree.probs * rng.randint(0, 1))
    path = rng.choice([(), (), tree.paths()[0], rng.choice(tree.paths()[:40])])
    committed = [min(tree.tokens[node], 49) for node in path] + [9] * (rng.random() < 0.1)
    most = rng.choice([1, 3, 31, 127, 127, 127])
    return offer(index, tree, committed, max_nodes=most, room=rng.choice([1, 3, 99, 99]), hit_rate=1.0)


def in_simulator(offers, **bounds):
    committed = {each.request: each.request.sequence.tokens for each in offers}
    local = {each.request: each.tree for each in offers if each.source is Source.LOCAL}
    drafts = selection.select_drafts(
        proposal_of(offers, **bounds), committed, CONFIG, lambda own: [*map(local.get, own)]
    )
    return {request.index: draft for request, draft in drafts.items()}


def test_device_and_simulator_choose_the_same_nodes():
    sizes = []
    for seed in range(200):
        rng = random.Random(seed)
        offers = [random_offer(rng, index) for index in range(rng.randint(1, 4))]
        bounds = dict(max_depth=rng.choice([2, 31, 31]), max_fan=rng.choice([1, 2, 31, 31]))
        bounds["budget"] = rng.choice([rng.randint(0, 40), 200])
        expected = in_simulator(offers, **bounds)
        assert on_device(*offers, **bounds) == expected, seed
        sizes += [len(tree) for _, tree, _ in expected.values()]
    assert sum(sizes) > 500
    assert max(sizes) == 127


def test_device_and_simulator_merge_alike():
    """Few tokens make many paths coincide. Near-ties may be ordered either way, so it compares by path."""
    shared = 0
    for seed in range(100):
        rng = random.Random(seed)
        trees = {name: random_tree(rng, rng.choice([3, 14]), 2, (1, 2, 3)) for name in ("remote", "local")}
        trees["lookup"] = random_tree(rng, 6, 2, (1,))
        trees.pop(rng.choice([*trees, None]), None)
        one = offer(0, TREE)
        offers = [one._replace(source=Source[name.upper()], tree=tree) for name, tree in trees.items()]
        first, tree, sources = in_simulator(offers)[0]
        paths = [tuple(tree.tokens[node] for node in path) for path in tree.paths()]
        expected = {
            path: (sources[n], pytest.approx(tree.probs[n], rel=0.01, abs=1e-5)) for n, path in enumerate(paths)
        }
        assert merged(**trees) == (first, expected), seed
        shared += sum(map(len, trees.values())) - len(tree)
    assert shared > 200
