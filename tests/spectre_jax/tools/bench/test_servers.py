"""What a report says of a server's flags."""

import asyncio
import types

from spectre_jax.config.options import EngineOptions
from spectre_jax.tools.bench import servers

CHOSEN = dict(context_length=256, page_size=16, mem_fraction_static=0.01, speculative_num_draft_tokens=1)


def described(info):
    async def offered(_):
        return info

    about = asyncio.run(servers.describe(types.SimpleNamespace(offered=offered)))
    return about["server flags"], about["server settings, given or chosen at start-up"]


def test_only_what_was_passed_is_shown_as_a_flag():
    flags, settings = described(EngineOptions(tp_size=2, quantization="int8").public() | CHOSEN)
    assert flags == "--quantization int8 --tp-size 2"
    assert settings == "context_length 256, page_size 16, mem_fraction_static 0.01"


def test_values_that_sglang_may_have_chosen_are_not_shown_as_flags():
    info = dict(attention_backend="fa3", disable_radix_cache=True, dp_size=1, tp_size=1, api_key="hush")
    assert described(info) == ("--disable-radix-cache", "attention_backend fa3")
