"""The destination appears whole or not at all."""

import collections
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

from convert import conversion, staging
from convert.staging import Staging
from spectre_jax.weights import checkpoint
from tests.support.checkpoints import edited_copy, write_checkpoint
from tests.support.sweeps import first_and_slow

# The real command, with small parts, after some sabotage.
SCRIPT = """
import os, pathlib, resource, signal, sys
from convert import parts
from launch.cli import main
parts.PART_BYTES = 200_000
def kill_at(owner, name, call, after=False):
    real, calls = getattr(owner, name), iter(range(1, 10**6))
    def fatal(*args):
        if next(calls) != call:
            return real(*args)
        if after:
            real(*args)
        os.kill(os.getpid(), signal.SIGKILL)
    setattr(owner, name, fatal)
{}
sys.exit(main(["convert", *sys.argv[1:]]))
"""


def sabotaged(sabotage, *arguments):
    command = [sys.executable, "-c", SCRIPT.format(sabotage), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def contents(folder):
    tensors = checkpoint.open_checkpoint(str(folder)).tensors()
    return {name: tensor.read(tensor.whole).tobytes() for name, tensor in tensors.items()}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.usefixtures("small_parts")
@pytest.mark.slow
def test_killed_conversion_resumes_without_writing_a_part_twice(convert, target_model, tmp_path, caplog):
    assert sabotaged('kill_at(parts, "write_part", 3)', target_model, tmp_path / "out").returncode == -signal.SIGKILL
    assert names(tmp_path) == ["out.partial"]
    first = next((tmp_path / "out.partial").glob("new/weights/00000/*/0*")).stat()
    convert(target_model, tmp_path / "out")
    assert "resuming: 2 of" in caplog.text
    assert next((tmp_path / "out").glob("weights/00000/*/0*")).stat().st_mtime_ns == first.st_mtime_ns
    assert (names(tmp_path), contents(tmp_path / "out")) == (["out"], contents(target_model))


@pytest.mark.usefixtures("small_parts")
@pytest.mark.slow
def test_parts_of_another_source_are_not_resumed(convert, target_model, draft_model, tmp_path):
    source = edited_copy(target_model, tmp_path / "source")
    sabotaged('kill_at(parts, "write_part", 3)', source, tmp_path / "out")
    convert(edited_copy(draft_model, tmp_path / "source"), tmp_path / "out")
    assert contents(tmp_path / "out") == contents(draft_model) != contents(target_model)


@pytest.mark.usefixtures("small_parts")
@pytest.mark.slow
def test_failed_write_keeps_the_old_checkpoint_and_is_resumed(convert, target_model, draft_model, tmp_path):
    """A limit on file size fails a write in the middle of a part, as a full disk would."""
    convert(target_model, tmp_path / "out")
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))"
    result = sabotaged(limit, draft_model, tmp_path / "out", "--overwrite")
    assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
    assert f"spectre: error: cannot write {tmp_path / 'out'} (File too large)" in result.stderr
    assert contents(tmp_path / "out") == contents(target_model)
    convert(draft_model, tmp_path / "out", "--overwrite")
    assert (names(tmp_path), contents(tmp_path / "out")) == (["out"], contents(draft_model))


@pytest.mark.usefixtures("small_parts")
@pytest.mark.slow
def test_kill_between_the_renames_of_an_overwrite_loses_neither(convert, target_model, draft_model, tmp_path):
    convert(target_model, tmp_path / "out")
    hook = "from convert import staging\npublish = staging.Staging.publish\n"
    hook += 'staging.Staging.publish = lambda *a, **k: kill_at(pathlib.Path, "rename", 1, True) or publish(*a, **k)'
    assert sabotaged(hook, draft_model, tmp_path / "out", "--overwrite").returncode == -signal.SIGKILL
    assert contents(tmp_path / "out.partial" / "old") == contents(target_model)
    convert(draft_model, tmp_path / "out", "--overwrite")
    assert (names(tmp_path), contents(tmp_path / "out")) == (["out"], contents(draft_model))


@pytest.fixture
def small_disk(monkeypatch):
    monkeypatch.setattr(conversion.shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(100_000))


