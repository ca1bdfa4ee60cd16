"""A whole small model that drafts on the target's own devices."""

from typing import Any

from jax import Array

from spectre_jax.config.model import ModelConfig
from spectre_jax.config.scheduler import LocalDrafterConfig
from spectre_jax.layers.state import TokenMixer
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.base import Committed, LocalDrafter, TreeShape
from spectre_jax.models.drafters.trees import DraftBatch, Frontier, TopTokens, Trees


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

    def draft(self, target: Decoder, batch: DraftBatch, latest: Array, states: list[Any]) -> tuple[Trees, list[Any]]:
        def expand(frontier: Frontier, states: list[Any]) -> tuple[TopTokens, list[Any]]:
            hidden, _, states = self.model(batch.inputs(frontier, batch.length), states, decode_only=batch.width == 1)
            return batch.top_tokens(self.model.logits(hidden), frontier.depth), states

        return batch.grow(batch.top_tokens(self.model.logits(latest), 0), expand, states)
