"""`spectre simulate`, against what can be worked out by hand."""

import json
from pathlib import Path

import pytest

from launch.cli import main
from spectre_jax.config.options import EngineOptions
from spectre_jax.models.families import parse_config
from spectre_jax.tools.simulate import waits
from spectre_jax.tools.simulate.costs import Step, from_roofline
from tests.support.configs import QWEN3_06B, QWEN3_32B, QWEN35_27B, parameter_count, write_config

STORED = Path(__file__).with_name("format_1")
TIMES = f"--times={STORED / 'sweep.json'}"  # A pass takes 1 s, and a drafter's step 0.1 s, whatever their sizes.


@pytest.fixture
def planted(monkeypatch):
    """The programs have only the waits that a test lists here, by the start of their names."""
    counts = {}

    def host_waits(lowering):
        return [kind for start, kinds in counts.items() if lowering.program.name.startswith(start) for kind in kinds]

    monkeypatch.setattr(waits, "host_waits", host_waits)
    return counts


@pytest.fixture
def simulate(tmp_path, planted):
    def run(*flags):
        assert main(["simulate", *flags, f"--output={tmp_path / 'out'}"]) == 0
        report = json.loads((tmp_path / "out").read_text())
        (tmp_path / "out").unlink()
        assert report["kind"] == "simulated"
        assert {"model", "drafter", "hardware", "dtype", "command", "version", "date"} <= report["about"].keys()
        return {run["mode"]: {name: each["mean"] for name, each in run["figures"].items()} for run in report["runs"]}

    return run


@pytest.fixture
def configs(tmp_path):
    head = dict(architectures=["DFlashDraftModel"], num_hidden_layers=5, num_target_layers=64, block_size=16)
    head = QWEN3_32B | head | dict(dflash_config=dict(mask_token_id=151669))
    for name, config in (("model", QWEN3_32B), ("draft", QWEN3_06B), ("head", head)):
        (tmp_path / f"{name}.json").write_text(json.dumps(config))
    return lambda name: tmp_path / f"{name}.json"


def test_files_of_format_1_open(simulate):
    found = simulate(TIMES, f"--trace={STORED / 'trace.json'}")
    assert found["plain"]["against_measured"] == pytest.approx(1)
    assert found["ordinary"]["accept_length"] == 1.5  # 8 is guessed and 9 isn't, and a last token needs no draft.


@pytest.mark.slow
def test_chains_run_at_the_speed_of_the_papers_formulas(simulate):
    found = simulate(TIMES, "--acceptance=0.8", "--prompt-tokens=4", "--max-new-tokens=2000", "--num-prompts=2")
    length, hit = 1 + 0.8 + 0.8**2 + 0.8**3, 0.8**4
    rolled_back = (1 - hit) / (1 - hit + 0.8)
    assert found["plain"]["throughput"] == pytest.approx(1)
    assert found["ordinary"]["throughput"] == pytest.approx(length / (1 + (1 - hit) * 0.3), rel=0.04)
    assert found["parallel"]["throughput"] == pytest.approx(rolled_back + (1 - rolled_back) * length, rel=0.04)


@pytest.mark.slow
def test_sharing_a_drafter_costs_speed_and_more_drafters_give_it_back(simulate):
    def paper(*flags):
        load = ["--acceptance=0.8", "--prompt-tokens=4", "--max-new-tokens=100", "--modes=paper"]
        return simulate(TIMES, *load, *flags)["paper"]

    alone, crowded, spread = paper(), paper("--targets=12"), paper("--targets=12", "--drafters=12")
    assert crowded["speed_up"] < 0.9 * alone["speed_up"]
    assert crowded["drafter_busy"] > 1.5 * alone["drafter_busy"]
    assert spread["speed_up"] == pytest.approx(alone["speed_up"], rel=0.1)
    assert paper("--background-rate=0.05")["background_tpot_p50"] > 100


@pytest.mark.slow
def test_trees_lose_little_when_targets_share_a_drafter(simulate, configs):
    pair = [f"--model={configs('model')}", f"--draft-model={configs('draft')}", "--hardware=h200:1"]
    load = ["--acceptance=0.75", "--prompt-tokens=64", "--max-new-tokens=128", "--batch-sizes=16", "--modes=default"]
    alone, shared = (simulate(*pair, *load, f"--targets={count}")["default"]["speed_up"] for count in (1, 2))
    assert shared > 0.85 * alone


