"""The hub's real client, against a hub of our own on loopback."""

import hashlib
import http.server
import json
import threading
from pathlib import Path

import huggingface_hub
import pytest

from spectre_jax import SpectreError
from spectre_jax.config.options import EngineOptions
from spectre_jax.weights.checkpoint import open_checkpoint, read_config

REPO, COMMIT = "some/model", "c" * 40
LOADED_BY_TRANSFORMERS = ["*config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors"]


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        name = path.partition("/resolve/")[2].partition("/")[2]
        if "/tree/" in path:
            listing = [dict(type="file", path=each, size=len(files[each]), oid=digest(files[each])) for each in files]
            self.answer(200, json.dumps(listing).encode())
        elif not name:
            self.answer(200, json.dumps(dict(id=REPO, sha=COMMIT)).encode())
        elif self.server.refusal or name not in files:
            status, code = self.server.refusal or (404, "EntryNotFound")
            self.answer(status, b"{}", {"X-Error-Code": code})
        else:
            self.server.asked.add(name)
            self.answer(200, files[name], {"ETag": digest(files[name])})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(target_model, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {file.name: file.read_bytes() for file in Path(target_model).iterdir()}
        server.files |= {"LICENSE": b"terms", "additional_chat_templates/tool_use.jinja": b"{{ tools }}"}
        server.refusal = None
        server.asked = set()
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_companions_come_first_and_the_weights_without_a_bar(hub, capfd):
    hub.files["special_tokens_map.json"] = b"{}"
    checkpoint = open_checkpoint(REPO)
    assert hub.asked == hub.files.keys() - {"model.safetensors"}
    assert "lm_head.weight" in checkpoint.tensors()
    assert capfd.readouterr().err == ""


def test_offline_start_needs_no_more_than_transformers_leaves_in_the_cache(hub, monkeypatch):
    folder = Path(huggingface_hub.snapshot_download(REPO, allow_patterns=LOADED_BY_TRANSFORMERS))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "lm_head.weight" in open_checkpoint(REPO).tensors()
    assert "LICENSE" not in hub.asked

    (folder / "chat_template.jinja").unlink()  # Without it, chat would be wrong.
    with pytest.raises(SpectreError, match=r"chat_template\.jinja"):
        open_checkpoint(REPO)


def test_shards_without_an_index_are_fetched(hub):
    hub.files["model-00001-of-00001.safetensors"] = hub.files.pop("model.safetensors")
    assert "lm_head.weight" in open_checkpoint(REPO).tensors()


@pytest.mark.parametrize(("refusal", "cause"), [((401, "GatedRepo"), "gated"), ((401, "RepoNotFound"), "private")])
def test_model_that_needs_a_token_says_so(hub, refusal, cause):
    hub.refusal = refusal
    with pytest.raises(SpectreError, match=f"{cause}.*HF_TOKEN"):
        open_checkpoint(REPO)


@pytest.mark.parametrize("read", [open_checkpoint, read_config])
def test_modelopt_is_named_before_the_weights_are_fetched(hub, read):
    hub.files["hf_quant_config.json"] = json.dumps({"quantization": {"quant_algo": "FP8"}}).encode()
    with pytest.raises(SpectreError, match="ModelOpt"):
        read(REPO, EngineOptions())
    assert "model.safetensors" not in hub.asked
