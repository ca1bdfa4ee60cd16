"""The device's choice of draft nodes: on cases worked by hand, and against the simulator's plain Python."""

import functools
import math
import random

import jax
import numpy as np
import pytest

from spectre_jax import SamplingParams
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import NO_SOURCE, Candidates, Proposal, Source
from spectre_jax.core.request import PagedSequence, Request, SamplingMetadata
from spectre_jax.core.tree import MAX_DEPTH, TokenTree
from spectre_jax.runner.programs.requests import RequestState
from spectre_jax.runner.programs.selection import DraftNodes, pack_proposal, select_drafts
from spectre_jax.tools.simulate import selection

CONFIG = SchedulerConfig(50, 4096, 16, 64, 4, 32, 8, (8, 32))
BASE = 60  # The ring of recent tokens wraps just past it.
SELECT = jax.jit(functools.partial(select_drafts, 8, CONFIG))
#  root ─ 10 ─ 12 ─ 14
#     │     └─ 13
#     └─ 11 ─ 12
TREE = TokenTree((10, 11, 12, 13, 12, 14), (-1, -1, 0, 0, 1, 2))


def offer(index, tree, committed=(), *, max_nodes=31, room=99, source=Source.REMOTE, hit_rate=0.5):
    tokens = [0] * BASE + list(committed)
    request = Request(
        index, PagedSequence(tokens), SamplingMetadata(SamplingParams(), 0), len(tokens) + room, index=index
    )
    return Candidates(request, source, BASE, tree, max_nodes, hit_rate)


def on_device(*candidates, budget=99, **bounds):
    """The source and the draft of each request whose candidates hold."""
    length, max_length, recent = np.zeros(4, np.int32), np.zeros(4, np.int32), np.zeros((4, MAX_DEPTH), np.int32)
    for request, *_ in candidates:
        length[request.index], max_length[request.index] = len(request.sequence.tokens), request.max_len
        for position, token in enumerate(request.sequence.tokens):
            recent[request.index, position % MAX_DEPTH] = token
    state = RequestState(length, max_length, length, length, length, length, recent, length)
    counts, sources, nodes = map(
        np.asarray, SELECT(state, None, pack_proposal(Proposal(candidates, budget, **bounds), 8, CONFIG))
    )
    drafts = {}
    for index in np.flatnonzero(sources != NO_SOURCE):
        draft = DraftNodes(*(tuple(field) for field in nodes[:, index, : counts[index]].tolist()))
        tree = TokenTree(draft.tokens, draft.parents)
        assert draft.depths == tuple(map(len, tree.paths()))
        assert draft.masks == tuple(sum(1 << node for node in path) for path in tree.paths())
        drafts[index] = (sources[index], tree)
    return drafts


def draft_of(candidates, **bounds):
    return on_device(candidates, **bounds).get(0, (None, None))[1]


def chain(*probs):
    return TokenTree(tuple(range(len(probs))), tuple(range(-1, len(probs) - 1)), probs)


def sizes(*candidates, budget):
    return [len(tree) for _, tree in on_device(*candidates, budget=budget).values()]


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


def test_second_source_stands_in_only_where_the_first_has_rolled_back():
    for committed, source in (([10], Source.REMOTE), ([7], Source.LOOKUP)):
        lookup = offer(0, TokenTree.chain([*committed, 3]), committed, source=Source.LOOKUP)
        assert on_device(offer(0, TREE, committed), lookup)[0][0] == source


def random_offer(rng, index):
    """Its chances are powers of two, so that float32 and float64 rank them alike."""
    tokens, parents, probs = [], [], []
    for node in range(rng.choice([1, 5, 40, 256])):
        parent = max(-1, node - rng.choice([1, 1, 1, 2, 5, 30]))
        taken = {token for token, other in zip(tokens, parents, strict=True) if other == parent}
        tokens.append(rng.choice([token for token in range(51) if token not in taken]))
        parents.append(parent)
        probs.append((probs[parent] if parent >= 0 else 1.0) / rng.choice([1, 1, 1, 2]))
    tree = TokenTree(tuple(tokens), tuple(parents), tuple(probs) * rng.randint(0, 1))
    path = rng.choice([(), tree.paths()[0], rng.choice(tree.paths()[:40])])
    committed = [min(tokens[node], 49) for node in path] + [9] * (rng.random() < 0.1)
    return offer(index, tree, committed, max_nodes=rng.choice([1, 3, 31]), room=rng.choice([1, 3, 99, 99]))


def test_device_and_simulator_choose_the_same_nodes():
    chosen = 0
    for seed in range(200):
        rng = random.Random(seed)
        candidates = [random_offer(rng, index) for index in range(rng.randint(1, 4))]
        bounds = dict(budget=rng.randint(0, 40), max_depth=rng.choice([2, 31, 31]), max_fan=rng.choice([1, 2, 31]))
        committed = {each.request: each.request.sequence.tokens for each in candidates}
        expected = selection.select_drafts(Proposal(candidates, **bounds), committed, CONFIG)
        assert on_device(*candidates, **bounds) == {request.index: draft for request, draft in expected.items()}, seed
        chosen += sum(len(tree) for _, tree in expected.values())
    assert chosen > 500