def test_plain_step_takes_the_time_to_read_the_weights(simulate, configs):
    pair = [f"--model={configs('model')}", f"--draft-model={configs('draft')}", "--hardware=h200:1"]
    load = ["--acceptance=0.7", "--prompt-tokens=8", "--max-new-tokens=8", "--batch-sizes=1", "--modes=default"]
    found = simulate(*pair, *load, "--efficiency=0.5", "--step-overhead-ms=2")
    read = 2 * (parameter_count(QWEN3_32B) - 151936 * 5120)  # The embedding is only looked up.
    assert found["plain"]["tpot_p50"] == pytest.approx(2 + 1e3 * read / 4.8e12 / 0.5, rel=0.01)


@pytest.mark.slow
def test_a_shared_drafter_takes_the_targets_time_and_a_remote_one_a_device(simulate, configs):
    pair = [f"--model={configs('model')}", f"--draft-model={configs('draft')}", "--hardware=h200:2"]
    load = ["--acceptance=0.8", "--prompt-tokens=8", "--max-new-tokens=800", "--batch-sizes=1", "--modes=ordinary"]
    remote, shared = simulate(*pair, *load), simulate(*pair, *load, "--draft-placement=shared")
    for found, devices in ((remote["plain"], 2), (remote["ordinary"], 3), (shared["ordinary"], 2)):
        assert found["throughput_per_device"] == pytest.approx(found["throughput"] / devices)
    draft_step = 1 + 1e3 * parameter_count(QWEN3_06B) / 4.8e12 / 0.7  # Each device reads half, at two bytes a weight.
    draft_step += 0.02 * (1 + 2 * 28)  # An all-reduce takes 10 us, and its launches as long.
    round_ms = shared["plain"]["tpot_p50"] + 3 * draft_step
    assert shared["ordinary"]["tpot_p50"] == pytest.approx(round_ms / (1 + 0.8 + 0.8**2 + 0.8**3), rel=0.04)


SHORT = ["--acceptance=0.7", "--prompt-tokens=8", "--max-new-tokens=8", "--modes=ordinary"]


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "microseconds"), [([], 20), (["--cuda-graph-collectives"], 10)])
def test_several_gpus_pay_for_each_all_reduce_and_for_its_launches(simulate, configs, capsys, flags, microseconds):
    pair = [f"--model={configs('model')}", f"--draft-model={configs('draft')}", "--hardware=h100:8", *flags]
    found = simulate(*pair, *SHORT, "--batch-sizes=64", "--efficiency=1", "--step-overhead-ms=0")
    read = 2 * (parameter_count(QWEN3_32B) - 151936 * 5120) / 8 / 3.35e12
    on_the_wire = 2 * 7 / 8 * (64 * 5120 * 2) / (0.8 * 450e9)
    expected = read + (1 + 2 * 64) * (microseconds / 1e6 + on_the_wire)
    assert found["plain"]["tpot_p50"] == pytest.approx(1e3 * expected, rel=0.01)
    output = capsys.readouterr().out
    assert "collectives" in output
    assert "host's waits" not in output


@pytest.mark.slow
def test_waits_are_charged_and_named(simulate, configs, planted, capsys):
    pair = [f"--model={configs('model')}", f"--draft-model={configs('draft')}", "--draft-placement=shared"]
    flags = [*pair, *SHORT, "--batch-sizes=1", "--hardware=h200:1"]
    without = simulate(*flags)
    planted["local_"] = ["loop"] * 10
    drafter_waits = simulate(*flags)
    assert drafter_waits["plain"]["tpot_p50"] == without["plain"]["tpot_p50"]
    assert drafter_waits["ordinary"]["tpot_p50"] > without["ordinary"]["tpot_p50"]
    assert "us each: 10 in a pass of the local drafter" in capsys.readouterr().out
    planted["sample"] = ["conditional"] * 5
    assert simulate(*flags)["plain"]["tpot_p50"] == pytest.approx(without["plain"]["tpot_p50"] + 5 * 0.02)
    assert "5 in the target's step" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("hardware", "where", "blocks"),
    [("h200:2", "sample", True), ("h200:2", "local_", False), ("v5p:2", "sample", False)],
)
def test_a_wait_behind_the_pass_makes_a_gpus_dispatch_block(configs, planted, hardware, where, blocks):
    planted[where] = ["conditional"]
    options = EngineOptions(draft_model="any", draft_placement="shared")
    roofline = dict(drafts=False, efficiency=1, overhead=0, local=parse_config(QWEN3_06B))
    assert from_roofline(str(configs("model")), hardware, options, **roofline).blocks == blocks


