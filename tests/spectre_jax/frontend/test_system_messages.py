from pathlib import Path

import pytest

from spectre_jax.core.errors import InputError
from spectre_jax.frontend.chat import Conversation
from spectre_jax.weights.tokenizer import Tokenizer

SHOW = "{{ m.role }}:{{ m.content }};"
EVERY = "{% for m in messages %}" + SHOW + "{% endfor %}"
FIRST = "{% for m in messages %}{% if m.role != 'system' or loop.first %}" + SHOW + "{% endif %}{% endfor %}"
REFUSES = FIRST.replace("{% endif %}", "{% else %}{{ raise_exception('too late') }}{% endif %}")
NONE = FIRST.replace(" or loop.first", "")
MESSAGES = [
    {"role": role, "content": text}
    for role, text in (("system", "A"), ("developer", "B"), ("user", "Hi"), ("system", "C"), ("user", "So?"))
]


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (EVERY, "system:A;system:B;user:Hi;system:C;user:So?;"),
        (FIRST, "system:A\n\nB\n\nC;user:Hi;user:So?;"),
        (REFUSES, "system:A\n\nB\n\nC;user:Hi;user:So?;"),
        (NONE, "user:A\n\nB\n\nC\n\nHi;user:So?;"),
    ],
    ids=["every", "first", "refuses", "none"],
)
def test_every_system_message_reaches_the_model(target_model, template, prompt):
    assert Conversation(messages=MESSAGES, template=template).render(Tokenizer(Path(target_model)))[0] == prompt


def test_system_message_that_has_no_way_to_the_model_is_an_error(target_model):
    conversation = Conversation(messages=MESSAGES[:1], template=NONE)
    with pytest.raises(InputError, match="leaves out system messages"):
        conversation.render(Tokenizer(Path(target_model)))
