"""Builds the `tokenizers` back end that `transformers` would build from a folder."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from spectre_jax.core.errors import InputError
from spectre_jax.weights.text_files import read_json, read_text

# A tokenizer without tokenizer.json is stored in some of these.
SOURCE_FILES = ("vocab.json", "merges.txt", "tokenizer.model")
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_END_OF_TEXT = "<|endoftext|>"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class NeedsConversion(InputError):
    """The tokenizer is in a format that only `transformers` reads."""


def read_settings(folder: Path) -> dict[str, Any]:
    """Reads tokenizer_config.json and special_tokens_map.json.

    As in `transformers`, the second overrules the first only if that is in the old format too.
    """
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    older = {key: value for key, value in read_json(folder / "special_tokens_map.json", optional=True).items() if value}
    if "added_tokens_decoder" not in settings:
        return settings | older
    return settings | {key: value for key, value in older.items() if not settings.get(key)}


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Returns the text of each special token that has a role, such as `eos_token`."""
    return {role: _token(settings[role], role).content for role in _ROLES if settings.get(role)}


def read_backend(folder: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    """Reads tokenizer.json, or else builds what `transformers` would have saved there."""
    path = folder / "tokenizer.json"
    if not path.exists() and any((folder / name).exists() for name in SOURCE_FILES):
        backend = _from_merges(folder, settings)
        add_declared_tokens(backend, folder, settings)
        return backend
    definition = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{path} is not a valid tokenizer: {error}") from error


def add_declared_tokens(backend: tokenizers.Tokenizer, folder: Path, settings: dict[str, Any]) -> None:
    """Adds the tokens that only the tokenizer's other files declare. As in `transformers`, they take the next ids."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    if not isinstance(extra, list | dict):
        raise InputError(f"the additional special tokens of {folder} must be a list, not {extra!r}")
    named = [_token(settings[role], role, special=True) for role in _ROLES if settings.get(role)]
    listed = extra.values() if isinstance(extra, dict) else extra
    special = [*named, *(_token(each, "a special token", special=True) for each in listed)]
    held = {token.content: token for token in backend.get_added_tokens_decoder().values()}

    declared = _declared_tokens(folder, settings, {token.content for token in special})
    if "added_tokens_decoder" not in settings:  # added_tokens.json does not overrule tokenizer.json.
        declared = [token for token in declared if token.content not in held]
    new = {token.content: token for token in declared if repr(held.get(token.content)) != repr(token)}
    for token in named:
        if token.content in new:
            new[token.content].special = True
    for token in special:
        if token.content not in held:
            new.setdefault(token.content, token)
    if new:
        backend.add_tokens(list(new.values()))


def _declared_tokens(folder: Path, settings: dict[str, Any], special: set[str]) -> list[tokenizers.AddedToken]:
    """Returns the added tokens that the tokenizer's other files list, in the order of their ids."""
    try:
        if "added_tokens_decoder" in settings:
            entries = {int(index): entry for index, entry in (settings["added_tokens_decoder"] or {}).items()}
        else:
            ids = read_json(folder / "added_tokens.json", optional=True)
            entries = {int(index): {"content": text, "special": text in special} for text, index in ids.items()}
    except InputError:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"the added tokens of {folder} must each have a numeric id: {error}") from error
    return [_token(entries[index], f"the added token {index}") for index in sorted(entries)]


def _token(entry: Any, what: str, **overrides: bool) -> tokenizers.AddedToken:
    fields = entry if isinstance(entry, dict) else {"content": entry}
    flags = {flag: fields[flag] for flag in _TOKEN_FLAGS if fields.get(flag) is not None} | overrides
    if not isinstance(fields.get("content"), str) or not all(isinstance(value, bool) for value in flags.values()):
        raise InputError(f"{what} in the tokenizer's config is not a token: {entry!r}")
    return tokenizers.AddedToken(fields["content"], **flags)


def _from_merges(folder: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    """Builds the byte-level BPE of Qwen or of GPT-2, which differ in how they split text into words."""
    kind = str(settings.get("tokenizer_class") or read_json(folder / "config.json", optional=True).get("model_type"))
    is_qwen = kind.lower().startswith("qwen")
    if not (folder / "vocab.json").exists() or not (is_qwen or kind.startswith("GPT2")):
        raise NeedsConversion(f"{folder} has no tokenizer.json: run `spectre convert` on it, which writes one")
    vocabulary, lines = read_json(folder / "vocab.json"), read_text(folder / "merges.txt").splitlines()
    if odd := [piece for piece, index in vocabulary.items() if not isinstance(index, int)]:
        raise InputError(f"the id of {odd[0]!r} in {folder / 'vocab.json'} is not an integer")
    if not lines:
        raise InputError(f"{folder / 'merges.txt'} is empty")
    merges = [line.strip().partition(" ")[::2] for line in lines if line.strip() and not line.startswith("#version")]
    try:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"vocab.json and merges.txt in {folder} are not a valid tokenizer: {error}") from error
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=not is_qwen)
    backend.pre_tokenizer, backend.decoder = to_bytes, tokenizers.decoders.ByteLevel()
    if is_qwen:
        words = pre_tokenizers.Split(tokenizers.Regex(_QWEN_WORDS), behavior="isolated")
        backend.normalizer = tokenizers.normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    if _END_OF_TEXT in vocabulary:  # Both classes make it special by default.
        backend.add_special_tokens([_END_OF_TEXT])
    return backend
