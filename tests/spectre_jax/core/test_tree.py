import pytest

from spectre_jax.core.tree import TokenTree

#  root ─ 10 ─ 12 ─ 14
#     │     └─ 13
#     └─ 11 ─ 12
TREE = TokenTree((10, 11, 12, 13, 12, 14), (-1, -1, 0, 0, 1, 2))


def test_paths_and_spine_follow_parents():
    assert TREE.paths() == [(0,), (1,), (0, 2), (0, 3), (1, 4), (0, 2, 5)]
    assert TREE.spine() == [10, 12, 14]
    assert TREE.spine(1) == [12]


def test_committed_tokens_lead_to_a_node_that_has_something_below_it():
    assert [TREE.tip(tokens) for tokens in ([], [10], [11], [10, 12], [12], [11, 12])] == [-1, 0, 1, 2, None, None]
    assert [TREE.count_below(tip, 9) for tip in (-1, 0, 1, 2)] == [6, 3, 1, 1]
    assert TREE.count_below(0, 2) == 2


def test_tree_can_hang_from_a_chain():
    assert TokenTree((1, 2), (-1, -1)).behind([8, 9]) == TokenTree((8, 9, 1, 2), (-1, 0, 1, 1))


@pytest.mark.parametrize(("tokens", "parents"), [((1,), ()), ((1,), (0,)), ((1,), (-2,)), ((1, 1), (-1, -1))])
def test_malformed_tree_is_refused(tokens, parents):
    with pytest.raises(ValueError, match=r"parent|siblings"):
        TokenTree(tokens, parents)


def test_chain_is_cut_as_any_tree_is():
    chain = TokenTree.chain([1, 2, 3])
    assert [chain.tip(tokens) for tokens in ([], [1, 2], [1, 3], [1, 2, 3, 4])] == [-1, 1, None, None]
    assert [chain.count_below(tip, 2) for tip in (-1, 0, 1)] == [2, 2, 1]
