"""A schema that would overflow llguidance's stack gets a 400 on every route that takes one."""

import pytest

from tests.support.schemas import chain

DEEP = chain(1400, lambda schema: {"items": schema}, table="d", ref="#/d/{}")
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": DEEP}}}
TOOLS = {"tools": [{"type": "function", "function": {"name": "a", "parameters": DEEP}}], "tool_choice": "required"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"text": "Hi", "sampling_params": {"json_schema": DEEP}}),
        ("/v1/completions", {"prompt": "Hi", **FORMAT}),
        ("/v1/chat/completions", CHAT | FORMAT),
        ("/v1/chat/completions", CHAT | TOOLS),
    ],
)
def test_schema_deep_through_references_gets_a_400(client, engine, path, body):
    encode = engine.tokenizer.encode
    # The template shows the tools, which would not fit in the test model's context.
    engine.tokenizer.encode = lambda text, **options: encode(text[:50], **options)
    response = client.http.post(path, json=body)
    assert response.status_code == 400
    assert "levels deep through $ref" in response.json()["error"]["message"]
    assert client.http.get("/health_generate").status_code == 200
