"""A whole small model that drafts on the target's own devices."""

from typing import Any

from jax import Array

from spectre_jax.config.model import ModelConfig
from spectre_jax.config.scheduler import LocalDrafterConfig
from spectre_jax.layers.state import TokenMixer
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.base import Committed, LocalDrafter, TreeShape
from spectre_jax.models.drafters.trees import DraftBatch, Nodes, Rows, TopTokens


class DraftModel(LocalDrafter):
    algorithm = "STANDALONE"
    feature_layers = ()

    def __init__(self, model: Decoder) -> None:
        self.model = model
        self.config = model.config
        self.runtime = model.runtime

    @property
    def mixers(self) -> list[TokenMixer]:
        return self.model.mixers

    @property
    def as_model(self) -> ModelConfig:
        return self.model.config

    def plan(self, wanted: TreeShape) -> LocalDrafterConfig:
        return LocalDrafterConfig(wanted.width_by_depth)

    def extend(self, target: Decoder, committed: Committed, states: list[Any]) -> tuple[Array, list[Any]]:
        hidden, _, states = self.model(committed.batch, states)
        return hidden, states

    def start(
        self, target: Decoder, batch: DraftBatch, roots: Nodes, latest: Array, states: list[Any]
    ) -> tuple[list[Nodes], None, list[Any]]:
        return batch.sprout(roots, self.model.logits(latest)), None, states

    def expand(
        self, target: Decoder, batch: DraftBatch, rows: Rows, above: Array | None, states: list[Any]
    ) -> tuple[TopTokens, None, list[Any]]:
        hidden, _, states = self.model(batch.inputs(rows), states, decode_only=batch.width == 1)
        return batch.rank(rows, self.model.logits(hidden)), None, states
