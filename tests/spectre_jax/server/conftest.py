"""`client` talks to a server on the scripted `engine`. `real` is for what only a real engine can show."""

import concurrent.futures
import contextlib

import pytest
import transformers

from tests.support.chat_model import write_chat_model
from tests.support.engines import assert_every_page_free, deploy
from tests.support.http import gated, serving
from tests.support.scripted import ScriptedModel


@pytest.fixture(scope="session")
def chat_model(target_model, tmp_path_factory):
    return write_chat_model(target_model, tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def reference(chat_model):
    """The chat model's tokenizer, in `transformers`."""
    return transformers.PreTrainedTokenizerFast.from_pretrained(chat_model)


@pytest.fixture
def engine(chat_model):
    with contextlib.closing(ScriptedModel(chat_model)) as engine:
        yield engine


@pytest.fixture(scope="session")
def _shared_port():
    with serving(None) as client:
        yield client


@pytest.fixture
def client(_shared_port, engine):
    """Each test gets a new service, and may `restart` it with other options."""
    _shared_port.restart(engine)
    return _shared_port


@pytest.fixture(scope="session")
def real_engine(chat_model):
    """It has the shape of `plain`, and so shares its programs."""
    with contextlib.closing(deploy(chat_model)) as engine:
        yield engine


@pytest.fixture(scope="session")
def real(real_engine):
    with serving(real_engine) as client:
        yield client


@pytest.fixture
def gate(real_engine):
    assert_every_page_free(real_engine)  # Steps of an earlier test's request must not be counted.
    with gated(real_engine) as gate:
        yield gate


@pytest.fixture
def threads():
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        yield threads
