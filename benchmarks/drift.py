"""Takes a machine's drift out of a comparison, when turns are too long for the drift to fall on all alike."""

import collections
import statistics
from collections.abc import Mapping

from spectre_jax.speculation.history import Pass


def excess_seconds(passes: Mapping[str, list[Pass]]) -> dict[str, float]:
    """Returns how much longer each contender's passes took than the median of everyone's passes of the same size.

    It can't tell drift from a drafter that slows the target's passes, and takes out both.
    """
    alike = collections.defaultdict[tuple[int, bool], list[float]](list)
    for own in passes.values():
        for each in own:
            alike[each.rows, each.prefill].append(each.seconds)
    usual = {size: statistics.median(seconds) for size, seconds in alike.items()}
    return {name: sum(each.seconds - usual[each.rows, each.prefill] for each in own) for name, own in passes.items()}
