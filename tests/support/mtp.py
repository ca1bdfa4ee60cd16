"""An MTP head in torch, made of `transformers`' own layer. It reruns its whole text for each token, with no cache."""

import functools
from pathlib import Path

import safetensors.torch
import torch
from torch.nn import functional

from tests.support.checkpoints import MtpHead, edit_tensors, edited_copy, load_reference


class MtpReference:
    def __init__(self, folder):
        self.target = load_reference(folder).requires_grad_(False)
        self.head = MtpHead(self.target.config)
        self.head.load(safetensors.torch.load_file(Path(folder, "model.safetensors")))

    def hidden(self, tokens):
        """The target's, after its final norm."""
        return self.target.model(torch.tensor([tokens]), use_cache=False).last_hidden_state[0]

    def run(self, tokens, hidden):
        return self.head(self.target.model.embed_tokens(torch.tensor(tokens[1:])), hidden)

    @torch.no_grad()
    def draft(self, tokens, steps):
        """The greedy chain that follows `tokens`."""
        text, hidden = list(tokens), self.hidden(tokens[:-1])
        for _ in range(steps):
            last = self.run(text, hidden)[-1:]
            text, hidden = [*text, int(self.target.lm_head(last).argmax())], torch.cat([hidden, last])
        return text[len(tokens) :]

    def depths(self, tokens, hidden, steps):
        """Logits `[steps, rows, vocab]` of chains that are all right. Row p of depth d predicts token p + d + 2."""
        rows, inputs, found = torch.arange(len(hidden)), [], []
        padded, last = torch.tensor([*tokens, *[0] * steps]), hidden
        for depth in range(steps):
            embeddings = self.target.model.embed_tokens(padded[rows + depth + 1])
            inputs.append((embeddings, last))
            row, level = rows.repeat(depth + 1), torch.arange(depth + 1).repeat_interleave(len(rows))
            # A row sees the first depth's rows up to its own, and its own chain.
            sees = torch.where(level == 0, row <= row[:, None], (row == row[:, None]) & (level <= level[:, None]))
            places = dict(position_ids=(row + level)[None], attention_mask=torch.where(sees, 0.0, -1e9)[None, None])
            last = self.head(*map(torch.cat, zip(*inputs, strict=True)), **places)[-len(rows) :]
            found.append(self.target.lm_head(last))
        return torch.stack(found)


mtp_reference = functools.cache(MtpReference)


def train_mtp(source, folder, tokens, start, steps=3):
    """Copies a checkpoint, with a head that gets every chain of `steps` right in the answer, `tokens[start:]`."""
    reference = MtpReference(source)
    hidden, rows = reference.hidden(tokens), torch.arange(len(tokens))
    places = rows + 2 + torch.arange(steps)[:, None]
    inside = (rows >= start - 1) & (places < len(tokens))
    labels = torch.tensor(tokens)[places[inside]]
    optimizer = torch.optim.Adam(reference.head.parameters(), 5e-3, (0.8, 0.95))
    with torch.enable_grad():
        for _ in range(400):
            logits = reference.depths(tokens, hidden, steps)[inside]
            # With a margin, so that another implementation's rounding changes no draft.
            if logits.softmax(dim=1).gather(1, labels[:, None]).min() > 0.6:
                return edit_tensors(edited_copy(source, folder), lambda found: found.update(reference.head.stored()))
            optimizer.zero_grad()
            functional.cross_entropy(logits, labels).backward()
            optimizer.step()
    raise AssertionError("the MTP head did not learn its answer")
