"""The check at start-up, with interpreted kernels, some of them broken on purpose."""

import dataclasses
import logging
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from kernels_pallas.tree_attention.api import Backend
from spectre_jax import SpectreError
from spectre_jax.platform import autotuning
from spectre_jax.platform.autotuning import autotune
from spectre_jax.platform.crash_marker import CrashMarker
from spectre_jax.platform.kernel_cases import attention
from spectre_jax.platform.kernel_cases.attention import AttentionSizes
from spectre_jax.platform.kernel_cases.case import AutotuneJob, KernelCase
from tests.support.gpu import CARDS
from tests.support.kernel_cases import abstract_cases

SIZES = AttentionSizes(4, 2, 64, 32, jnp.dtype("bfloat16"))
SMALL, LARGE = Backend("tpu", True, 32, serial=True), Backend("tpu", True, 128)
CONTEST = AutotuneJob("attention", SIZES, [SMALL, LARGE])


@pytest.fixture(autouse=True)
def timed(monkeypatch, tmp_path, caplog):
    """The kernels that have been timed. The larger block is made the faster."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    caplog.set_level(logging.INFO, "spectre_jax")
    kernels = []
    monkeypatch.setattr(KernelCase, "seconds", lambda _, kernel: kernels.append(kernel) or 1 / kernel.block_slots)
    return kernels


def sabotage(monkeypatch, broken, fault):
    def faulty(kernel, *args, attend=attention.attend):
        return attend(kernel, *(fault(*args) if kernel in broken else args))

    monkeypatch.setattr(attention, "attend", jax.jit(faulty, static_argnums=0))


def crash(*_):
    raise RuntimeError("out of shared memory\nand a long trace")


FAULTS = {
    "ignores the tree": (lambda q, c, b: (q, c, b._replace(ancestors=b.ancestors | 2)), "off the reference"),
    "reads an unused slot": (lambda q, c, b: (q, c, b._replace(prefix=b.prefix + 1)), "inf off the reference"),
    "won't compile": (crash, "RuntimeError: out of shared memory"),
}


def test_fastest_kernel_is_chosen_logged_and_remembered(timed, caplog):
    assert autotune(CONTEST) == LARGE
    assert "tpu in blocks of 128 (interpreted), the fastest of 2 that passed on cpu" in caplog.text
    timed.clear()
    assert (autotune(CONTEST), timed) == (LARGE, [])
    assert "as checked before" in caplog.text
    autotune(dataclasses.replace(CONTEST, sizes=dataclasses.replace(SIZES, heads=2)))
    assert timed == [SMALL, LARGE]


@pytest.mark.parametrize("fault", FAULTS)
def test_kernel_that_fails_is_reported_at_every_start_and_never_chosen(fault, monkeypatch, timed, caplog):
    sabotage(monkeypatch, [LARGE], FAULTS[fault][0])
    assert [autotune(CONTEST), autotune(CONTEST)] == timed == [SMALL, SMALL]
    errors = [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]
    assert len(errors) == 2
    assert all("blocks of 128" in error and FAULTS[fault][1] in error for error in errors)


@pytest.mark.slow
def test_a_full_size_case_takes_the_tpu_kernel_past_the_pages_in_scalar_memory(monkeypatch):
    monkeypatch.setattr(attention, "_KV_BYTES", 1 << 20)
    cases = AttentionSizes(1, 1, 64, 128, jnp.dtype("bfloat16"), has_long_table=True).cases(small=False)
    (case,) = [each for each in cases if each.name == "long branches"]
    assert case.args[2].page_table.nbytes > 1 << 19
    assert case.error_of(case.result(Backend("tpu", True))) < case.tolerance


def test_cases_have_the_tiles_that_serving_has():
    """With Qwen3-8B's heads, a GPU's tile holds up to 32 nodes."""
    job = AutotuneJob("attention", AttentionSizes(32, 8, 128, 64, jnp.dtype("bfloat16"), max_running=128), [])
    shapes = {case.name: (len(queries), len(batch.node_counts)) for case, (queries, _, batch) in abstract_cases(job)}
    expected = {  # tokens, sequences, and nodes in a tile
        "one request's decode": (8, 8, 8),
        "decode": (32, 32, 8),
        "verify": (80, 80, 8),
        "one request's verify": (32, 2, 32),
        "prefill": (512, 32, 32),
    }
    gpu = Backend("gpu", card=CARDS["wgmma"])
    assert {name: (*shapes[name], gpu.tile_size(*shapes[name], 32, 8)) for name in expected} == expected


@pytest.mark.slow
@pytest.mark.parametrize("backend", [Backend("xla"), Backend("xla", static=True), Backend("tpu", True)], ids=repr)
def test_back_end_agrees_with_the_reference_on_every_full_size_case(backend, monkeypatch):
    monkeypatch.setattr(attention, "_KV_BYTES", 1 << 20)
    for case in AttentionSizes(2, 1, 64, 64, jnp.dtype("float32"), has_window=True).cases(small=False):
        assert case.error_of(case.result(backend)) < case.tolerance, case.name


def test_when_every_kernel_fails_none_is_chosen_and_the_log_says_so(monkeypatch, caplog):
    sabotage(monkeypatch, [SMALL, LARGE], crash)
    assert autotune(CONTEST) is None
    assert (caplog.records[-1].levelno, "NO KERNEL PASSED for attention" in caplog.messages[-1]) == (
        logging.ERROR,
        True,
    )


def test_kernel_that_leaves_the_device_unusable_is_skipped_by_the_next_start(monkeypatch, tmp_path, caplog):
    with monkeypatch.context() as patch:
        sabotage(patch, [LARGE], crash)
        patch.setattr(autotuning, "_is_device_usable", lambda: False)
        with pytest.raises(SpectreError, match="the next start skips it"):
            autotune(CONTEST)
    assert autotune(CONTEST) == SMALL
    Path(re.search(r"has ended earlier starts \(delete (\S+)", caplog.text)[1]).unlink()
    assert autotune(CONTEST) == LARGE


def test_a_kernel_is_skipped_once_two_starts_in_a_row_have_died_in_its_check(tmp_path):
    marker = CrashMarker(tmp_path / "folder" / "marker")
    with pytest.raises(KeyboardInterrupt), marker.guarding(), marker.guarding():  # as two servers that start together
        raise KeyboardInterrupt
    script = "with CrashMarker(Path(sys.argv[1])).guarding(): os.kill(os.getpid(), 9)"
    imports = f"import os, sys; from pathlib import Path; from {CrashMarker.__module__} import CrashMarker"

    def crash_in_check():
        assert subprocess.run([sys.executable, "-c", f"{imports}\n{script}", marker.path]).returncode == -9

    crash_in_check()
    with marker.guarding():
        pass
    crash_in_check()
    crash_in_check()
    with pytest.raises(SpectreError, match="has ended earlier starts"), marker.guarding():
        pass


def test_damaged_or_unwritable_record_only_costs_a_check(tmp_path, timed, caplog):
    autotune(CONTEST)
    (record,) = (tmp_path / "spectre-jax" / "kernels" / "cpu").iterdir()
    record.write_bytes(b"\xff\x00")
    assert autotune(CONTEST) == LARGE
    record.unlink()
    record.mkdir()
    assert autotune(CONTEST) == LARGE
    assert len(timed) == 6
    assert "cannot write" in caplog.text
