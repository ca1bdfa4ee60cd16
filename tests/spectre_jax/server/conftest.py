import contextlib

import pytest
import transformers

from tests.support.chat_model import write_chat_model
from tests.support.engines import assert_every_page_free, deploy
from tests.support.http import Gate, serving


@pytest.fixture(scope="session")
def chat_model(target_model, tmp_path_factory):
    return write_chat_model(target_model, tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def chatty(chat_model):
    """An engine of the chat model. It has the target's weights, so it is also a perfect drafter."""
    with contextlib.closing(deploy(chat_model, draft_port=0)) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def client(plain):
    with serving(plain) as client:
        yield client


@pytest.fixture(scope="module")
def chat_client(chatty):
    with serving(chatty) as client:
        yield client


@pytest.fixture
def gate(plain, monkeypatch):
    assert_every_page_free(plain)  # Steps of an earlier test's request must not be counted.
    gate = Gate(plain, monkeypatch)
    yield gate
    gate.allow()


@pytest.fixture(scope="session")
def reference(chat_model):
    """The chat model's tokenizer, in `transformers`."""
    return transformers.PreTrainedTokenizerFast.from_pretrained(chat_model)
