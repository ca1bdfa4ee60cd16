from pathlib import Path

import pytest

from spectre_jax.core.errors import InputError
from spectre_jax.frontend.chat import Conversation
from spectre_jax.weights.tokenizer import Tokenizer

HI = [{"role": "user", "content": "Hi"}]
# As Qwen3.8's template does, it takes three efforts and raises on the others.
CHOOSY = """{% set effort = reasoning_effort | default('xhigh') %}
{%- if effort not in ('xhigh', 'medium', 'low') %}{{ raise_exception('Unexpected effort') }}{% endif %}
{{- messages[0].content }} {{ 'none' if enable_thinking is false else effort }}"""
OFF_BY_DEFAULT = "{{ messages[0].content }} {{ enable_thinking is true }}"


@pytest.fixture
def render(target_model):
    return lambda **fields: Conversation(messages=HI, **fields).render(Tokenizer(Path(target_model)))[0]


def test_template_gets_the_nearest_effort_that_it_takes(render):
    asked = [None, "none", "minimal", "low", "medium", "high", "xhigh", "max"]
    given = ["xhigh", "none", "low", "low", "medium", "xhigh", "xhigh", "xhigh"]
    assert [render(template=CHOOSY, effort=effort) for effort in asked] == [f"Hi {effort}" for effort in given]


def test_effort_turns_thinking_on_unless_a_variable_says_otherwise(render):
    assert render(template=OFF_BY_DEFAULT) == "Hi False"
    assert render(template=OFF_BY_DEFAULT, effort="low") == "Hi True"
    assert render(template=OFF_BY_DEFAULT, effort="low", variables={"enable_thinking": False}) == "Hi False"


def test_effort_that_is_given_as_a_variable_is_not_changed(render):
    with pytest.raises(InputError, match="Unexpected effort"):
        render(template=CHOOSY, variables={"reasoning_effort": "high"})
