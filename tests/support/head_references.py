"""Draft heads as their authors' packages run them, behind one interface.

Each takes a config.json's content. `states` are the target's `hidden_states` for `tokens [T]`.
"""

import importlib
import json
import sys
import types
import warnings
from pathlib import Path

import safetensors.torch
import torch
import transformers

from tests.support.checkpoints import load_reference

torch.compiler.set_stance("force_eager")  # SpecForge would compile its norms, for longer than the tests run.


def _package(name):
    """Imported on use, since each takes a second or two."""
    # speculators' models import its data loader for one type alias, and that would need `datasets` and vLLM's tools.
    sys.modules.setdefault("speculators.train.data", types.SimpleNamespace(BatchType=dict))
    with warnings.catch_warnings(action="ignore"):  # about flash_attn
        return importlib.import_module(name)


def _qwen3_config(raw):
    return transformers.Qwen3Config(**{key: value for key, value in raw.items() if key != "model_type"})


class Reference:
    def __init__(self, module, target):
        self.module, self.target = module.float().eval(), target

    def tensors(self):
        """What a checkpoint of this layout holds."""
        return self.module.state_dict()

    def load(self, tensors):
        assert tensors.keys() == self.tensors().keys()
        self.module.load_state_dict(tensors, strict=False)

    def states(self, tokens):
        with torch.no_grad():
            return self.target(tokens[None], output_hidden_states=True).hidden_states

    def token_of(self, column):
        d2t = getattr(self.module, "d2t", None)
        return column if d2t is None else column + d2t[column]


class ZLab(Reference):
    def __init__(self, raw, target):
        self.package = _package("dflash.model")
        super().__init__(self.package.DFlashDraftModel(_qwen3_config(raw)), target)

    def blocks(self, states, tokens, anchors):
        """The states `[A, depth, H]` and logits of the rows that predict, for blocks at the positions `anchors [A]`."""
        hidden = self._backbone(states, tokens, anchors)[:, 1:]
        return hidden, self.module.compute_logits(hidden, self.target.lm_head)

    def _embed(self, tokens):
        return self.target.model.embed_tokens(tokens) * self.module.config.dflash_config.get("input_embedding_scale", 1)

    def _backbone(self, states, tokens, anchors):
        size, context = self.module.block_size, int(anchors.max())
        blocks = torch.full((len(anchors), size), self.module.mask_token_id)
        blocks[:, 0] = tokens[anchors]
        positions = torch.cat([torch.arange(context), (anchors[:, None] + torch.arange(size)).ravel()])
        mask = None  # A single block gets the package's own, as in its decoding loop.
        if len(anchors) > 1:
            owner = anchors.repeat_interleave(size)[:, None]
            mask = torch.cat([torch.arange(context) < owner, owner == owner.T], dim=1)[None, None]
        hidden = self.module(
            position_ids=positions[None],
            attention_mask=mask,
            noise_embedding=self._embed(blocks.view(1, -1)),
            target_hidden=self.package.extract_context_feature(states, self.module.target_layer_ids)[:, :context],
        )
        return hidden.view(len(anchors), size, -1)


class ZLabDFlash2(ZLab):
    def __init__(self, raw, target):
        self.package = _package("dflash.model")
        Reference.__init__(self, self.package.DFlash2DraftModel(_qwen3_config(raw)), target)

    def tensors(self):
        """Its published files spell the codebooks as bare parameters."""
        return {name.replace("_codebook.weight", "_codebook"): each for name, each in super().tensors().items()}

    def load(self, tensors):
        self.module.load_state_dict({name.replace("_codebook", "_codebook.weight"): t for name, t in tensors.items()})

    def transitions(self, hidden, previous):
        """What every token's logit gains after `previous [N]`. It is only for training: `chain` is the package's."""
        selector = self.module.candidate_selector
        context = selector.predecessor_codebook(previous) * selector.hidden_projection(hidden)
        return context @ selector.successor_codebook.weight.T

    def chain(self, hidden, logits, anchor):
        return self.module.candidate_selector.select(hidden[None], logits[None], anchor[None], 0)[0][0].tolist()


class SpecForgeDFlash(ZLab):
    def __init__(self, raw, target):
        self.package = _package("specforge.modeling.draft.dflash")
        Reference.__init__(self, self.package.DFlashDraftModel(_qwen3_config(raw)), target)

    def blocks(self, states, tokens, anchors):
        hidden = self._backbone(states, tokens, anchors)[:, 1:]
        return hidden, self.target.lm_head(hidden)


