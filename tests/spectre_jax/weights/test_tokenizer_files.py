"""Tokenizers whose files are laid out in other ways, against `transformers` on the same folder."""

import base64
import hashlib
import json
from pathlib import Path

import llguidance
import pytest
import tokenizers
import transformers

from convert.conversion import convert
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import InputError
from spectre_jax.weights.checkpoint import open_checkpoint
from spectre_jax.weights.tokenizer import Tokenizer
from tests.support.checkpoints import edited_copy
from tests.support.sweeps import slow

TEXTS = ["<think>\nso  it's 2024</think> a<end>", " ab <end>  <eos>\r\n\n", "e\u0301 日本 <|endoftext|>the cat's 12"]


def declared(content, special=False, **flags):
    return dict(content=content, lstrip=False, rstrip=False, normalized=False, special=special) | flags


def with_settings(folder, **settings):
    file = Path(folder, "tokenizer_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def assert_as_transformers(folder, reference=None):
    ours = Tokenizer(open_checkpoint(str(folder)))
    theirs = transformers.AutoTokenizer.from_pretrained(reference or folder)
    assert ours.vocab_size == len(theirs)
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        for skip in (True, False):
            assert ours.decode(ids, skip_special_tokens=skip) == theirs.decode(ids, skip_special_tokens=skip)
    return ours


ADDED = {"256": declared("<eos>", True), "258": declared("</think>"), "257": declared("<think>")}
DECLARATIONS = {
    "added_tokens_decoder": dict(added_tokens_decoder=ADDED | {"259": declared("<end>", True, lstrip=True)}),
    "other flags than in tokenizer.json": dict(added_tokens_decoder={"256": declared("<eos>", True, rstrip=True)}),
    "a token of the vocabulary": dict(added_tokens_decoder=ADDED | {"64": declared("a", True)}),
    "only by its role": dict(eos_token="<end>"),
    "only as an additional token": dict(additional_special_tokens=["<end>"]),
}


@pytest.mark.parametrize("declaration", DECLARATIONS)
def test_tokens_that_tokenizer_json_lacks_are_added_and_keep_the_fingerprint(target_model, tmp_path, declaration):
    with_settings(edited_copy(target_model, tmp_path), **DECLARATIONS[declaration])
    tokenizer = assert_as_transformers(tmp_path)
    # The drafter protocol's fingerprint is of the vocabulary in tokenizer.json.
    pieces = json.loads((tmp_path / "tokenizer.json").read_text())["model"]["vocab"]
    shared = json.dumps(sorted((index, piece) for piece, index in pieces.items()))
    assert tokenizer.fingerprint == hashlib.sha256(shared.encode()).hexdigest()


def test_declared_token_reaches_grammars_and_may_end_an_answer(target_model, tmp_path):
    with_settings(edited_copy(target_model, tmp_path), **DECLARATIONS["added_tokens_decoder"], eos_token="<end>")
    checkpoint = open_checkpoint(str(tmp_path))
    assert checkpoint.eos_ids == {256, 259}
    for_grammars = llguidance.LLTokenizer(Tokenizer(checkpoint).definition, 264, [256])
    assert for_grammars.decode_str([257, 258]) == "<think></think>"


def test_older_file_of_added_tokens_is_read_and_converted(target_model, tmp_path):
    source = edited_copy(target_model, tmp_path / "source")
    Path(source, "added_tokens.json").write_text(json.dumps({"</think>": 258, "<think>": 257}))
    assert assert_as_transformers(source).encode("<think>") == [257]
    convert(source, str(tmp_path / "out"), EngineOptions())
    assert_as_transformers(tmp_path / "out", source)


@pytest.mark.parametrize("entries", [[], {"x": declared("a")}, {"300": 5}, {"300": declared("b", "yes")}])
def test_malformed_declaration_is_named(target_model, tmp_path, entries):
    with_settings(edited_copy(target_model, tmp_path), added_tokens_decoder=entries or ["a"])
    with pytest.raises(InputError, match="added token"):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize("kind", ["Qwen2Tokenizer", slow("GPT2Tokenizer")])
def test_vocabulary_and_merges_serve_without_tokenizer_json(target_model, tmp_path, kind):
    source = Path(edited_copy(target_model, tmp_path / "source", model_type="llama" if "GPT" in kind else "qwen3"))
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([*TEXTS, "2024 12 12"] * 2, 300, show_progress=False, special_tokens=["<|endoftext|>"])
    trained.save_model(str(source))
    (source / "tokenizer.json").unlink()
    added = {str(trained.get_vocab_size()): declared("<think>")}
    (source / "tokenizer_config.json").write_text(json.dumps(dict(tokenizer_class=kind, added_tokens_decoder=added)))
    tokenizer = assert_as_transformers(source)
    convert(str(source), str(tmp_path / "out"), EngineOptions())
    assert assert_as_transformers(tmp_path / "out", source).fingerprint == tokenizer.fingerprint

    merges = source / "merges.txt"
    merges.write_bytes(merges.read_bytes().replace(b"\n", b" \r\n \r\n"))
    assert Tokenizer(source).encode(TEXTS[2]) == tokenizer.encode(TEXTS[2])
    merges.write_text("")
    with pytest.raises(InputError, match=r"merges\.txt is empty"):
        Tokenizer(source)


@pytest.mark.slow
def test_tokenizer_that_only_transformers_reads_converts(target_model, tmp_path, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    source = Path(edited_copy(target_model, tmp_path / "source", model_type="llama"))
    pieces = [*(bytes([byte]) for byte in range(256)), b"th", b"the"]
    ranks = "".join(f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces))
    (source / "tokenizer.model").write_text(ranks)
    (source / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="run `spectre convert`"):
        Tokenizer(open_checkpoint(str(source)))
    convert(str(source), str(tmp_path / "out"), EngineOptions())
    assert assert_as_transformers(tmp_path / "out", source).encode("the") == [257]
