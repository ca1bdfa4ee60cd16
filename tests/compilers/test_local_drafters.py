"""Drafters on the target's own devices, compiled by the real GPU compiler. Nothing here runs them.

Their programs don't depend on the target's depth, so only sizes come from the whole models.
"""

import math
import re

import jax
import pytest

from spectre_jax.config.model import is_head
from spectre_jax.config.options import EngineOptions
from spectre_jax.models.drafters.head_config import parse_head_config
from spectre_jax.models.families import parse_config
from spectre_jax.runner.programs.program_set import ProgramSet
from spectre_jax.runner.sizing import bytes_per_device
from spectre_jax.tools.preflight import hlo
from spectre_jax.tools.preflight.hardware import parse_hardware
from spectre_jax.tools.preflight.rehearsal import local_keys, plan, usable_bytes
from tests.support.configs import EAGLE3_HEAD, QWEN3_06B, QWEN3_32B, QWEN3_235B, dflash2_head, dflash_head, dspark_head

PAIRS = {
    "DFlash on h100:1": (QWEN3_32B, dflash_head(QWEN3_32B)),
    "0.6B on h100:1": (QWEN3_32B, QWEN3_06B),
    "0.6B on h100:8": (QWEN3_235B, QWEN3_06B),
    "EAGLE-3 on h100:8": (QWEN3_32B, EAGLE3_HEAD),
    "DSpark on h100:8": (QWEN3_32B, dspark_head(QWEN3_32B, num_layers=2)),
    "DFlash2 on h100:8": (QWEN3_32B, dflash2_head(QWEN3_32B, num_layers=2)),
}
EXHAUSTIVE = ("DFlash2 on h100:8",)
WITH_FORWARD = ("DFlash on h100:1", "EAGLE-3 on h100:8")  # The target's pass is alike for every head.
TARGET_LAYERS = 4  # the fewest that have every layer a head reads by default
DRAFT_MODEL_LAYERS = 2
SHORTLIST = 2 * 40 + 2  # numbers from each shard for a node: logits and their ids, a peak, and a sum
CANDIDATES = 2 * 16 + 3  # the same for a depth of DFlash2, which has two sums and sends every depth's at once
PASSES_ON = ("parameter", "get-tuple-element", "bitcast", "tuple", "while")

pytestmark = pytest.mark.timeout(900)


class Program:
    def __init__(self, compiled, model, caches):
        """`model` is whose weights it may read, and `caches` is what it updates."""
        self.memory, self.caches = compiled.memory_analysis(), caches
        self.matrix_sizes = {elements(each) for each in jax.tree.leaves(model) if each.size > each.shape[-1]}
        self._bodies = hlo.computations(compiled.as_text())
        everything = [each for body in self._bodies.values() for each in body]
        fused = {name for each in everything if each.op == "fusion" for name in self._called(each)}
        # A newer XLA may wrap a kernel in a fusion.
        self.custom_calls = [each for each in everything if each.op == "custom-call"]
        # Only these write their results to memory.
        self.unfused = [each for name, body in self._bodies.items() if name not in fused for each in body]

    def _called(self, instruction):
        own = instruction.mentions & self._bodies.keys()
        return own.union(*(self._called(each) for name in own for each in self._bodies[name]))

    def ops(self, instruction):
        """Its own, or those that it fuses."""
        if instruction.op != "fusion":
            return {"dot" if "__cublas" in instruction.rest else instruction.op}
        return {each.op for name in self._called(instruction) for each in self._bodies[name]}

    def weight_readers(self):
        """A loop's body gets the weights as parts of its parameter."""
        views, readers = set(), []
        for each in self.unfused:
            if each.op == "parameter" or (each.op in ("get-tuple-element", "bitcast") and each.mentions & views):
                if each.result.startswith("(") or (each.result.startswith("bf16") and each.sizes & self.matrix_sizes):
                    views.add(each.name)
            elif each.op not in (*PASSES_ON, "conditional") and each.mentions & views:
                readers.append(each)
        return readers


