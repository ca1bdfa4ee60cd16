"""A checkpoint's tokenizer."""

import functools
import hashlib
import json
import re
from pathlib import Path
from typing import Any

import tokenizers

from spectre_jax.core.errors import InputError
from spectre_jax.weights import vocabulary
from spectre_jax.weights.checkpoint import CheckpointFiles
from spectre_jax.weights.text_files import read_text

# A byte-level vocabulary spells a visible byte as itself, and the others with the characters from 256 up.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_INVISIBLE = sorted(set(range(256)) - set(_VISIBLE))
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + index): byte for index, byte in enumerate(_INVISIBLE)}
_LONG = 1024  # tokens, from which it is worth releasing the GIL


class Tokenizer:
    def __init__(self, source: CheckpointFiles | Path) -> None:
        folder = source if isinstance(source, Path) else source.folder
        settings = vocabulary.read_settings(folder)
        self._backend = vocabulary.read_backend(folder, settings)
        self._added_in_file = frozenset(self._backend.get_added_tokens_decoder())
        vocabulary.add_declared_tokens(self._backend, folder, settings)
        # Some files keep the settings that they were trained with, which would silently cut a prompt.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._byte_level = isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel)

        self.special_tokens = vocabulary.named_tokens(settings)
        added = self._backend.get_added_tokens_decoder()
        self.special_texts = {token: each.content for token, each in added.items() if each.special}
        self.vocab_size = max(self._backend.get_vocab_size(), max(added, default=0) + 1)
        self._apply_bos_setting(settings)
        templates = _read_templates(folder, settings)
        self.chat_template: str | None = templates.get("default")
        self.tool_template: str | None = templates.get("tool_use")  # takes its place when there are tools
        if isinstance(source, CheckpointFiles):
            source.snapshot.check(source.small_files())

    @property
    def definition(self) -> str:
        """The whole tokenizer in the format of tokenizer.json, with the tokens that other files declare."""
        return self._backend.to_str()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode: {error}") from error
        # The batch call releases the GIL, so a long prompt doesn't hold up other threads.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, tokens: list[int], *, skip_special_tokens: bool = True) -> str:
        if len(tokens) > _LONG:
            return self._backend.decode_batch([tokens], skip_special_tokens=skip_special_tokens)[0]
        return self._backend.decode(tokens, skip_special_tokens=skip_special_tokens)

    def token_id(self, piece: str) -> int | None:
        return self._backend.token_to_id(piece)

    def token_bytes(self, token: int) -> bytes:
        """Returns a token's bytes, which may be part of a character. They are empty for the embedding's padding."""
        piece = self._backend.id_to_token(token) or ""
        if self._byte_level:
            return bytes(map(_BYTES.__getitem__, piece)) if _BYTES.keys() >= set(piece) else piece.encode()
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):  # SentencePiece's spellings, of a byte and of a space
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for two tokenizers whose ids mean the same.

        Added tokens are left out. Models of one family differ in them, as a base model and its chat model
        do, and a drafter that misreads a rare marker only drafts worse.
        """
        pieces = self._backend.get_vocab(with_added_tokens=False)
        shared = sorted((index, piece) for piece, index in pieces.items() if index not in self._added_in_file)
        return hashlib.sha256(json.dumps(shared).encode()).hexdigest()

    def _apply_bos_setting(self, settings: dict[str, Any]) -> None:
        """Lets `add_bos_token` overrule tokenizer.json, as in SGLang. Only Llama's tokenizer class can turn it off."""
        wanted, bos = settings.get("add_bos_token"), self.token_id(self.special_tokens.get("bos_token", ""))
        if bos is None or wanted is None or wanted == (bos in self.encode("")):
            return
        if wanted:
            token = {"id": "BOS", "ids": [bos], "tokens": [self.special_tokens["bos_token"]]}
            self._backend.post_processor = tokenizers.processors.TemplateProcessing("BOS $A", special_tokens=[token])
        elif "Llama" in str(settings.get("tokenizer_class")):
            self._backend.post_processor = tokenizers.processors.TemplateProcessing("$A")


def _read_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """Returns the chat templates by name. As in `transformers`, files overrule tokenizer_config.json."""
    files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    given = settings.get("chat_template") or []
    named = {"default": given} if isinstance(given, str) else {entry["name"]: entry["template"] for entry in given}
    from_files = {name: read_text(file) for name, file in files.items()}
    return from_files if "default" in files else named | from_files