@pytest.mark.usefixtures("small_disk")
def test_disk_is_checked_before_writing(convert, target_model, tmp_path):
    assert "not enough disk space" in convert(target_model, tmp_path / "out", status=1)
    assert not names(tmp_path)


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """A stand-in for the hub, with one sharded model. Returns the downloads that were asked for."""
    remote = Path(write_checkpoint(tmp_path_factory.mktemp("remote"), shard_size="300KB"))
    snapshot, asked = tmp_path_factory.mktemp("cache") / "c0ffee", []

    def download(repo, allow_patterns, revision):
        snapshot.mkdir(exist_ok=True)
        files = [file for pattern in allow_patterns for file in remote.glob(pattern)]
        asked.append((repo, revision, {file.suffix for file in files}))
        for file in files:
            (snapshot / file.name).write_bytes(file.read_bytes())
        return str(snapshot)

    def download_file(repo, name, revision):
        commits = {"c0ffee": snapshot, "v2": snapshot, None: snapshot.with_name("main")}
        return str(commits[revision] / name)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    return asked


def test_revision_is_resolved_once_and_recorded(convert, hub, tmp_path):
    convert("some/model", tmp_path / "out", "--revision=v2")
    assert hub == [("some/model", "c0ffee", {".json", ".jinja"}), ("some/model", "c0ffee", {".safetensors"})]
    assert checkpoint.open_checkpoint(str(tmp_path / "out")).manifest["source"]["commit"] == "c0ffee"


@pytest.mark.usefixtures("small_disk")
def test_disk_is_checked_before_downloading(convert, hub, tmp_path):
    assert "not enough disk space" in convert("some/model", tmp_path / "out", status=1)
    assert len(hub) == 1


@pytest.mark.usefixtures("small_parts")
def test_only_a_converted_checkpoint_is_replaced_and_only_with_overwrite(convert, target_model, tmp_path):
    convert(target_model, tmp_path / "out")
    assert "--overwrite replaces it" in convert(target_model, tmp_path / "out", status=1)
    inside = edited_copy(target_model, tmp_path / "out" / "source")
    assert "would be lost with it" in convert(inside, tmp_path / "out", "--overwrite", status=1)
    for precious in (inside, tmp_path, Path(inside, "config.json")):
        assert "only a converted checkpoint" in convert(target_model, precious, "--overwrite", status=1)
    assert contents(inside) == contents(tmp_path / "out") == contents(target_model)


@pytest.mark.parametrize(
    "name",
    first_and_slow(
        ["weights/00000/lm_head.weight/a", "evals/results.jsonl", "LICENSE-notes", "weights/notes.txt", ".git/HEAD"]
    ),
)
def test_overwrite_deletes_nothing_that_convert_did_not_write(convert, target_model, draft_model, tmp_path, name):
    convert(target_model, tmp_path / "out")
    precious = tmp_path / "out" / name
    precious.parent.mkdir(exist_ok=True)
    precious.write_text("mine")
    assert f"holds {name}, which convert did not" in convert(draft_model, tmp_path / "out", "--overwrite", status=1)
    assert (precious.read_text(), contents(tmp_path / "out")) == ("mine", contents(target_model))


@pytest.mark.slow
def test_file_that_appears_just_before_the_overwrite_is_kept(convert, target_model, tmp_path, monkeypatch):
    convert(target_model, tmp_path / "out")
    monkeypatch.setattr(staging, "_sync", lambda _: (tmp_path / "out.partial/new").exists() and notes.write_text("a"))
    notes = tmp_path / "out" / "notes"
    convert(target_model, tmp_path / "out", "--overwrite")
    assert names(tmp_path / "out.partial/old") == ["notes"]
    assert "holds notes" in convert(target_model, tmp_path / "out", "--overwrite", status=1)


def test_checkpoint_of_an_earlier_release_is_overwritten(convert, target_model, tmp_path):
    stored = min(Path(__file__).with_name("format_1").glob("*/spectre.json")).parent
    convert(target_model, shutil.copytree(stored, tmp_path / "out"), "--overwrite")
    assert (names(tmp_path), contents(tmp_path / "out")) == (["out"], contents(target_model))


def test_staging_folder_is_neither_shared_nor_taken_from_the_user(convert, target_model, tmp_path):
    with Staging(tmp_path / "out").claimed("another job"):
        assert "another conversion is writing" in convert(target_model, tmp_path / "out", status=1)
    edited_copy(target_model, tmp_path / "out.partial")
    assert "is in the way" in convert(target_model, tmp_path / "out", status=1)
    assert contents(tmp_path / "out.partial") == contents(target_model)
