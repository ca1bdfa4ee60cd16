"""What `spectre convert` writes, against `transformers` on the source."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.torch
import torch

from convert import parts, verify
from spectre_jax import SamplingParams, SpectreError
from spectre_jax.frontend.chat import encode_question
from spectre_jax.weights import converted, loader, stored
from spectre_jax.weights.checkpoint import open_checkpoint
from spectre_jax.weights.tokenizer import Tokenizer
from tests.support import forward
from tests.support.checkpoints import (
    MOE,
    edit_tensors,
    edited_copy,
    load_reference,
    reference_greedy,
    reference_logits,
    write_checkpoint,
    write_fp8,
)
from tests.support.engines import complete, deploy, prompt
from tests.support.sweeps import first_and_slow

HEADS = dict(num_attention_heads=8, num_key_value_heads=4)
FAMILIES = {
    "qwen3": dict(family="qwen3", tie_word_embeddings=True, **HEADS),
    "qwen3 moe": MOE | HEADS,
    "qwen2": dict(family="qwen2", head_dim=16, shard_size="100KB"),
    "llama": dict(family="llama", hidden_size=72, num_attention_heads=9, num_key_value_heads=3, mlp_bias=True),
}
NAME = "model.layers.1.self_attn.k_proj.weight"


def largest_difference(printed):
    return float(re.search(r"largest logit difference is (\S+)", printed)[1])


def assert_same_logits(actual, expected, **options):
    np.testing.assert_allclose(
        forward.logits(actual, prompt(40), **options), reference_logits(expected, prompt(40)), atol=5e-4
    )


@pytest.mark.parametrize("family", first_and_slow(FAMILIES))
def test_saved_once_it_gives_the_weights_of_its_source_on_1_4_and_8_devices(convert, tmp_path, family):
    source = write_checkpoint(tmp_path / "source", **FAMILIES[family])
    convert(source, tmp_path / "out")
    for tp_size in (1, 4, 8):
        forward.assert_same_weights(tmp_path / "out", source, tp_size=tp_size)


@pytest.mark.slow
def test_it_serves_the_tokens_of_transformers_without_its_source(convert, target_model, tmp_path):
    convert(edited_copy(target_model, tmp_path / "source"), tmp_path / "out")
    shutil.rmtree(tmp_path / "source")
    with contextlib.closing(deploy(str(tmp_path / "out"), max_running_requests=1, chunked_prefill_size=1)) as engine:
        (answer,) = complete(engine, [(prompt(9), SamplingParams(temperature=0, max_new_tokens=12))])
    assert answer.output_ids == reference_greedy(target_model, prompt(9), 12)


@pytest.mark.usefixtures("small_parts")
def test_plain_orbax_restores_every_tensor_bit_for_bit(convert, target_model, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_BAND_ELEMENTS", 2500)  # Many chunks, some of them past a tensor's edge.
    source = edited_copy(target_model, tmp_path / "source")
    edit_tensors(source, lambda tensors: tensors.update({name: t.bfloat16() for name, t in tensors.items()}))
    edit_tensors(source, lambda tensors: tensors[NAME].zero_())
    convert(source, tmp_path / "out")
    restored = {}
    for part in (tmp_path / "out" / "weights").iterdir():
        restored |= ocp.PyTreeCheckpointer().restore(part)
    original = safetensors.torch.load_file(Path(source, "model.safetensors"))
    assert {name: array.tobytes() for name, array in restored.items()} == {
        name: tensor.view(torch.uint8).numpy().tobytes() for name, tensor in original.items()
    }
    monkeypatch.setattr(stored, "_BAND_ELEMENTS", 1700)
    forward.assert_same_weights(tmp_path / "out", source, tp_size=2)


@pytest.mark.slow
@pytest.mark.parametrize("mixture", [{}, MOE | dict(num_experts=4, moe_intermediate_size=128)], ids=["dense", "moe"])
def test_fp8_stays_fp8_and_matches_the_fp8_reader_of_transformers(convert, tmp_path, mixture):
    quantized, exact = write_fp8(tmp_path, hidden_size=256, intermediate_size=384, num_hidden_layers=1, **mixture)
    assert largest_difference(convert(quantized, tmp_path / "out", "--verify")) < 5e-4
    assert "float8_e4m3fn" in (tmp_path / "out" / "spectre.json").read_text()
    assert_same_logits(tmp_path / "out", exact, tp_size=8, moe_runner_backend="xla")


@pytest.mark.slow
def test_int8_at_conversion_equals_int8_at_loading(convert, moe_model, tmp_path):
    assert largest_difference(convert(moe_model, tmp_path / "out", "--quantization=int8", "--verify")) > 1e-3
    assert '"int8"' in (tmp_path / "out" / "spectre.json").read_text()
    forward.assert_same_weights(tmp_path / "out", moe_model, quantization="int8")


@pytest.mark.slow
def test_verify_catches_a_wrong_conversion_and_publishes_nothing(convert, target_model, tmp_path, monkeypatch):
    write = parts.write_part

    def upside_down(tensor):
        return dataclasses.replace(tensor, read=lambda box: tensor.read(box)[::-1])

    monkeypatch.setattr(
        parts, "write_part", lambda path, part: write(path, {n: upside_down(t) for n, t in part.items()})
    )
    assert "the conversion is wrong" in convert(target_model, tmp_path / "out", "--verify", status=1)
    assert not (tmp_path / "out").exists()


def test_verify_is_refused_before_converting_if_it_cannot_fit(convert, target_model, tmp_path, monkeypatch):
    monkeypatch.setattr(verify, "bytes_per_device", lambda _: 10**15)
    assert "whole model in float32" in convert(target_model, tmp_path / "out", "--verify", status=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_overrides_and_files_saved_on_windows_carry_over(convert, target_model, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}
    source = Path(edited_copy(target_model, tmp_path / "source"))
    settings = json.loads((source / "tokenizer_config.json").read_text())
    settings["chat_template"] = "{% for m in messages %}\n<{{ m.content }}>\n{% endfor %}"
    (source / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))
    (source / "chat_template.jinja").unlink()
    for path in source.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    overrides = json.dumps({"rope_scaling": yarn, "eos_token_id": [7, 8]})
    assert (
        largest_difference(convert(source, tmp_path / "out", "--verify", "--json-model-override-args", overrides))
        < 5e-4
    )

    result = open_checkpoint(str(tmp_path / "out"))
    assert (result.eos_ids, result.config.max_positions) == ({7, 8}, 512)
    assert Tokenizer(result).decode(encode_question(Tokenizer(result), "hi")) == "<hi>\n"
    by_hand = edited_copy(target_model, tmp_path / "by hand", rope_parameters=yarn | {"rope_theta": 5000})
    assert_same_logits(tmp_path / "out", by_hand)


@pytest.mark.slow
def test_verify_allows_for_the_attn_factor_that_transformers_ignores(convert, target_model, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256, "attn_factor": 0.878}
    overrides = f"--json-model-override-args={json.dumps({'rope_scaling': yarn})}"
    assert largest_difference(convert(target_model, tmp_path / "out", "--verify", overrides)) < 5e-4


def test_named_templates_and_special_tokens_carry_over(convert, target_model, tmp_path):
    source = edited_copy(target_model, tmp_path / "source")
    Path(source, "additional_chat_templates").mkdir()
    files = {"additional_chat_templates/tool_use.jinja": "{{ tools }}", "special_tokens_map.json": '{"eos_token": "a"}'}
    for name, text in files.items():
        Path(source, name).write_text(text)
    convert(source, tmp_path / "out")
    assert {name: (tmp_path / "out" / name).read_text() for name in files} == files


def test_template_file_with_a_byte_order_mark_and_crlf_renders_as_without(convert, target_model, tmp_path):
    source = edited_copy(target_model, tmp_path / "source")
    Path(source, "chat_template.jinja").write_bytes(b"\xef\xbb\xbf{% if true %}\r\na\r\n{% endif %}\r\nb")
    Path(source, "LICENSE").write_bytes(b"\xa9 in Latin-1")
    convert(source, tmp_path / "out")
    assert (tmp_path / "out" / "LICENSE").read_bytes() == b"\xa9 in Latin-1"
    tokenizer = Tokenizer(open_checkpoint(str(tmp_path / "out")))
    assert tokenizer.decode(encode_question(tokenizer, "hi")) == "a\nb"


def as_pytorch(model, folder, shards=1, **save):
    folder, state = Path(edited_copy(model, folder)), load_reference(model).state_dict()
    (folder / "model.safetensors").unlink()
    files = {name: f"pytorch_model-{index % shards}.bin" for index, name in enumerate(state)}
    if shards == 1:
        files = dict.fromkeys(files, "pytorch_model.bin")
    else:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, folder / file, **save)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, dict(shards=3), dict(_use_new_zipfile_serialization=False)], ids=str)
def test_pytorch_files_convert(convert, moe_model, tmp_path, layout):
    source = as_pytorch(moe_model, tmp_path / "source", **layout)
    with pytest.raises(SpectreError, match="run `spectre convert`"):
        forward.load(source)
    convert(source, tmp_path / "out")
    forward.assert_same_weights(tmp_path / "out", moe_model)


def test_no_code_of_a_checkpoint_runs(convert, target_model, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    pickled = as_pytorch(target_model, tmp_path / "pickled")
    torch.save({NAME: Trap()}, pickled / "pytorch_model.bin")
    assert "never run a checkpoint's code" in convert(pickled, tmp_path / "out", status=1)

    remote = edited_copy(target_model, tmp_path / "remote", auto_map={"AutoModelForCausalLM": "own.Model"})
    Path(remote, "own.py").write_text(f"import os\nos.mkdir({str(tmp_path / 'sprung')!r})")
    convert(remote, tmp_path / "out", "--verify")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.slow
def test_a_host_reads_only_its_own_devices_parts(convert, moe_model, tmp_path, monkeypatch):
    convert(moe_model, tmp_path / "out")
    reads, read = [], converted._read
    monkeypatch.setattr(converted, "_read", lambda *args: reads.append((args[0].name, args[-1])) or read(*args))
    own_shards = loader._own_shards  # This host is given the second and third of four devices.
    monkeypatch.setattr(
        loader, "_own_shards", lambda like: {at: d for at, d in own_shards(like).items() if d.id in (1, 2)}
    )
    monkeypatch.setattr(loader.HostShards, "to_devices", lambda _: jnp.zeros(()))
    forward.load(tmp_path / "out", tp_size=4, ep_size=4)

    def boxes(name):
        return sorted([(side.start, side.stop) for side in box] for each, box in reads if each.endswith(name))

    assert boxes("1.self_attn.o_proj.weight") == [[(0, 64), (128, 384)]]
    assert boxes("lm_head.weight") == [[(start, start + 66), (0, 64)] for start in (66, 132)]
    assert boxes("1.mlp.experts.9.up_proj.weight") == [[(0, 32), (0, 64)]]
    assert boxes("1.mlp.experts.12.up_proj.weight") == []


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensor: (tensor / "0.0").unlink(), f"{NAME} .* is missing a chunk"),
        (lambda tensor: cut(tensor / "0.0"), f"{NAME} .* is damaged"),
        (lambda tensor: cut(tensor / ".zarray"), f"{NAME} .* is damaged"),
        (shutil.rmtree, f"lacks the tensor {NAME}"),
        (lambda tensor: (tensor.parents[2] / "spectre.json").write_text('{"format_version": 1}'), "json is damaged"),
        (
            lambda tensor: (tensor.parents[2] / "spectre.json").write_text('{"format_version": 2}'),
            "version 2, .* newer",
        ),
    ],
)
def test_damaged_or_newer_checkpoint_is_refused_by_name(convert, target_model, tmp_path, damage, message):
    convert(target_model, tmp_path / "out")
    damage(next((tmp_path / "out").glob(f"weights/*/{NAME}")))
    with pytest.raises(SpectreError, match=message):
        forward.load(tmp_path / "out")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda source: edit_tensors(source, lambda t: t.pop(NAME)), f"lacks the tensor {NAME}"),
        (lambda source: edit_tensors(source, lambda t: t.update({NAME: t[NAME].T})), f"{NAME} .* has shape"),
        (lambda source: edit_tensors(source, lambda t: t.update(extra=t[NAME].clone())), "holds the tensor extra"),
        (lambda source: cut(source / "model.safetensors"), "model.safetensors is cut short"),
        (lambda source: (source / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda source: (source / "tokenizer.json").unlink(), "tokenizer.json"),
    ],
)
def test_bad_source_is_named_and_nothing_is_written(convert, target_model, tmp_path, damage, message):
    damage(Path(edited_copy(target_model, tmp_path / "source")))
    assert re.search(message, convert(tmp_path / "source", tmp_path / "out", status=1))
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