class Pair:
    def __init__(self, name):
        (target, draft), (self.hardware, self.devices) = PAIRS[name], parse_hardware(name.split()[-1])
        self.whole, self.is_head = self._plan(target, draft), is_head(draft)
        self.layers = draft["num_hidden_layers"] if self.is_head else DRAFT_MODEL_LAYERS
        draft = draft | {"num_hidden_layers": self.layers, "num_target_layers": TARGET_LAYERS}
        model, config, local = cut = self._plan(target | {"num_hidden_layers": TARGET_LAYERS}, draft)

        programs = ProgramSet(*cut)
        lowerings, keys = programs.lowerings, local_keys(programs)
        del keys["local_compact"]
        if not self.is_head:  # A draft model's first depth runs no layer, since it has read the root already.
            del keys["local_draft"]
        if self.is_head:  # XLA merges small products that share an input, as a head's keys and values do.
            keys["small local_extend"] = min(key for key in lowerings if key[0] == "local_extend")
            del keys["local_extend_short"]  # It is the target's commit, and then the same work.
        caches = local.state_specs(config)
        self.programs = {
            program: Program(lowerings[key]().compile(), (model, local), caches) for program, key in keys.items()
        }
        if name in WITH_FORWARD:
            forward = lowerings["forward", config.verified_rows]().compile()
            self.programs["forward"] = Program(forward, model, model.state_specs(config))

    def _plan(self, target, draft):
        draft = parse_head_config(draft) if is_head(draft) else parse_config(draft)
        return plan(parse_config(target), EngineOptions(), self.hardware, self.devices, draft)


def elements(array):
    """On each device."""
    return math.prod(array.sharding.shard_shape(array.shape))


def marks(name):
    return [pytest.mark.xdist_group(name), *[pytest.mark.exhaustive] * (name in EXHAUSTIVE)]


@pytest.fixture(scope="module", params=[pytest.param(name, marks=marks(name)) for name in PAIRS])
def pair(request):
    return Pair(request.param)


def test_every_layer_that_attends_calls_the_pallas_kernel(pair):
    expected = {  # A head's context needs only keys and values.
        "local_draft": pair.layers,
        "local_deepen": pair.layers,
        "local_extend": 0 if pair.is_head else pair.layers,
        "small local_extend": 0,
        "forward": TARGET_LAYERS,
    }
    for name, program in pair.programs.items():
        calls = [each for each in program.custom_calls if "tree_attention_wgmma" in each.rest]
        assert len(calls) == expected[name], name


def test_only_activations_and_the_samplers_candidates_cross_between_devices(pair):
    config, hidden = pair.whole.scheduler_config, pair.whole.drafter.as_model.hidden_size
    has_selector = pair.is_head and pair.whole.drafter.config.selector_rank
    each_request = CANDIDATES * config.local_depth(config.max_running) if has_selector else SHORTLIST
    for name, program in pair.programs.items():
        assert not [each.op for each in program.unfused if re.match(".*all-to-all|collective|reduce-sc", each.op)]
        gathered = {max(each.sizes) for each in program.unfused if each.op in ("all-gather", "all-gather-start")}
        assert len(gathered) == (name in ("local_draft", "local_deepen") and pair.devices > 1), name
        assert max(gathered, default=0) <= config.max_running * pair.devices * each_request, name
        reduced = [size for each in program.unfused if each.op.startswith("all-reduce") for size in each.sizes]
        assert max(reduced, default=0) <= config.step_nodes * hidden, name


def test_kv_caches_are_updated_in_place(pair):
    for name, program in pair.programs.items():
        assert program.memory.alias_size_in_bytes >= bytes_per_device(program.caches), name
        size = elements(program.caches[0])
        writers = [each for each in program.unfused if size in each.sizes and each.op not in PASSES_ON]
        assert len(writers) >= len(program.caches), name
        assert not [
            each for each in writers if each not in program.custom_calls or "rope_and_store" not in each.rest
        ], name
        # A part of a cache would show here.
        assert program.memory.temp_size_in_bytes < bytes_per_device(program.caches[0]), name


def test_weights_are_read_only_by_products_and_embedding_lookups(pair):
    for name, program in pair.programs.items():
        readers = program.weight_readers()
        matrices = 1 if pair.is_head and "extend" in name else 4  # of each layer, at least
        assert len(readers) >= matrices * (TARGET_LAYERS if name == "forward" else pair.layers), name
        assert not [each[:3] for each in readers if not program.ops(each) & {"dot", "gather"}], name


def test_whole_pair_fits(pair):
    model, config, local = pair.whole
    held = bytes_per_device((model, local, *ProgramSet(*pair.whole).state_specs().values()))
    memories = [program.memory for program in pair.programs.values()]
    results = sum(memory.output_size_in_bytes - memory.alias_size_in_bytes for memory in memories)
    logits = config.verified_rows * config.vocab_size * 4 / pair.devices
    step = 2 * results + logits + max(memory.temp_size_in_bytes for memory in memories)
    assert held + step < usable_bytes(pair.hardware)
