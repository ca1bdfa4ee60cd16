"""A draft head's architecture: DFlash, DSpark or EAGLE-3. h[i] is the target's residual stream entering layer i."""

import dataclasses
from typing import Any, Literal

from spectre_jax.core.config import ModelConfig
from spectre_jax.core.errors import InputError

Algorithm = Literal["EAGLE3", "DFLASH", "DSPARK"]
MAX_BLOCK_SIZE = 32  # A block's rows see each other through one 32-bit word of the tree mask.


@dataclasses.dataclass(frozen=True)
class LayerMask:
    """What a row sees in one of a head's layers."""

    causal: bool = False  # within a block
    window: int | None = None  # positions, counting the row's own
    anchored: bool = False  # Every row sees `window` positions before the block instead, as speculators trains.


@dataclasses.dataclass(frozen=True)
class HeadConfig:
    algorithm: Algorithm
    layers: ModelConfig  # the head's own. Its vocabulary is the target's.
    masks: tuple[LayerMask, ...]  # one for each layer
    target_hidden_size: int
    target_num_layers: int | None  # None where the layout doesn't record it
    taps: tuple[int, ...] | None  # indices of h; None leaves them to the algorithm's default
    draft_vocab_size: int
    own_embedding: bool  # False uses the target's
    own_output_layer: bool

    # DFlash and DSpark.
    block_size: int = 0
    first_row: int = 0  # of a block, that predicts a token: 0 if the anchor's own row does, or else 1
    mask_token_id: int = 0
    embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    softcap: float | None = None
    markov_rank: int = 0
    has_confidence: bool = False
    confidence_with_markov: bool = False

    # EAGLE-3.
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False

    @property
    def depth(self) -> int:
        """Tokens that one block predicts."""
        return self.block_size - self.first_row

    @property
    def num_taps(self) -> int:
        if self.taps is not None:
            return len(self.taps)
        return 3 if self.algorithm == "EAGLE3" else self.layers.num_layers

    @property
    def reduced_vocab(self) -> bool:
        return self.draft_vocab_size < self.layers.vocab_size

    def feature_layers(self, target_layers: int) -> tuple[int, ...]:
        """The indices of h that the head reads, in a target of this depth."""
        if self.taps is not None:
            return self.taps
        if self.algorithm == "EAGLE3":
            return (2, target_layers // 2, target_layers - 3)
        if self.num_taps == 1:
            return (target_layers // 2 + 1,)
        # The outputs of layers spaced evenly from 1 to L - 3.
        return tuple(round(1 + i * (target_layers - 4) / (self.num_taps - 1)) + 1 for i in range(self.num_taps))

    def with_tables(self, *, embedding: bool, output_layer: bool) -> "HeadConfig":
        """This head with tables of its own where asked, and wherever the target's would have the wrong shape."""
        other_width = self.layers.hidden_size != self.target_hidden_size
        return dataclasses.replace(
            self,
            own_embedding=embedding or other_width,
            own_output_layer=output_layer or other_width or self.reduced_vocab,
        )

    def check_target(self, target: ModelConfig, head_name: str, target_name: str) -> None:
        sizes: list[tuple[str, Any, int]] = [
            ("width (hidden_size)", self.target_hidden_size, target.hidden_size),
            ("depth (num_hidden_layers)", self.target_num_layers, target.num_layers),
            ("vocabulary (vocab_size)", self.layers.vocab_size, target.vocab_size),
        ]
        differences = [
            f"a {what} of {wanted}, and {target_name} has {found}"
            for what, wanted, found in sizes
            if wanted not in (None, found)
        ]
        taps = self.feature_layers(target.num_layers)
        if self.target_num_layers in (None, target.num_layers) and not all(0 <= i < target.num_layers for i in taps):
            differences.append(
                f"the inputs of layers {list(taps)}, counted from 0, "
                f"and {target_name} has a depth (num_hidden_layers) of {target.num_layers}"
            )
        if differences:
            raise InputError(f"{head_name} was made for another target: it needs {'; and '.join(differences)}")

    def check_algorithm(self, given: str, head_name: str) -> None:
        # DeepSeek publishes its DFlash heads as DSpark models without the Markov head.
        also_dflash = self.algorithm == "DSPARK" and self.markov_rank == 0
        if given.upper() != self.algorithm and not (also_dflash and given.upper() == "DFLASH"):
            raise InputError(
                f"--speculative-algorithm is {given}, but {head_name} is a head for {self.algorithm}: "
                f"pass {self.algorithm}, or leave the flag out"
            )
