"""Files that change while they are read give exactly one checkpoint, or an error."""

import collections
import concurrent.futures
import contextlib
import itertools
import os
import random
import shutil
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from convert.conversion import convert
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import InputError
from spectre_jax.models.drafters.head_weights import fit_head, load_head
from spectre_jax.models.drafters.loading import open_draft
from spectre_jax.weights import snapshot
from spectre_jax.weights.checkpoint import open_checkpoint
from spectre_jax.weights.inventory import Inspection
from spectre_jax.weights.loader import load_decoder
from spectre_jax.weights.staging import stage_weights
from spectre_jax.weights.tokenizer import Tokenizer
from tests.support import forward
from tests.support.checkpoints import reference_greedy, write_checkpoint, write_tokenizer
from tests.support.engines import deploy, prompt
from tests.support.heads import write_head
from tests.support.http import serving
from tests.support.sweeps import slow

FILE, OPTIONS = "model.safetensors", EngineOptions()


@pytest.fixture(scope="module")
def layouts(target_model, draft_model, tmp_path_factory):
    """The same two checkpoints in each layout."""
    root, pair = tmp_path_factory.mktemp("layouts"), [Path(target_model), Path(draft_model)]
    for index, noise in enumerate((0.0, 0.04)):
        write_checkpoint(root / f"sharded{index}", noise=noise, shard_size="300KB")
        convert(str(pair[index]), str(root / f"converted{index}"), OPTIONS)
    return {"single": pair, **{kind: [root / f"{kind}0", root / f"{kind}1"] for kind in ("sharded", "converted")}}


def values(model):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(model)]


def weight_files(folder):
    return sorted([*folder.glob("*.safetensors"), *folder.glob("weights/*/*/0*")])


def rename_in(source, file):
    shutil.copyfile(source, file.with_name("partial"))
    file.with_name("partial").replace(file)


def rename_files(folder, new):
    for file in weight_files(new):
        rename_in(file, folder / file.relative_to(new))


def overwrite_files(folder, new):
    for file in weight_files(new):
        with (folder / file.relative_to(new)).open("r+b") as stream:
            stream.write(file.read_bytes())


def truncate_files(folder, _):
    for file in weight_files(folder):
        os.truncate(file, 0)


def swap_folder(folder, new):
    shutil.copytree(new, folder.with_name("next"))
    folder.rename(folder.with_name("previous"))
    folder.with_name("next").rename(folder)
    shutil.rmtree(folder.with_name("previous"))


def move_link(link, folder):
    link.with_name("moving").symlink_to(folder)
    link.with_name("moving").replace(link)


@contextlib.contextmanager
def midway(change):
    """Runs `change` once, between two of the reads inside."""
    read, reads = Inspection._read, itertools.count()

    def interrupted(*arguments):
        if next(reads) == 3:
            change()
        return read(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Inspection, "_read", interrupted)
        yield


@pytest.mark.slow
def test_200_raced_updates_each_serve_exactly_one_checkpoint_or_get_a_400(layouts, target_model, tmp_path):
    pair, draw = layouts["single"], random.Random(0)
    weights = [values(forward.load(each)) for each in pair]
    tokens = [reference_greedy(str(each), prompt(20), 8) for each in pair]
    assert tokens[0] != tokens[1]
    assert all(ours != theirs for ours, theirs in zip(*weights, strict=True))  # So any mix equals neither.
    live, link = shutil.copytree(pair[0], tmp_path / "live"), tmp_path / "latest"
    link.symlink_to(live)

    def write(path, new, kind, pause):
        time.sleep(pause)
        if path == link:
            move_link(link, draw.choice([layouts["sharded"][new], pair[new], live]))
        if kind == "rename":
            rename_files(live, pair[new])
        elif kind == "rewrite":
            shutil.copyfile(pair[new] / FILE, live / FILE)
        elif kind == "swap":
            swap_folder(live, pair[new])

    outcomes, served, seconds = collections.Counter(), 0, 0.0
    with (
        contextlib.closing(deploy(target_model)) as engine,
        serving(engine) as client,
        concurrent.futures.ThreadPoolExecutor(1) as writer,
    ):
        for number in range(200):
            path, kind = draw.choice([live, link]), draw.choice(["rename", "rename", "rewrite", "swap"])
            # The writer strikes at a random moment of an update, however long one takes here.
            writing, start = writer.submit(write, path, number % 2, kind, draw.random() * seconds), time.monotonic()
            answer = client.http.post("/update_weights_from_disk", json={"model_path": str(path)})
            if answer.status_code == 200:
                seconds, served = time.monotonic() - start, weights.index(values(engine.model))
                outcomes[served] += 1
            else:
                assert (answer.status_code, values(engine.model)) == (400, weights[served])
                outcomes["changed while" in answer.json()["message"] and "noticed"] += 1
            writing.result()
            greedy = client.generate(input_ids=prompt(20), sampling_params={"temperature": 0, "max_new_tokens": 8})
            assert greedy["output_ids"] == tokens[served]
    assert all(outcomes[each] for each in (0, 1, "noticed")), outcomes


