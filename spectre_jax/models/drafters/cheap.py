"""Makes a drafter cheaper, with 8-bit weights wherever its `RuntimeConfig` has a kernel for them."""

from spectre_jax.layers import nnx
from spectre_jax.layers.attention import Attention
from spectre_jax.layers.rounding import fill, rounded
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.decoder import MLP, Decoder
from spectre_jax.models.drafters.base import LocalDrafter
from spectre_jax.models.drafters.standalone import DraftModel


def cheapen_model(model: Decoder) -> None:
    """Rounds a whole model that only drafts. An embedding that is also its output layer stays, for the lookups."""
    _round_layers(model, model.runtime)
    if (kernel := model.runtime.int8_output) and (copy := rounded(model.output_layer, model.runtime, kernel)):
        model.head = nnx.data(copy)


def cheapen(drafter: LocalDrafter, target: Decoder) -> None:
    """Rounds a local drafter, whose weights may be abstract. One that borrows an output layer gets a copy of it."""
    if isinstance(drafter, DraftModel):
        cheapen_model(drafter.model)
        return
    if not drafter.follows_updates:
        _round_layers(drafter, drafter.runtime)
    if kernel := drafter.runtime.int8_output:
        own = drafter.output_layer
        if copy := rounded(target.output_layer if own is None else own, drafter.runtime, kernel):
            setattr(drafter, "borrowed_output" if own is None else "output_layer", nnx.data(copy))


def refresh(drafter: LocalDrafter, target: Decoder) -> None:
    """Rounds again what a drafter has copied from its target, which has new weights."""
    if drafter.borrowed_output is not None:
        fill(drafter.borrowed_output, target.output_layer)


def _round_layers(model: nnx.Module, runtime: RuntimeConfig) -> None:
    """Experts and recurrent layers stay as they are."""
    if kernel := runtime.int8_layers:
        for module in [node for _, node in nnx.iter_graph(model) if isinstance(node, Attention | MLP)]:
            for name in list(vars(module)):
                if copy := rounded(getattr(module, name), runtime, kernel):
                    setattr(module, name, copy)
