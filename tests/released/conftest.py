import json
from pathlib import Path

import pytest

from tests.released import servers


@pytest.fixture(scope="session")
def record():
    return json.loads(Path(__file__).with_name("record.json").read_text())


@pytest.fixture(scope="session")
def chat_model(target_model, tmp_path_factory):
    from tests.support.chat_model import write_chat_model

    return write_chat_model(target_model, tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def drafter(draft_model):
    with servers.serve_drafter(servers.ROOT, draft_model) as server:
        yield server