@pytest.mark.parametrize("change", [rename_files, overwrite_files, truncate_files, swap_folder])
@pytest.mark.parametrize("layout", ["sharded", slow("single"), slow("converted")])
def test_change_is_refused_at_start_up_and_in_an_update(layouts, target_model, tmp_path, layout, change):
    old, new = layouts[layout]
    model, served = forward.load(target_model), open_checkpoint(target_model)
    for name, read in {"start": forward.load, "update": lambda at: stage_weights(model, served, OPTIONS, at)}.items():
        folder = shutil.copytree(old, tmp_path / name / "model")
        with (
            midway(lambda at=folder: change(at, new)),
            pytest.raises(InputError, match=r"changed while|damaged|cannot"),
        ):
            read(str(folder))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["single", "sharded"])
def test_conversion_of_changing_files_publishes_nothing_and_starts_again(layouts, tmp_path, layout):
    old, new = layouts[layout]
    folder = shutil.copytree(old, tmp_path / "model")
    with midway(lambda: rename_files(folder, new)), pytest.raises(InputError, match="changed while"):
        convert(str(folder), str(tmp_path / "out"), OPTIONS)
    assert not (tmp_path / "out").exists()
    convert(str(folder), str(tmp_path / "out"), OPTIONS)
    assert values(forward.load(tmp_path / "out")) == values(forward.load(new))


@pytest.mark.parametrize("layout", ["single", "sharded", "converted"])
def test_link_that_moves_gives_the_checkpoint_that_it_first_named(layouts, tmp_path, layout):
    (old, new), link = layouts[layout], tmp_path / "latest"
    link.symlink_to(old)
    with midway(lambda: move_link(link, new)):
        model = forward.load(link)
    assert link.resolve() == new
    assert values(model) == values(forward.load(old))


def test_small_file_that_changes_after_it_was_read_is_refused(layouts, target_model, tmp_path):
    runtime = forward.load(target_model).runtime
    for name in ("config.json", f"{FILE}.index.json", "tokenizer.json"):
        folder = shutil.copytree(layouts["sharded"][0], tmp_path / name)
        checkpoint = open_checkpoint(str(folder))
        (folder / name).write_text((folder / name).read_text() + "\n")
        with pytest.raises(InputError, match=f"{name} changed while"):
            load_decoder(checkpoint, runtime, progress=False)
    write_tokenizer(folder, swap=True)
    with pytest.raises(InputError, match="changed while"):
        Tokenizer(checkpoint)


def test_head_that_changes_is_refused(target_model, tmp_path):
    target, file = forward.load(target_model), tmp_path / FILE
    head = fit_head(open_draft(write_head(tmp_path, target_model, "zlab-dflash")), open_checkpoint(target_model))
    with midway(lambda: rename_in(file, file)), pytest.raises(InputError, match="changed while"):
        load_head(head, target.config, target.runtime, progress=False)


def test_served_folder_whose_writer_has_stopped_between_shards_is_refused(layouts, tmp_path):
    old, new = layouts["sharded"]
    folder = shutil.copytree(old, tmp_path / "model")
    model, served = forward.load(folder), open_checkpoint(str(folder))
    for source in (new, old):  # The second round shows that an update is remembered as the start was.
        *first, last = weight_files(source)
        for file in first:
            rename_in(file, folder / file.name)
        with pytest.raises(InputError, match=f"only partly replaced: .*{last.name}"):
            stage_weights(model, served, OPTIONS, str(folder))
        rename_in(last, folder / last.name)
        stage_weights(model, served, OPTIONS, str(folder)).install()
        assert values(model) == values(forward.load(source))


def test_fresh_shards_are_watched_until_their_writer_would_have_gone_on(layouts, tmp_path, monkeypatch):
    old, new = layouts["sharded"]
    folder, first = shutil.copytree(old, tmp_path / "model"), weight_files(new)[0]
    rename_in(first, folder / first.name)
    monkeypatch.setattr(snapshot, "SETTLE_SECONDS", 1e6)
    monkeypatch.setattr(snapshot.time, "sleep", lambda seconds: seconds > 1e5 and rename_files(folder, new))
    with pytest.raises(InputError, match="changed while"):
        forward.load(folder)
