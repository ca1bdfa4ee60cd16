"""Tiny random checkpoints, written by `transformers`, and what `transformers` makes of them."""

import copy
import functools
import json
import re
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

_HYBRID = dict(
    num_hidden_layers=4,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=32,
    linear_value_head_dim=16,
    rope_parameters={"rope_type": "default", "rope_theta": 5000.0, "partial_rotary_factor": 0.25},
)
_HYBRID_MOE = dict(num_experts=8, num_experts_per_tok=3, moe_intermediate_size=32, shared_expert_intermediate_size=48)
# Each has three recurrent layers and then one of attention.
HYBRID = _HYBRID | dict(family="qwen3_5_text", linear_num_value_heads=6)
HYBRID_MOE = _HYBRID | _HYBRID_MOE | dict(family="qwen3_5_moe_text")
NEXT = _HYBRID | _HYBRID_MOE | dict(family="qwen3_next")
_MTP_EXPERTS = "mtp.layers.0.mlp.experts"
_VISION = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, num_position_embeddings=4, patch_size=2)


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


def write_checkpoint(folder, family="qwen3", noise=0.0, shard_size="1GB", mtp=False, vision=False, **overrides):
    """Norms and biases are random too: at their initial ones and zeros, leaving one out would go unseen.

    A hybrid can have an `mtp` head, and a Qwen3.5 can be saved as it is published, with a `vision` tower.
    """
    sizes = copy.deepcopy(SIZES | overrides | (dict(mtp_num_hidden_layers=1) if mtp else {}))
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomise(model, noise)
    if vision:
        settings = dict(
            text_config=config.to_dict(), vision_config=_VISION, tie_word_embeddings=config.tie_word_embeddings
        )
        whole = transformers.AutoConfig.for_model(family.removesuffix("_text"), **settings)
        text, model = model, transformers.AutoModelForImageTextToText.from_config(whole)
        model.model.language_model.load_state_dict(text.model.state_dict())
        model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder, max_shard_size=shard_size)
    if mtp:
        head = randomise(MtpHead(config), noise, seed=3).stored()
        edit_tensors(folder, lambda tensors: tensors.update(head))
    write_tokenizer(folder)
    return str(folder)


@torch.no_grad()
def randomise(model, noise=0.0, seed=0):
    base, disturbance = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(1)
    is_hybrid = hasattr(model.config, "linear_num_key_heads")
    for name, param in model.named_parameters():
        value = torch.randn(param.shape, generator=base) + noise * torch.randn(param.shape, generator=disturbance)
        if "norm" in name:  # A hybrid adds the 1 itself, except in its recurrent layers.
            param.copy_((not is_hybrid or "linear_attn.norm" in name) + 0.3 * value)
        elif name.endswith("A_log"):  # Most heads then remember for hundreds of tokens, and a few for tens.
            param.copy_(value - 5.5)
        elif name.endswith("conv1d.weight"):
            param.copy_(0.5 * value)
        else:
            param.copy_(value * (0.3 if param.ndim == 1 else 2 * param.shape[-1] ** -0.5))
    return model


class MtpHead(torch.nn.Module):
    """The `mtp.*` tensors, which `transformers` drops, made of its own attention layer and norms."""

    def __init__(self, config):
        super().__init__()
        self.config, hidden = copy.deepcopy(config), config.hidden_size
        self.config.num_hidden_layers, self.config.layer_types = 1, ["full_attention"]
        self.config.mlp_only_layers, self.config.decoder_sparse_step = [], 1
        trunk = transformers.AutoModelForCausalLM.from_config(self.config, attn_implementation="eager").model
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = copy.deepcopy(trunk.norm), copy.deepcopy(trunk.norm)
        self.fc = torch.nn.Linear(2 * hidden, hidden, bias=False)
        self.layers, self.norm = trunk.layers, trunk.norm
        self._run = trunk.forward

    def stored(self):
        """Its tensors as a checkpoint has them, with each expert's apart."""
        tensors = {f"mtp.{name}": each for name, each in self.state_dict().items()}
        if f"{_MTP_EXPERTS}.down_proj" in tensors:
            gate_up, down = (tensors.pop(f"{_MTP_EXPERTS}.{kind}_proj") for kind in ("gate_up", "down"))
            for kind, stack in zip(("gate", "up", "down"), (*gate_up.chunk(2, dim=1), down), strict=True):
                tensors |= {f"{_MTP_EXPERTS}.{i}.{kind}_proj.weight": each.clone() for i, each in enumerate(stack)}
        return tensors

    def load(self, tensors):
        """Undoes `stored`."""
        own = {name[4:]: each for name, each in tensors.items() if name.startswith("mtp.") and _MTP_EXPERTS not in name}
        if experts := range(getattr(self.config, "num_experts", 0)):
            gate, up, down = (
                torch.stack([tensors[f"{_MTP_EXPERTS}.{i}.{kind}_proj.weight"] for i in experts])
                for kind in ("gate", "up", "down")
            )
            own |= {f"{_MTP_EXPERTS[4:]}.gate_up_proj": torch.cat([gate, up], 1), f"{_MTP_EXPERTS[4:]}.down_proj": down}
        self.load_state_dict(own)

    def forward(self, embeddings, hidden, **places):
        """Row p has the embedding of token p + 1, and the hidden state at p. Returns normed hidden states."""
        joined = torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)], dim=-1)
        return self._run(inputs_embeds=self.fc(joined)[None], use_cache=False, **places).last_hidden_state[0]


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


def write_fp8(folder, block=128, matrices=r"_proj(_qkv|_z|_qkvz)?\.weight$", **overrides):
    """An FP8 checkpoint in the layout of Qwen's releases, and a float32 one that holds the very same values."""
    exact = write_checkpoint(folder / "exact", **overrides)
    settings = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[block, block])
    quantized, values = edited_copy(exact, folder / "fp8", quantization_config=settings), {}

    def quantize(tensors):
        generator = torch.Generator().manual_seed(2)
        for name in [name for name in tensors if re.search(matrices, name)]:
            rows, columns = tensors[name].shape
            # Scales differ up to fourfold, so that a neighbour's would show.
            scales = (1 + 3 * torch.rand(-(-rows // block), -(-columns // block), generator=generator)) / 256
            spread = torch.kron(scales, torch.ones(block, block))[:rows, :columns]
            tensors[name], tensors[f"{name}_scale_inv"] = (tensors[name] / spread).to(torch.float8_e4m3fn), scales
            values[name] = tensors[name].float() * spread

    return edit_tensors(quantized, quantize), edit_tensors(exact, lambda tensors: tensors.update(values))


def load_reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


cached_reference = functools.cache(load_reference)


@torch.no_grad()
def reference_logits(folder, tokens):
    return cached_reference(folder)(torch.tensor([tokens])).logits[0].numpy()


def reference_greedy(model, prompt, count, **options):
    """`model` is a folder, or a loaded model that is too large to keep."""
    model = cached_reference(model) if isinstance(model, str) else model
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count, **options)
    return output[0, len(prompt) :].tolist()


def in_bfloat16(source, folder):
    def narrow(tensors):
        tensors.update({name: each.bfloat16() for name, each in tensors.items() if each.is_floating_point()})

    return edit_tensors(edited_copy(source, folder), narrow)
