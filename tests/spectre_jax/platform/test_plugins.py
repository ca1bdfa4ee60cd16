"""A stub stands for the accelerator's plugin, and a few files for the machine."""

import importlib.util
import os
import subprocess
from unittest import mock

import jax
import pytest

from spectre_jax import SpectreError
from spectre_jax.platform import plugins
from tests.support.engines import SMALL_FLAGS
from tests.support.processes import SPECTRE

pytestmark = pytest.mark.skipif(
    any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu")), reason="a real plugin would start"
)

RAISES = "def initialize(): raise RuntimeError('the driver is too old')"
NO_BACKEND = """
from jax.extend.backend import register_backend_factory
def no_client(): raise RuntimeError('the driver is too old')
def initialize(): register_backend_factory('stub', no_client, priority=500, fail_quietly=False)
"""


@pytest.fixture
def generate(tmp_path, target_model):
    def run(plugin, platforms, *flags):
        (tmp_path / "jax_plugins").mkdir()
        (tmp_path / "jax_plugins" / "xla_stub.py").write_text(plugin)
        path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        command = [*SPECTRE, "generate", "Hello", f"--model={target_model}", "--max-new-tokens=2", *SMALL_FLAGS, *flags]
        environment = os.environ | dict(PYTHONPATH=path, JAX_PLATFORMS=platforms)
        return subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plugin", "platforms", "drafts"),
    [(RAISES, "", True), (NO_BACKEND, "", False), (RAISES, "cuda", False)],
    ids=["fails to load", "fails to start", "asked for by name"],
)
def test_broken_plugin_is_refused_with_what_to_install(generate, draft_model, plugin, platforms, drafts):
    result = generate(plugin, platforms, *[f"--draft-model={draft_model}"] * drafts)
    assert (result.returncode, result.stdout) == (1, "")
    message = result.stderr.splitlines()[-1]
    assert all(part in message for part in ("the driver is too old", "pip install '.[", "JAX_PLATFORMS=cpu"))


@pytest.mark.slow
def test_broken_plugin_is_no_obstacle_to_one_who_asks_for_the_cpu(generate):
    result = generate(RAISES, "cpu")
    assert result.returncode == 0, result.stderr


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A folder for `/dev`, the PCI bus and the driver's version. JAX has its CPU, and JAX_PLATFORMS is unset."""
    jax.devices()
    monkeypatch.setattr(plugins, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(plugins, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(plugins, "NVIDIA_DRIVER", tmp_path / "version")
    jax.config.update("jax_platforms", "")
    yield tmp_path
    jax.config.update("jax_platforms", "cpu")


@pytest.mark.parametrize(("driver", "extra"), [("535.161.08", "cuda12"), ("580.65.06", "cuda")])
def test_gpu_without_a_plugin_is_refused_with_the_extra_for_its_driver(machine, driver, extra):
    (machine / "nvidia0").touch()
    (machine / "version").write_text(f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Tue Mar  5 2024")
    with pytest.raises(SpectreError, match=rf"has an NVIDIA GPU, .* run pip install '\.\[{extra}\]'"):
        plugins.start_backend()


def test_tpu_without_a_plugin_is_refused_but_googles_other_devices_are_not(machine):
    (card := machine / "0000:00:04.0").mkdir()
    (card / "vendor").write_text("0x1ae0\n")
    (card / "device").write_text("0x0042\n")  # a network card
    plugins.start_backend()
    (card / "device").write_text("0x006f\n")
    with pytest.raises(SpectreError, match=r"has a TPU, .* pip install '\.\[tpu\]'"):
        plugins.start_backend()


@pytest.mark.parametrize(("python", "names_python"), [((3, 11, 7), True), ((3, 12, 1), False)])
def test_gpu_with_too_old_a_jax_is_refused_with_what_to_install(machine, python, names_python):
    with (
        mock.patch.multiple(jax, devices=lambda: [mock.Mock(platform="gpu")], __version_info__=(0, 10, 2)),
        mock.patch.object(plugins, "sys", mock.Mock(version_info=python)),
        pytest.raises(SpectreError, match=r"GPUs need jax 0\.11\.2 or later.* pip install '\.\[cuda\]'") as raised,
    ):
        plugins.start_backend()
    assert ("python3.12 -m venv" in str(raised.value)) == names_python
