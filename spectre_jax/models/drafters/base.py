"""The interface between the engine and a drafter on the target's own devices."""

from typing import Any, NamedTuple

from jax import Array

from spectre_jax.config.model import ModelConfig
from spectre_jax.config.scheduler import LocalDrafterConfig
from spectre_jax.layers.batch import ForwardBatch
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.layers.state import StatefulModel
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.trees import DraftBatch, Nodes, Rows, TopTokens


class TreeShape(NamedTuple):
    """What the options ask of a drafter's trees."""

    width: int | None  # the nodes to continue at each depth
    default_width: int  # the platform's
    steps: int | None
    nodes: int  # that a tree may have

    @property
    def width_by_depth(self) -> int:
        """Returns the width for a drafter that runs a pass for each depth. Each node in those takes a bit of a mask."""
        return min(self.width or self.default_width, (self.nodes - 1) // max(1, (self.steps or 1) - 1))


class Committed(NamedTuple):
    """Tokens for a drafter to take in. A rejected draft token among them has no KV slot."""

    batch: ForwardBatch
    # Only a drafter that `reads_hidden_states` gets these.
    features: Any = None  # [T, len(feature_layers) * the target's hidden size]
    next_tokens: Any = None  # [T], the token that follows each


class LocalDrafter(StatefulModel):
    """Its KV has the target's page numbers, so a prefix is reused in both or in neither.

    The target is an argument wherever its embedding or output layer may be needed, so that neither is held twice.
    """

    config: Any  # its `repr` settles all that the drafter computes
    runtime: RuntimeConfig
    algorithm: str  # as `--speculative-algorithm` names it
    feature_layers: tuple[int, ...]  # the target's layers whose inputs it reads
    carries = False  # whether `expand` needs a hidden state of each node's parent
    follows_updates = False  # whether a weight update of the target replaces its weights too
    output_layer: Any = None  # if a head has its own
    borrowed_output: Any = None  # an 8-bit copy of the target's

    @property
    def as_model(self) -> ModelConfig:
        """Describes the whole model whose pass costs what one of this drafter's does."""
        raise NotImplementedError

    @property
    def extend_weights(self) -> int | None:
        """Counts the weights that `extend` multiplies by, if that is less than a whole pass."""
        return None

    def output_layer_in(self, target: Decoder) -> Any:
        """Returns the output layer of a head, which may be its target's."""
        return next(each for each in (self.output_layer, self.borrowed_output, target.output_layer) if each is not None)

    def plan(self, wanted: TreeShape) -> LocalDrafterConfig:
        """Tells the host how to schedule it."""
        raise NotImplementedError

    def extend(self, target: Decoder, committed: Committed, states: list[Any]) -> tuple[Array | None, list[Any]]:
        """Stores the KV of committed tokens. Also returns, for each, what `start` would take `[T, hidden]`."""
        raise NotImplementedError

    def start(
        self, target: Decoder, batch: DraftBatch, roots: Nodes, latest: Array, states: list[Any]
    ) -> tuple[list[Nodes], Array | None, list[Any]]:
        """Returns the trees' first depth, or all of them if it drafts in one pass, with parents before children.

        `latest [R, hidden]` is what `extend` last returned for each request. If it `carries`, the roots' hidden states
        `[R, hidden]` come second.
        """
        raise NotImplementedError

    def expand(
        self, target: Decoder, batch: DraftBatch, rows: Rows, above: Array | None, states: list[Any]
    ) -> tuple[TopTokens, Array | None, list[Any]]:
        """Runs a frontier. If it `carries`, it gets the parents' hidden states `[T, hidden]`, and returns the rows'."""
        raise NotImplementedError