class SpecForgeDSpark(ZLab):
    def __init__(self, raw, target):
        self.package = _package("specforge.modeling.draft.dflash")
        Reference.__init__(
            self, _package("specforge.modeling.draft.dspark").DSparkDraftModel(_qwen3_config(raw)), target
        )

    def blocks(self, states, tokens, anchors):
        hidden = self._backbone(states, tokens, anchors)
        return hidden, getattr(self.module, "lm_head", self.target.lm_head)(hidden)

    def markov_bias(self, previous):
        markov = self.module.markov_head
        return 0 if markov is None else markov.compute_step_bias(previous, None)

    def confidence(self, hidden, previous):
        return self.module.predict_confidence(hidden, prev_token_ids=previous).sigmoid()


class DeepSpec(SpecForgeDSpark):
    """DeepSpec is not a package. Its model is SpecForge's, with the settings unnested and two frozen tables."""

    def __init__(self, raw, target):
        super().__init__(raw | {"dflash_config": raw}, target)
        self.module.embed_tokens = torch.nn.Embedding(raw["vocab_size"], raw["hidden_size"]).requires_grad_(False)
        self.module.lm_head = torch.nn.Linear(raw["hidden_size"], raw["vocab_size"], bias=False).requires_grad_(False)
        self.module.embed_tokens.weight.copy_(target.model.embed_tokens.weight)
        self.module.lm_head.weight.copy_(target.lm_head.weight)

    def _embed(self, tokens):
        return self.module.embed_tokens(tokens)