@pytest.mark.slow
def test_plain_has_the_kv_of_a_server_with_no_drafter(simulate, configs):
    pair = [f"--model={configs('model')}", f"--draft-model={configs('draft')}", "--hardware=h100:1"]
    load = ["--acceptance=0.75", "--max-new-tokens=256", "--batch-sizes=32", "--num-prompts=32", "--modes=ordinary"]
    remote, shared = simulate(*pair, *load), simulate(*pair, *load, "--draft-placement=shared")
    assert shared["plain"]["throughput"] == remote["plain"]["throughput"]
    assert shared["ordinary"]["kv_tokens"] < 32 * (1024 + 256) <= shared["plain"]["kv_tokens"]
    assert shared["ordinary"]["preemptions"] > shared["plain"]["preemptions"] == 0


@pytest.mark.slow
def test_a_head_and_a_remote_drafter_are_shown_alone_and_together(simulate, configs):
    models = [f"--model={configs('model')}", f"--draft-model={configs('head')}", f"--remote-model={configs('draft')}"]
    load = ["--acceptance=0.85", "--remote-acceptance=0.5", "--prompt-tokens=8", "--batch-sizes=1"]
    found = simulate(*models, *load, "--hardware=h200:1")
    assert list(found) == ["plain", "local", "remote", "default"]
    assert found["local"]["accept_length"] > 4 > found["remote"]["accept_length"] > 1.5
    assert found["default"]["throughput"] > 0.97 * found["local"]["throughput"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([TIMES, "--acceptance=1.5"], "acceptance"),
        ([TIMES, "--acceptance=0.5", "--drafters=2"], "drafters"),
        ([TIMES, f"--trace={STORED / 'trace.json'}", "--max-new-tokens=5"], "only 4 tokens"),
        ([TIMES, f"--trace={STORED / 'sweep.json'}"], "is not a trace"),
        ([f"--times={STORED / 'trace.json'}", "--acceptance=0.5"], "is not a report"),
        (["--hardware=h200:1", "--acceptance=0.5"], "needs --model"),
        ([TIMES], "needs --trace or --acceptance"),
        ([TIMES, "--acceptance=0.5", "--kv-cache-dtype=fp8_e4m3"], "go with --hardware"),
    ],
)
def test_each_mistake_gets_one_line(capsys, flags, message):
    assert main(["simulate", *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_each_request_of_a_hybrid_costs_a_read_and_a_write_of_its_state(planted, tmp_path):
    model = write_config(tmp_path, QWEN35_27B)
    cost = from_roofline(model, "h200:1", EngineOptions(), drafts=False, efficiency=1, overhead=0)
    one, many = (cost.seconds(Step("decode", 32, 32, requests, 0)) for requests in (1, 32))
    assert (many - one) / 31 == pytest.approx(2 * 48 * 48 * 128 * 128 * 4 / 4.8e12, rel=0.03)


def test_models_own_head_drafts_without_a_draft_model(simulate, tmp_path):
    model = write_config(tmp_path, QWEN35_27B | dict(num_hidden_layers=16))
    found = simulate(f"--model={model}", "--hardware=h200:1", "--acceptance=0.8", "--batch-sizes=1", "--num-prompts=1")
    assert found["default"]["accept_length"] > 2


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_text(json.dumps(content))
        return f"--{name}={tmp_path / name}"

    return write


def trace_of(output, **more):
    return dict(format=1, source="made up", answers=[dict(prompt=[1, 2], output=output, **more)])


def sweep_with(**step_times):
    """The stored sweep, with no remote drafter."""
    sweep = json.loads((STORED / "sweep.json").read_text())
    return sweep | dict(step_times=sweep["step_times"] | dict(chain={}) | step_times)


def test_lookup_alone_gains_on_text_that_repeats_and_on_no_other(simulate, configs, write):
    flags = [f"--model={configs('model')}", "--hardware=h200:1", "--speculative-algorithm=NGRAM", "--batch-sizes=1"]
    repeating = simulate(*flags, write("trace", trace_of([3, 4, 5, 6] * 25)))
    assert list(repeating) == ["plain", "default"]
    assert repeating["default"]["speed_up"] > 3
    assert repeating["default"]["accepted_from_lookup"] > 0.7
    decoding = repeating["plain"]["tpot_p50"] / repeating["default"]["tpot_p50"]  # The estimate leaves out prefill.
    assert repeating["default"]["estimated_speed_up"] == pytest.approx(decoding, rel=0.02)
    fresh = simulate(write("times", sweep_with()), write("trace", trace_of(list(range(3, 7)))))
    assert (fresh["default"]["speed_up"], fresh["default"]["accepted_from_lookup"]) == (pytest.approx(1), 0)


def test_no_drafter_decodes_plainly_and_fp8_halves_the_kv_that_it_reads(simulate, configs):
    flags = [f"--model={configs('model')}", "--hardware=h200:1", "--batch-sizes=1", "--efficiency=1"]
    flags += ["--prompt-tokens=20000", "--max-new-tokens=4", "--num-prompts=1"]
    wide, narrow = simulate(*flags), simulate(*flags, "--kv-cache-dtype=fp8_e4m3")
    assert list(wide) == ["plain"]
    saved = 20000 * 64 * 2 * 8 * 128  # a byte for each number of a key and a value, in 64 layers of 8 heads
    assert wide["plain"]["tpot_p50"] - narrow["plain"]["tpot_p50"] == pytest.approx(1e3 * saved / 4.8e12, rel=0.05)


def test_flags_that_say_too_little_or_too_much_about_drafts_are_refused(write, capsys):
    answers = write("trace", trace_of([3, 4, 5, 6]))
    for sweep, flags, message in [
        (sweep_with(), ["--acceptance=0.5"], "needs --trace"),
        (sweep_with(), [answers, "--modes=paper"], "needs a drafter"),
        (sweep_with(), [answers, "--round-trip-ms=1"], "no remote drafter"),
        (sweep_with(draft_tokens=1), ["--acceptance=0.5"], "--draft-model"),
        (sweep_with(chain={1: 0.1}), [answers], "recorded with no drafter"),
    ]:
        assert main(["simulate", write("times", sweep), *flags]) == 1
        assert message in capsys.readouterr().err


def test_a_heads_chains_gain_what_its_rates_by_depth_say(simulate, write):
    by_depth = [dict(accepted=accepted, tried=1000) for accepted in (900, 600, 300)]
    trace = trace_of(list(range(3, 1003))) | dict(head=dict(by_depth=by_depth, by_rank=by_depth[:1]))
    head = dict(drafter=dict(width=1, reads_hidden_states=True), passes={1: 0.1})
    flags = [write("times", sweep_with(local=head)), write("trace", trace), "--max-new-tokens=1000"]
    found = simulate(*flags, "--modes=ordinary")["ordinary"]
    length = 1 + 0.9 + 0.9 * 0.6 + 0.9 * 0.6 * 0.3
    assert found["accept_length"] == pytest.approx(length, rel=0.03)
    assert found["speed_up"] == pytest.approx(length / (1 + 3 * 0.1), rel=0.03)
    assert found["accepted_from_local"] == pytest.approx(1 - 1 / length, rel=0.03)


@pytest.mark.parametrize("kept", [4, 8, 16])
def test_trace_simulates_with_any_number_of_guesses(simulate, write, kept):
    """The right token is the drafter's second guess, so only a tree can gain."""
    output = list(range(100, 140))
    guesses = [[(0, 0.4), (token, 0.4), *((other, 0.01) for other in range(1, kept - 1))] for token in output]
    flags = [TIMES, write("trace", trace_of(output, guesses=guesses)), "--max-new-tokens=40"]
    found = simulate(*flags, "--modes", "ordinary", "default")
    assert found["default"]["accept_length"] > 1.3 > found["ordinary"]["accept_length"]
