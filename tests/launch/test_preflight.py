"""What `spectre preflight` does without a compiler. tests/compilers has the rest."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from launch.cli import main
from spectre_jax.config.options import EngineOptions
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.families import parse_config
from spectre_jax.parallel.mesh import abstract_mesh
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.tools.preflight.hardware import HARDWARE
from spectre_jax.tools.preflight.roofline import roofline
from tests.support.configs import FP8, QWEN3_06B, QWEN3_32B, QWEN3_235B, dflash_head, parameter_count, write_config


@pytest.fixture
def refusal(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def run(config, *flags):
        assert main(["preflight", f"--model={write_config(tmp_path, config)}", *flags]) == 1
        return capsys.readouterr().err

    return run


@pytest.mark.slow
def test_model_that_does_not_fit_is_refused_with_what_would(refusal):
    message = refusal(QWEN3_235B, "--hardware=v5e:8", "--ep-size=8")
    assert "don't fit" in message
    assert "would fit on v5e:64, v6e:16, v5p:8, tpu7x:8, h100:8, h200:4, a100:8, b200:4" in message


def test_split_of_the_experts_is_checked_against_the_hardware(refusal):
    assert "use --ep-size 2 or 4 or 8" in refusal(QWEN3_235B | FP8, "--hardware=h100:8", "--ep-size=1")
    assert "ep_size (8) must divide" in refusal(QWEN3_235B, "--hardware=b200:4", "--ep-size=8")


@pytest.fixture
def drafter_file(tmp_path):
    def write(config):
        (path := tmp_path / "drafter.json").write_text(json.dumps(config))
        return path

    return write


@pytest.mark.slow
def test_what_would_fit_counts_the_drafter(refusal, drafter_file):
    """On an H100, the target leaves 10 GB. This context takes 8.6 GB, and the drafter's weights and KV 5 GB more."""
    flags = ["--context-length=32768", "--hardware=v5e:1"]
    assert "h100:1," in refusal(QWEN3_32B, *flags).partition("it would fit on")[2]
    message = refusal(QWEN3_32B, *flags, f"--speculative-draft-model-path={drafter_file(QWEN3_06B)}")
    assert "h100:2," in message.partition("the pair would fit on")[2]
    assert f"the weights ({2 * (parameter_count(QWEN3_32B) + parameter_count(QWEN3_06B)) / 1e9:.1f} GB" in message


@pytest.mark.parametrize(
    ("drafter", "flags", "reason"),
    [
        (dflash_head(QWEN3_235B), [], "depth (num_hidden_layers) of 94"),
        (dflash_head(QWEN3_32B), ["--speculative-algorithm=EAGLE3"], "is a head for DFLASH"),
        (QWEN3_06B, ["--speculative-algorithm=DFLASH"], "is a whole model"),
        (QWEN3_06B, ["--speculative-algorithm=SPECTRE"], "is for a drafter process"),
    ],
)
def test_drafter_that_cannot_share_the_targets_devices_is_refused(refusal, drafter_file, drafter, flags, reason):
    assert reason in refusal(QWEN3_32B, "--hardware=h100:8", f"--draft-model={drafter_file(drafter)}", *flags)


@pytest.mark.parametrize("hardware", ["v6e", "v9:8", "h100:3", "h100:0", ""])
def test_unknown_hardware_is_refused_with_the_choices(refusal, hardware):
    assert "KIND is one of v5e, v6e" in refusal(QWEN3_32B, f"--hardware={hardware}")


@pytest.mark.parametrize(("hardware", "extra"), [("v6e:8", "tpu"), ("H100:8", "cuda"), ("b200:1", "cuda")])
def test_missing_compiler_is_named(refusal, hardware, extra, monkeypatch):
    monkeypatch.setattr("spectre_jax.tools.preflight.topology._installed_cuda", lambda: None)
    assert f"pip install '.[{extra}]'" in refusal(QWEN3_32B, f"--hardware={hardware}")


def test_metadata_queries_are_turned_off_before_jax_loads(tmp_path):
    """A stand-in for JAX reports its environment, so no libtpu can load here."""
    (tmp_path / "jax.py").write_text("import json, os\nprint(json.dumps(dict(os.environ)))\nraise SystemExit")
    hostile = {"PYTHONPATH": str(tmp_path), "TPU_SKIP_MDS_QUERY": "0", "JAX_PLATFORMS": "tpu"}
    command = [sys.executable, "-m", "launch", "preflight", "--hardware=v6e:8", "--model"]
    output = subprocess.check_output([*command, write_config(tmp_path, QWEN3_32B)], env=os.environ | hostile)
    seen = json.loads(output)
    assert (seen["TPU_SKIP_MDS_QUERY"], seen["JAX_PLATFORMS"]) == ("1", "cpu")


def test_parameter_counts_are_the_published_ones():
    assert (round(parameter_count(QWEN3_32B) / 1e9, 1), round(parameter_count(QWEN3_235B) / 1e9)) == (32.8, 235)


def test_roofline_follows_the_active_parameters():
    """Qwen3-235B-A22B is named for the 22 billion that a token uses, of which the embedding table is 0.6."""
    model = Decoder(parse_config(QWEN3_235B), runtime_config_for(EngineOptions(), abstract_mesh(4), "gpu"))
    h100, active, everything = HARDWARE["h100"], 21.6e9, 234.5e9
    one, many, huge = (
        roofline("", model, h100, sequences=1, nodes=nodes, sampled=nodes, context=1) for nodes in (1, 256, 100_000)
    )
    assert (one.bound, many.bound, huge.bound) == ("memory", "memory", "compute")
    assert one.milliseconds == pytest.approx(2 * active / 4 / 3.35e9, rel=0.02)
    assert many.milliseconds == pytest.approx(2 * everything / 4 / 3.35e9, rel=0.02)
    assert huge.milliseconds == pytest.approx(2 * active * 100_000 / 4 / 989e9, rel=0.02)


@pytest.mark.slow
def test_roofline_waits_for_the_busiest_device_and_for_each_launch():
    def milliseconds(ep_size, launches=0):
        runtime = runtime_config_for(EngineOptions(tp_size=8, ep_size=ep_size), abstract_mesh(8), "gpu")
        model = Decoder(parse_config(QWEN3_235B), runtime)
        return roofline("", model, HARDWARE["h100"], launches, sequences=1, nodes=1, sampled=1, context=1).milliseconds

    # Split by width, a device reads an eighth of each of a token's 8 experts. By expert, it reads those that it holds.
    devices = np.argsort(np.random.default_rng(0).random((5000, 128)))[:, :8] // 16
    busiest = np.mean([np.bincount(chosen).max() for chosen in devices])
    expert_ms = 94 * 3 * 4096 * 1536 * 2 / 3.35e9
    assert milliseconds(8) - milliseconds(1) == pytest.approx((busiest - 1) * expert_ms, rel=0.05)
    assert milliseconds(1, launches=1500) - milliseconds(1) == pytest.approx(3)
