import json
import shutil

import pytest
import tokenizers
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from spectre_jax import SpectreError
from spectre_jax.frontend.chat import Conversation, encode_chat
from spectre_jax.frontend.text_stream import TextStream
from spectre_jax.weights.checkpoint import open_checkpoint
from spectre_jax.weights.tokenizer import Tokenizer
from tests.support.checkpoints import EOS, TEMPLATE

UNTIMED = settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
ALPHABET = "ab é日🙂"


@UNTIMED
@given(
    text=st.text(ALPHABET, max_size=20),
    stops=st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=2),
    width=st.integers(1, 5),
)
def test_streamed_pieces_join_to_the_text_before_the_first_stop(text, stops, width):
    data = text.encode()
    pieces = [data[start : start + width] for start in range(0, len(data), width)]

    def decode(tokens):
        return b"".join(pieces[token] for token in tokens).decode(errors="replace")

    stream, expected, seen = TextStream(decode, stops), text, []
    for token in range(len(pieces)):
        so_far = decode(range(token + 1))
        found = [so_far.index(stop) for stop in stops if stop in so_far]
        assert stream.push(token) == bool(found)
        seen.append(stream.text)
        if found:
            expected = so_far[: min(found)]
            break
    stream.finish()
    assert stream.text == expected
    assert all(expected.startswith(partial) for partial in seen)


@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE,
        "{% if tools is not none %}TOOLS{% endif %}\n {% for m in messages %}\n{{m|tojson}}{% break %}{% endfor %}",
        "a{% generation %}{{ messages[0].content }}{% endgeneration %}b",
    ],
)
def test_chat_prompt_matches_transformers(target_model, template):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo"}]
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(target_model)
    expected = reference.apply_chat_template(messages, chat_template=template, add_generation_prompt=True)["input_ids"]
    tokenizer = Tokenizer(open_checkpoint(target_model))
    tokenizer.chat_template = template
    assert encode_chat(tokenizer, messages) == expected


@pytest.mark.parametrize("in_files", [False, True])
def test_named_template_is_used_when_there_are_tools(target_model, tmp_path, in_files):
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(target_model)
    reference.chat_template = {"default": TEMPLATE, "tool_use": "<tool_call>{{ tools | tojson }}" + TEMPLATE}
    reference.save_pretrained(tmp_path, save_jinja_files=in_files)
    messages = [{"role": "user", "content": "Hi"}]
    for tools in (None, [{"type": "function", "function": {"name": "now"}}]):
        expected = reference.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)
        assert Conversation(messages=messages, tools=tools or ()).render(Tokenizer(tmp_path))[0] == expected


def test_add_bos_token_overrules_the_tokenizers_own_file(target_model, tmp_path):
    def encoded(**settings):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "<eos>"}, **settings}))
        tokenizer = Tokenizer(tmp_path)
        assert tokenizer.encode("!", add_special_tokens=False) == [0]
        return tokenizer.encode("!")

    shutil.copy(f"{target_model}/tokenizer.json", tmp_path)
    assert [encoded(), encoded(add_bos_token=False), encoded(add_bos_token=True)] == [[0], [0], [EOS, 0]]
    adding = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    adding.post_processor = tokenizers.processors.TemplateProcessing("<eos> $A", special_tokens=[("<eos>", EOS)])
    adding.save(str(tmp_path / "tokenizer.json"))
    assert encoded() == encoded(add_bos_token=True) == [EOS, 0]
    assert encoded(add_bos_token=False, tokenizer_class="LlamaTokenizerFast") == [0]


def test_token_bytes_join_to_the_text(target_model):
    tokenizer, text = Tokenizer(open_checkpoint(target_model)), "".join(map(chr, range(0x300))) + "日🙂<eos>"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()
    assert tokenizer.token_bytes(263) == b""


def test_template_that_objects_is_reported(target_model):
    tokenizer = Tokenizer(open_checkpoint(target_model))
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(SpectreError, match="roles must alternate"):
        encode_chat(tokenizer, [{"role": "user", "content": ""}])


@pytest.mark.parametrize(
    ("asked", "said", "text"),
    [
        ("▁is", "▁Paris", " Paris"),
        ("▁is </s>", "▁Paris", " Paris"),
        ("▁is <0xC3> <0xA9>", "<0xC3> <0xA9> ▁Paris", "é Paris"),
        ("<0xC3>", "▁Paris", "Paris"),
    ],
)
def test_first_word_keeps_the_space_that_sentencepiece_drops_at_the_start(asked, said, text):
    pieces, steps = ["▁is", "▁Paris", "</s>", "<0xC3>", "<0xA9>"], tokenizers.decoders
    llama = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)])

    def decode(tokens):
        return llama.decode([pieces[token] for token in tokens if pieces[token] != "</s>"])

    stream = TextStream(decode, (), [pieces.index(piece) for piece in asked.split()])
    for piece in said.split():
        stream.push(pieces.index(piece))
    assert stream.text == text


@UNTIMED
@given(st.lists(st.sampled_from([b"\x80" * 40, b"\xf0\x9f", b"\xe6" * 25, "日🙂".encode(), b"a"]), max_size=8))
def test_long_run_of_stray_bytes_is_decoded_right_but_not_again_and_again(runs):
    def decode(tokens):
        assert len(tokens) < 80
        return bytes(tokens).decode(errors="replace")

    data, stream = b"".join(runs), TextStream(decode, ())
    for token in data:
        stream.push(token)
    stream.finish()
    assert stream.text == data.decode(errors="replace")


def test_long_run_of_special_tokens_is_not_decoded_again_and_again():
    def decode(tokens):
        assert len(tokens) < 10
        return bytes(token for token in tokens if token).decode(errors="replace")

    stream = TextStream(decode, ())
    for token in (*[0] * 100, 0xC3, *[0] * 100, 0xA9):
        stream.push(token)
    assert stream.text == "é"
