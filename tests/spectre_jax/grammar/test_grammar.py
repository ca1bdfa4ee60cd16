"""Masks for the nodes of a tree, on a vocabulary with a token for each byte."""

import json

import numpy as np
import pytest

from spectre_jax import SpectreError
from spectre_jax.core.params import Constraint
from spectre_jax.core.tree import ROOT, TokenTree
from spectre_jax.grammar.matcher import check_grammar
from tests.support.checkpoints import EOS

ANSWER = json.dumps({"enum": ["yes", "yet", "no"]})


def compiled(vocabulary, schema=ANSWER, stop_ids=(EOS,), after=None, kind="json_schema"):
    source = check_grammar(Constraint(kind, schema), after_thinking=after is not None)
    return vocabulary.grammars.load(source, stop_ids=frozenset(stop_ids), after=after)


def allowed(vocabulary, masks):
    """For each node, the characters that may follow, with $ for a token that has none."""
    ids = {node: np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")) for node, mask in masks.items()}
    return {node: "".join(sorted(vocabulary.tokenizer.decode([int(i)]) or "$" for i in ids[node])) for node in ids}


def test_each_node_is_masked_by_its_own_path_and_draft_tokens_leave_no_trace(vocabulary):
    grammar, encode = compiled(vocabulary), vocabulary.tokenizer.encode
    tree = TokenTree((*encode('ynxeoy"'), EOS), (-1, -1, -1, 0, 1, 2, 4, 6))
    expected = {ROOT: "ny", 0: "e", 1: "o", 3: "st", 4: '"', 6: "$"}
    assert allowed(vocabulary, grammar.masks(encode('"'), tree)) == expected
    assert allowed(vocabulary, grammar.masks(encode('"ye'), TokenTree())) == {ROOT: "st"}


def test_output_is_free_but_for_its_end_until_the_thinking_ends_even_inside_a_draft(vocabulary):
    encode = vocabulary.tokenizer.encode
    grammar = compiled(vocabulary, after=encode("!")[0])
    masks = grammar.masks(encode("hm"), TokenTree.chain(encode('m!"n')))
    for thinking in (masks.pop(ROOT), masks.pop(0)):
        assert np.flatnonzero(np.unpackbits(thinking.view(np.uint8), bitorder="little")[:264] == 0).tolist() == [EOS]
    assert allowed(vocabulary, masks) == {1: '\n"', 2: "ny", 3: "o"}
    assert allowed(vocabulary, grammar.masks(encode("hmm!\n\n"), TokenTree())) == {ROOT: '"'}


def test_white_space_is_bounded(vocabulary):
    grammar, encode = compiled(vocabulary, '{"type": "array"}'), vocabulary.tokenizer.encode
    assert " " in allowed(vocabulary, grammar.masks(encode("["), TokenTree()))[ROOT]
    spaces = 1
    while " " in allowed(vocabulary, grammar.masks(encode("[" + " " * spaces), TokenTree()))[ROOT]:
        spaces += 1
        assert spaces <= 64


def test_document_ends_only_with_the_requests_own_stop_tokens(vocabulary):
    encode = vocabulary.tokenizer.encode
    grammar = compiled(vocabulary, stop_ids=encode("#"))
    assert allowed(vocabulary, grammar.masks(encode('"no"'), TokenTree())) == {ROOT: "#"}


def test_matcher_that_has_failed_fails_the_request(vocabulary):
    grammar = compiled(vocabulary)
    assert grammar.masks(vocabulary.tokenizer.encode("x"), TokenTree()) == {}
    assert isinstance(grammar.failure([5]), SpectreError)


@pytest.mark.parametrize(
    "schema", [{"type": "colour"}, {"$ref": "#/nowhere"}, {"minimum": 3, "maximum": 2, "type": "integer"}]
)
def test_schema_that_cannot_be_followed_is_refused(vocabulary, schema):
    with pytest.raises(SpectreError, match="json_schema"):
        compiled(vocabulary, json.dumps(schema))
