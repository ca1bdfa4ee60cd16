"""Schemas that are deep through references get refused before llguidance can overflow its stack on them."""

import itertools
import json
import random

import pytest

from spectre_jax.core.errors import InputError
from spectre_jax.core.params import Constraint
from spectre_jax.core.tree import TokenTree
from spectre_jax.grammar.matcher import check_grammar
from spectre_jax.grammar.schema_limits import MAX_DEPTH, longest_path_bound, resolve_references
from tests.support.checkpoints import EOS
from tests.support.schemas import chain

SPELLINGS = {
    "pointer": {},
    "definitions": {"table": "definitions", "ref": "#/definitions/{}"},
    "outside the keywords": {"table": "components", "ref": "#/components/{}"},
    "escapes": {"name": "a/~ é{}", "ref": "#/%24defs/a~1~0%20%C3%A9{}"},
    "anchor": {"label": ("$anchor", "a{}"), "ref": "#a{}"},
    "old anchor": {"label": ("$id", "#a{}"), "ref": "#a{}"},
    "relative id": {"label": ("$id", "a{}.json"), "ref": "./a{}.json"},
    "urn": {"label": ("$id", "urn:a:{}"), "ref": "urn:a:{}#"},
}
LINKS = {
    "bare": lambda ref: ref,
    "allOf": lambda ref: {"allOf": [ref]},
    "anyOf": lambda ref: {"anyOf": [{"type": "null"}, ref]},
    "prefixItems": lambda ref: {"prefixItems": [ref]},
    "a property named as a keyword": lambda ref: {"properties": {"$defs": ref}},
    "additionalProperties": lambda ref: {"additionalProperties": ref},
}


def accepts(vocabulary, schema, value):
    grammar = vocabulary.grammars.load(
        check_grammar(Constraint("json_schema", json.dumps(schema))), stop_ids=frozenset([EOS])
    )
    masks = grammar.masks(vocabulary.tokenizer.encode(json.dumps(value)), TokenTree())
    return any(mask[EOS // 32] >> EOS % 32 & 1 for mask in masks.values())


def assert_too_deep(schema):
    with pytest.raises(InputError, match=f"limit is {MAX_DEPTH}"):
        resolve_references(schema)


@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)
def test_each_spelling_of_a_reference_is_followed_and_limited(vocabulary, spelling):
    assert accepts(vocabulary, chain(2, **spelling), [[None]])
    assert not accepts(vocabulary, chain(2, **spelling), [[1]])
    assert_too_deep(chain(1400, **spelling))


@pytest.mark.parametrize("link", LINKS.values(), ids=LINKS)
def test_chain_through_any_keyword_is_limited(link):
    assert_too_deep(chain(1400, link))


def test_few_references_of_many_levels_are_limited():
    def tall(schema):
        for _ in range(60):
            schema = {"items": schema}
        return schema

    assert_too_deep(chain(40, tall))


def test_long_cycle_is_limited_even_with_a_short_way_to_each_member():
    schema = chain(1400)
    schema["$defs"]["1400"] = {"anyOf": [{"$ref": f"#/$defs/{index}"} for index in range(1400)]}
    assert_too_deep(schema)


def test_levels_that_are_entered_again_by_reference_count_again():
    schema = {"anyOf": [{"$ref": "#" + "/items" * level} for level in range(100)]}
    for _ in range(100):
        schema = {"items": schema}
    assert_too_deep(schema)


def test_schema_at_the_limit_compiles(vocabulary):
    links = (MAX_DEPTH - 2) // 2
    assert accepts(vocabulary, chain(links), [[]])
    assert_too_deep(chain(links + 1))


def test_recursive_schemas_work(vocabulary):
    tree = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}}
    assert accepts(vocabulary, tree, {"kids": [{"kids": [{}]}]})
    assert not accepts(vocabulary, tree, {"kids": [{"kids": [1]}]})
    kinds = {f"k{i}": {"type": "array", "prefixItems": [{"const": i}], "items": {"$ref": "#"}} for i in range(300)}
    syntax = {"$defs": kinds, "anyOf": [{"$ref": f"#/$defs/{name}"} for name in kinds]}
    assert accepts(vocabulary, syntax, [7, [299, [0]]])


def test_each_resource_has_its_own_definitions(vocabulary):
    def resource(kind):
        return {"$id": f"https://a.invalid/{kind}", "$defs": {"x": {"type": kind}}, "$ref": "#/$defs/x"}

    schema = {"type": "array", "prefixItems": [resource("null"), resource("integer")]}
    assert accepts(vocabulary, schema, [None, 1])
    assert not accepts(vocabulary, schema, [None, None])


def test_data_and_unused_definitions_are_not_followed(vocabulary):
    data = {"$ref": "#/nowhere", "$id": "a", "id": "b"}
    assert accepts(vocabulary, {"const": data, "$defs": {"unused": {"$ref": "#/nowhere"}}}, data)
    assert not accepts(vocabulary, {"properties": {"id": {"type": "null"}}}, {"id": 1})


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "other.json"},
        {"$ref": "//["},
        {"$ref": "#/\ud800", "\ud800": {}},
        {"$id": "a" * 3000},
        json.loads('{"items":' * 200 + "{}" + "}" * 200),
    ],
)
def test_malformed_schema_is_refused(schema):
    with pytest.raises(InputError, match="json_schema"):
        resolve_references(schema)


def test_bound_is_never_below_the_longest_path_and_is_exact_without_cycles():
    def longest(graph, weights, path):
        onward = (longest(graph, weights, [*path, other]) for other in graph[path[-1]] if other not in path)
        return weights[path[-1]] + max(onward, default=0)

    coin = random.Random(0)
    for acyclic, _ in itertools.product((False, True), range(200)):
        graph = {i: {j for j in range(i if acyclic else 8) if coin.random() < 0.25} for i in range(8)}
        weights = {i: coin.randint(1, 9) for i in graph}
        exact = max(longest(graph, weights, [start]) for start in graph)
        bound = longest_path_bound(graph, weights)
        assert bound == exact if acyclic else bound >= exact


@pytest.mark.parametrize(
    "place",
    [
        lambda pattern: {"type": "string", "pattern": pattern},
        lambda pattern: {"patternProperties": {pattern: {}}},
        lambda pattern: {"$ref": "#/parts/a", "parts": {"a": {"items": {"pattern": pattern}}}},
    ],
)
def test_pattern_may_have_2048_characters_and_no_more(place):
    check_grammar(Constraint("json_schema", json.dumps(place("ab" * 1024))))
    with pytest.raises(InputError, match="pattern of 2049 characters"):
        check_grammar(Constraint("json_schema", json.dumps(place("ab" * 1024 + "c"))))
