"""Tiny random checkpoints, written by `transformers`, and what `transformers` makes of them."""

import functools
import json
import shutil
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

EOS = 256
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}[assistant]"
SIZES = dict(
    vocab_size=264,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    max_position_embeddings=256,
    rms_norm_eps=1e-5,
    rope_parameters={"rope_type": "default", "rope_theta": 5000.0},
    bos_token_id=None,
    eos_token_id=EOS,
    tie_word_embeddings=False,
)
MOE = dict(family="qwen3_moe", num_experts=16, num_experts_per_tok=4, moe_intermediate_size=32, norm_topk_prob=True)


def write_tokenizer(folder, swap=False):
    """A token for each byte, then the end of text."""
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    if swap:
        pieces[10], pieces[11] = pieces[11], pieces[10]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_checkpoint(folder, family="qwen3", noise=0.0, shard_size="1GB", **overrides):
    """Norms and biases are random too: at their initial ones and zeros, leaving one out would go unseen."""
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SIZES | overrides)
    )
    base, disturbance = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, param in model.named_parameters():
            value = torch.randn(param.shape, generator=base) + noise * torch.randn(param.shape, generator=disturbance)
            if "norm" in name:
                param.copy_(1 + 0.3 * value)
            else:
                param.copy_(value * (0.3 if param.ndim == 1 else 2 * param.shape[-1] ** -0.5))
    model.save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(folder)
    return str(folder)


def edited_copy(source, folder, **config):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return str(folder)


def edit_tensors(folder, edit):
    """`edit` changes a dict of torch tensors in place."""
    file = Path(folder, "model.safetensors")
    tensors = safetensors.torch.load(file.read_bytes())
    edit(tensors)
    safetensors.torch.save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, {"format": "pt"})
    return str(folder)


def write_fp8(folder, block=128, **overrides):
    """An FP8 checkpoint in the layout of Qwen's releases, and a float32 one that holds the very same values."""
    exact = write_checkpoint(folder / "exact", **overrides)
    settings = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[block, block])
    quantized, values = edited_copy(exact, folder / "fp8", quantization_config=settings), {}

    def quantize(tensors):
        generator = torch.Generator().manual_seed(2)
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            rows, columns = tensors[name].shape
            # Scales differ up to fourfold, so that a neighbour's would show.
            scales = (1 + 3 * torch.rand(-(-rows // block), -(-columns // block), generator=generator)) / 256
            spread = torch.kron(scales, torch.ones(block, block))[:rows, :columns]
            tensors[name], tensors[f"{name}_scale_inv"] = (tensors[name] / spread).to(torch.float8_e4m3fn), scales
            values[name] = tensors[name].float() * spread

    return edit_tensors(quantized, quantize), edit_tensors(exact, lambda tensors: tensors.update(values))


def load_reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


_cached_reference = functools.cache(load_reference)


@torch.no_grad()
def reference_logits(folder, tokens):
    return _cached_reference(folder)(torch.tensor([tokens])).logits[0].numpy()


def reference_greedy(model, prompt, count, **options):
    """`model` is a folder, or a loaded model that is too large to keep."""
    model = _cached_reference(model) if isinstance(model, str) else model
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count, **options)
    return output[0, len(prompt) :].tolist()


def in_bfloat16(source, folder):
    def narrow(tensors):
        tensors.update({name: each.bfloat16() for name, each in tensors.items() if each.is_floating_point()})

    return edit_tensors(edited_copy(source, folder), narrow)