class SpecForgeEagle3(Reference):
    def __init__(self, raw, target):
        config = transformers.LlamaConfig(**{key: value for key, value in raw.items() if key != "model_type"})
        super().__init__(_package("specforge.modeling.draft.llama3_eagle").LlamaForCausalLMEagle3(config), target)
        # Both name a layer by its output, and have this default.
        depth = target.config.num_hidden_layers
        ids = raw.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids") or raw.get(
            "aux_hidden_states_layer_ids"
        )
        self.taps = [layer + 1 for layer in ids or (1, depth // 2 - 1, depth - 4)]
        if config.hidden_size == target.config.hidden_size:
            self.module.embed_tokens.requires_grad_(False).weight.copy_(target.model.embed_tokens.weight)

    def tensors(self):
        return {name: tensor for name, tensor in super().tensors().items() if not self._is_targets(name)}

    def _is_targets(self, name):
        return name == "embed_tokens.weight" and not self.module.embed_tokens.weight.requires_grad

    def depths(self, states, tokens, steps):
        """Logits `[steps, T, draft vocab]`. Row p at depth d is paired with token p + d + 1, and predicts the next."""
        length = len(tokens)
        padded = torch.cat([tokens, tokens.new_zeros(steps)])
        mask = torch.full((length, length), -torch.inf).triu(1)[None, None]
        carry = self.module.project_hidden_states(torch.cat([states[tap] for tap in self.taps], dim=-1))
        cache, logits = [[], []], []
        for depth in range(steps):
            embedded = self.module.embed_input_ids(padded[None, depth + 1 : depth + 1 + length])
            carry = self.module.backbone(embedded, carry, cache, mask, torch.arange(length)[None])
            logits.append(self.module.compute_logits(carry)[0])
        return torch.stack(logits)


class NvidiaEagle3(SpecForgeEagle3):
    """ModelOpt's head is SpecForge's, but with the whole vocabulary it uses the target's output layer."""

    def __init__(self, raw, target):
        super().__init__(raw, target)
        self.module.lm_head.requires_grad_(False).weight.copy_(target.lm_head.weight)
        self.module.d2t = self.module.t2d = None

    def _is_targets(self, name):
        return name in ("embed_tokens.weight", "lm_head.weight")


class Speculators(Reference):
    def __init__(self, raw, target):
        package = _package("speculators")
        config = package.SpeculatorModelConfig.from_dict(raw)
        config.transformer_layer_config._attn_implementation = "eager"
        super().__init__(package.SpeculatorModel.registered_model_class_from_config(config)(config), target)
        self.module.embed_tokens.weight.copy_(target.model.embed_tokens.weight)
        if "lm_head.weight" in self.module._keys_to_ignore_on_save:
            self.module.lm_head.weight.copy_(target.lm_head.weight)
        else:
            self.module.lm_head.requires_grad_(True)

    def tensors(self):
        unsaved = self.module._keys_to_ignore_on_save
        return {name: tensor for name, tensor in super().tensors().items() if name not in unsaved}

    def blocks(self, states, tokens, anchors):
        # It takes anchors from the loss mask, and none from the last block of positions.
        size = self.module.block_size
        features, tokens = self._padded_features(states, size), torch.cat([tokens, tokens.new_zeros(size)])[None]
        chosen = torch.zeros_like(tokens).index_fill(1, anchors, 1)
        last = features[..., : self.module.hidden_size]  # Only the loss reads these.
        hidden, logits, *_ = self.module._backbone_forward(
            features, tokens, chosen, last, torch.zeros_like(tokens), max_anchors=len(anchors)
        )
        first = 0 if self.module.config.sample_from_anchor else 1
        return hidden.view(len(anchors), size, -1)[:, first:], logits.view(len(anchors), size, -1)[:, first:]

    def markov_bias(self, previous):
        markov = getattr(self.module, "markov_head", None)
        return 0 if markov is None else markov.block_bias(prev_token_ids=previous, hidden_states=None)

    def confidence(self, hidden, previous):
        if self.module.config.confidence_head_with_markov:
            hidden = torch.cat([hidden, self.module.markov_head.prev_embeddings(previous)], dim=-1)
        return self.module.confidence_head(hidden).sigmoid()

    def depths(self, states, tokens, steps):
        logits, paired = [], torch.cat([tokens[1:], tokens.new_zeros(1)])[None]
        with self.module.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[0])):
            self.module(self._padded_features(states, 0), paired, torch.zeros_like(paired), ttt_steps=steps)
        return torch.stack(logits)

    def _padded_features(self, states, padding):
        depth = self.target.config.num_hidden_layers
        features = torch.cat([states[i] for i in self.module.target_layer_ids or (2, depth // 2, depth - 3)], dim=-1)
        return torch.nn.functional.pad(features, (0, 0, 0, padding))


class SpeculatorsDFlash2(Speculators):
    def transitions(self, hidden, previous):
        return self.module.candidate_selector.transition_scores(hidden, previous, torch.arange(self.target.vocab_size))

    def chain(self, hidden, logits, anchor):
        chain = [anchor]
        for state, row in zip(hidden, logits, strict=True):
            candidates, scores = self.module.candidate_selector.select(row, state, chain[-1])
            chain.append(candidates[scores.argmax()])
        return torch.stack(chain[1:]).tolist()


class FlatEagle3(Speculators):
    """A flat config whose authors have no package, run by speculators' model of the same layer."""

    def __init__(self, raw, target, layer_outputs):
        config = dict(
            speculators_model_type="eagle3",
            transformer_layer_config={key: value for key, value in raw.items() if key != "architectures"},
            draft_vocab_size=raw.get("draft_vocab_size", raw["vocab_size"]),
            eagle_aux_hidden_state_layer_ids=[layer + 1 for layer in layer_outputs],
            norm_before_fc=raw.get("eagle_config", {}).get("norm_before_fc", False),
            **{key: raw.get(key, False) for key in ("fc_norm", "norm_output", "norm_before_residual")},
        )
        super().__init__(config, target)


class Eagle31(FlatEagle3):
    def __init__(self, raw, target):
        super().__init__(raw, target, raw["eagle_config"]["eagle_aux_hidden_state_layer_ids"])


class DeepSpecEagle3(FlatEagle3):
    """Its layer is Qwen3's, and it saves frozen copies of both of the target's tables."""

    def __init__(self, raw, target):
        super().__init__(raw, target, raw["target_layer_ids"])
        self.module.lm_head.requires_grad_(False).weight.copy_(target.lm_head.weight)


def build_reference(raw, target_folder):
    """With its weights as its package initialises them."""
    by_architecture = {
        "DFlashDraftModel": SpecForgeDFlash if "num_anchors" in raw.get("dflash_config", {}) else ZLab,
        "DFlash2DraftModel": ZLabDFlash2,
        "DSparkDraftModel": SpecForgeDSpark,
        "Qwen3DSparkModel": DeepSpec,
        "Qwen3Eagle3Model": DeepSpecEagle3,
    }
    if "speculators_model_type" in raw:
        kind = SpeculatorsDFlash2 if raw["speculators_model_type"] == "dflash2" else Speculators
    elif raw["architectures"][0] in by_architecture:
        kind = by_architecture[raw["architectures"][0]]
    elif "norm_output" in raw:
        kind = Eagle31
    else:
        kind = NvidiaEagle3 if "use_last_layernorm" in raw.get("eagle_config", {}) else SpecForgeEagle3
    return kind(raw, load_reference(target_folder).requires_grad_(False))


def open_reference(folder, target_folder):
    reference = build_reference(json.loads(Path(folder, "config.json").read_text()), target_folder)
    reference.load(safetensors.torch.load_file(Path(folder, "model.safetensors")))
    return reference
