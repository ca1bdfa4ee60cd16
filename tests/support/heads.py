"""Tiny draft heads in each published layout, written by their authors' packages: random, or trained by heart."""

import functools
import json
from pathlib import Path

import safetensors.torch
import torch
from torch.nn import functional

from tests.support.checkpoints import write_checkpoint
from tests.support.head_references import ZLab, ZLabDFlash2, build_reference, open_reference

DEEP = 7  # The fewest layers for which EAGLE-3's default taps are distinct.
DRAFT_VOCAB = 203  # Eight devices don't divide it.
LAYOUTS = {
    "zlab-dflash": "DFLASH",
    "specforge-dflash": "DFLASH",
    "speculators-dflash": "DFLASH",
    "zlab-dflash2": "DFLASH",
    "speculators-dflash2": "DFLASH",
    "deepspec-dflash": "DSPARK",  # without a Markov head, so it may be named DFLASH too
    "deepspec-dspark": "DSPARK",
    "specforge-dspark": "DSPARK",
    "speculators-dspark": "DSPARK",
    "specforge-eagle3": "EAGLE3",
    "angelslim-eagle3": "EAGLE3",
    "eagle-eagle3": "EAGLE3",
    "speculators-eagle3": "EAGLE3",
    "nvidia-eagle3": "EAGLE3",
    "v3.1-eagle3": "EAGLE3",
    "deepspec-eagle3": "EAGLE3",
}
_TRAINED = {"DFLASH": "zlab-dflash", "DSPARK": "deepspec-dspark", "EAGLE3": "specforge-eagle3"}
_EAGLE3_NAMES = {
    "specforge": "LlamaForCausalLMEagle3",
    "angelslim": "Eagle3LlamaForCausalLM",
    "eagle": "LlamaForCausalLM",
    "nvidia": "LlamaForCausalLMEagle3",
    "v3.1": "LlamaForCausalLMEagle3",
    "deepspec": "Qwen3Eagle3Model",
}
_DFLASH2 = dict(conv_kernel_size=2, conv_group_size=16, selector_rank=12, selector_top_k=6)
_MARKOV = dict(
    markov_rank=12, markov_head_type="vanilla", enable_confidence_head=True, confidence_head_with_markov=True
)


def write_deep_target(folder, **overrides):
    return write_checkpoint(folder, num_hidden_layers=DEEP, **overrides)


def head_config(target_folder, layout, **overrides):
    """An override that is an object is merged into the layout's own, and None removes a key."""
    target = json.loads(Path(target_folder, "config.json").read_text())
    authors, method = layout.split("-")
    depth = target["num_hidden_layers"]
    layer = dict(
        model_type="llama" if method == "eagle3" else "qwen3",
        vocab_size=target["vocab_size"],
        hidden_size=target["hidden_size"],
        intermediate_size=84,
        num_hidden_layers=1 if method == "eagle3" else 2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        max_position_embeddings=256,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 700.0},
    )
    outputs = [0, 2, 5] if depth >= DEEP else [-1, 0, depth - 2]  # -1 is the embedding
    block = dict(target_layer_ids=outputs, mask_token_id=target["vocab_size"] - 2)
    markov = _MARKOV if method == "dspark" else {}
    dflash2 = _DFLASH2 if method == "dflash2" else {}
    if authors == "speculators":
        config = dict(speculators_model_type=method, transformer_layer_config=layer, draft_vocab_size=DRAFT_VOCAB)
        inputs = [layer + 1 for layer in outputs]
        if method == "eagle3":
            config |= dict(eagle_aux_hidden_state_layer_ids=inputs)
        else:
            config |= dict(
                aux_hidden_state_layer_ids=inputs, block_size=6, mask_token_id=block["mask_token_id"], **markov
            )
        if dflash2:
            config |= dict(dflash2, draft_vocab_size=target["vocab_size"])
    elif method == "eagle3":
        config = layer | dict(architectures=[_EAGLE3_NAMES[authors]], draft_vocab_size=DRAFT_VOCAB)
        config = _merged(config, _eagle3_settings(authors, target, outputs))
    else:
        config = layer | dict(num_target_layers=depth, block_size=6, layer_types=["full_attention"] * 2)
        if authors == "deepspec":
            plain = dict(markov_rank=0, enable_confidence_head=False)
            config |= dict(architectures=["Qwen3DSparkModel"], num_anchors=512, **block, **markov or plain)
        elif authors == "specforge":
            name = "DSparkDraftModel" if markov else "DFlashDraftModel"
            config |= dict(architectures=[name], dflash_config=dict(num_anchors=512, **block, **markov))
        else:
            name = "DFlash2DraftModel" if dflash2 else "DFlashDraftModel"
            config |= dict(architectures=[name], dflash_config=block | dflash2)
    return _merged(config, overrides)


