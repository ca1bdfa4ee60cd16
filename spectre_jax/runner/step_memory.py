"""Sizes the KV pool by what the compiler says that the largest steps need."""

from spectre_jax.compile.compiler import Compilation
from spectre_jax.config.options import EngineOptions
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.loading import LocalModel
from spectre_jax.runner.lowerings import Key, lowerings_for
from spectre_jax.runner.sizing import with_pool

_ON_LOGITS = ("penalize", "sample", "logprobs", "guess")


def fit_pool_to_steps(
    model: Decoder,
    options: EngineOptions,
    estimated: SchedulerConfig,
    local: LocalModel | None = None,
    device_bytes: float | None = None,
) -> SchedulerConfig:
    """`estimated` is from `choose_scheduler_config`. It stands on a CPU, and where an option sizes the pool."""
    if model.runtime.platform == "cpu" or options.max_total_tokens or options.mem_fraction_static is not None:
        return estimated
    programs = Compilation(model, estimated, local, _largest_programs(model, estimated, local)).result()
    analyses = [program.memory_analysis() for program in programs.values()]
    temporary_bytes = max((each.temp_size_in_bytes for each in analyses if each), default=None)
    return with_pool(estimated, model, options, local, device_bytes, temporary_bytes)


def _largest_programs(model: Decoder, config: SchedulerConfig, local: LocalModel | None) -> list[Key]:
    """The largest pass, and whatever works on the largest logits. Drafting has fewer rows, of a smaller model."""
    keys = lowerings_for(model, config, local)
    passes = [key for key in keys if key[1] == config.step_nodes and key[0].startswith(("forward", "layers"))]
    largest = {key[0]: key for key in sorted(keys)}
    names = _ON_LOGITS if local is None or isinstance(local, Decoder) else (*_ON_LOGITS, "local_extend")
    return passes + [largest[name] for name in names if name in largest]