def _eagle3_settings(authors, target, outputs):
    """What each flat layout has beyond EAGLE's own."""
    depth, taps = target["num_hidden_layers"], dict(eagle_aux_hidden_state_layer_ids=outputs)
    if authors == "deepspec":
        five = [0, 1, 3, 4, 5] if depth >= DEEP else outputs
        return dict(model_type="qwen3", target_layer_ids=five, num_target_layers=depth, draft_vocab_size=None)
    if authors == "nvidia":
        switches = dict(use_aux_hidden_state=True, use_last_layernorm=True, next_layer_regular=True)
        return dict(eagle_config=taps | switches, draft_vocab_size=target["vocab_size"])
    if authors == "v3.1":
        return dict(eagle_config=taps, fc_norm=True, norm_output=True)
    return dict(eagle_config=taps) if depth < DEEP else {}


def _merged(config, overrides):
    merged = config | {
        key: _merged(config.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in overrides.items()
    }
    return {key: value for key, value in merged.items() if value is not None}


def write_head(folder, target_folder, layout, **overrides):
    config = head_config(target_folder, layout, **overrides)
    return _save(folder, config, _random_head(config, target_folder, gain=2))


@torch.no_grad()
def _random_head(config, target_folder, gain, needed_tokens=()):
    """Norms and biases are random too, so that leaving one out would show. A reduced vocabulary has gaps all over."""
    head, generator = build_reference(config, target_folder), torch.Generator().manual_seed(3)
    for name, param in head.module.named_parameters():
        if param.requires_grad:
            value = torch.randn(param.shape, generator=generator)
            scale = 0.3 if param.ndim == 1 else gain * param.shape[-1] ** -0.5
            param.copy_(("norm" in name) + scale * value)
    if getattr(head.module, "d2t", None) is not None:
        scores = torch.rand(len(head.module.t2d), generator=generator)
        scores[list(needed_tokens)] = 2
        tokens = scores.topk(len(head.module.d2t)).indices.sort().values
        head.module.d2t.copy_(tokens - torch.arange(len(tokens)))
        head.module.t2d.zero_()[tokens] = True
    return head


def _save(folder, config, head):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(head.tensors(), folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def train_head(folder, target_folder, kind, sequences):
    """Trains until every draft of each (prompt, answer) is right: in blocks of 6, or by EAGLE-3 to a depth of 5.

    The `kind` is a layout, or an algorithm in its commonest layout.
    """
    layout = _TRAINED.get(kind, kind)
    config, algorithm = head_config(target_folder, layout), LAYOUTS[layout]
    head = _random_head(config, target_folder, 0.5, {token for _, answer in sequences for token in answer})
    examples = [(torch.tensor([*prompt, *answer]), len(prompt)) for prompt, answer in sequences]
    examples = [(head.states(tokens), tokens, start) for tokens, start in examples]
    predict = _eagle3_predictions if algorithm == "EAGLE3" else _block_predictions
    optimizer = torch.optim.Adam(
        [param for param in head.module.parameters() if param.requires_grad], 5e-3, (0.8, 0.95)
    )
    with torch.enable_grad():
        for _ in range(400):
            logits, labels, *confidence = map(torch.cat, zip(*(predict(head, *each) for each in examples), strict=True))
            # With a margin, so that another implementation's rounding changes no draft.
            if logits.softmax(dim=1).gather(1, labels[:, None]).min() > 0.6:
                return _save(folder, config, head)
            loss = functional.cross_entropy(logits, labels)
            if confidence:
                right = (logits.argmax(dim=1) == labels).float()
                loss = loss + 0.3 * functional.binary_cross_entropy(confidence[0], right)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    raise AssertionError(f"the {layout} head did not learn its answers")


def _block_predictions(head, states, tokens, start):
    """Logits and labels, and DSpark's confidence, of each row that predicts a token of the answer."""
    anchors = torch.arange(start, len(tokens) - 1)
    hidden, logits = head.blocks(states, tokens, anchors)
    places = anchors[:, None] + torch.arange(1, hidden.shape[1] + 1)
    inside = places < len(tokens)
    hidden, logits, places = hidden[inside], logits[inside], places[inside]
    previous, labels = tokens[places - 1], tokens[places]
    if hasattr(head, "transitions"):
        # With this handicap a label need only be among the five highest logits, which leaves work for the selector.
        shortlisting = logits + 2 * functional.one_hot(labels, logits.shape[1])
        return torch.cat([logits + head.transitions(hidden, previous), shortlisting]), labels.repeat(2)
    if not hasattr(head, "markov_bias"):
        return logits, labels
    return logits + head.markov_bias(previous), labels, head.confidence(hidden, previous)


def _eagle3_predictions(head, states, tokens, start, steps=5):
    rows = torch.arange(len(tokens))
    places = rows + 2 + torch.arange(steps)[:, None]
    inside = (rows >= start - 1) & (places < len(tokens))
    labels, kept = tokens[places[inside]], head.module.t2d
    return head.depths(states, tokens, steps)[inside], labels if kept is None else kept.cumsum(0)[labels] - 1


@torch.no_grad()
def reference_passes(head_folder, target_folder, prompt, new_tokens, steps=3):
    """The target's passes after prefill, for `new_tokens` greedy tokens. `steps` is EAGLE-3's depth."""
    head, passes = _cached_reference(head_folder, target_folder), []
    if type(head) in (ZLab, ZLabDFlash2):
        with head.target.register_forward_hook(lambda *_: passes.append(1)):
            head.package.dflash_generate(head.module, head.target, torch.tensor([prompt]), new_tokens, None)
        return len(passes) - 1

    def greedy(tokens):
        return head.target(torch.tensor([tokens])).logits[0].argmax(dim=1).tolist()

    tokens = [*prompt, greedy(prompt)[-1]]
    while len(tokens) < len(prompt) + new_tokens:
        draft = reference_draft(head_folder, target_folder, tokens, steps)
        verified = greedy(tokens + draft)[len(tokens) - 1 :]
        accepted = next((i for i, token in enumerate(draft) if token != verified[i]), len(draft))
        tokens += verified[: accepted + 1]
        passes.append(1)
    return len(passes)


@torch.no_grad()
def reference_draft(head_folder, target_folder, tokens, steps=3):
    """The greedy chain that the authors' modules draft after `tokens`."""
    head = _cached_reference(head_folder, target_folder)
    is_eagle3 = "eagle3" in type(head.module).__name__.lower()
    return _eagle3_draft(head, tokens, steps) if is_eagle3 else _block_draft(head, tokens)


_cached_reference = functools.cache(open_reference)


def _block_draft(head, tokens):
    chain = torch.tensor(tokens)
    hidden, logits = head.blocks(head.states(chain), chain, torch.tensor([len(tokens) - 1]))
    if hasattr(head, "chain"):
        return head.chain(hidden[0], logits[0], chain[-1])
    for row in logits[0]:
        bias = head.markov_bias(chain[-1]) if hasattr(head, "markov_bias") else 0
        chain = torch.cat([chain, head.token_of((row + bias).argmax())[None]])
    return chain[len(tokens) :].tolist()


def _eagle3_draft(head, tokens, steps):
    chain, root = torch.tensor(tokens), len(tokens) - 2
    for depth in range(steps):  # The root's row sees no features past its own, so none of a drafted token.
        logits = head.depths(head.states(chain), chain, depth + 1)[depth, root]
        chain = torch.cat([chain, head.token_of(logits.argmax())[None]])
    return chain[len(tokens) :].tolist()
