import json

import pytest

from launch.answer_file import AnswerFile
from spectre_jax import SpectreError

PROMPTS = ["a", "\u00e9", "c"]


def write(path, *indices):
    with AnswerFile(path, PROMPTS, "settings") as file:
        for index in indices:
            if index not in file.done:
                file.append({"index": index, "prompt": PROMPTS[index], "output_ids": [index]})
                assert json.loads(path.read_bytes().splitlines()[-1])["index"] == index  # It is there at once.
    return path.read_bytes()


def test_run_cut_at_any_byte_ends_as_an_unbroken_one(tmp_path):
    whole, unfinished = write(tmp_path / "whole", 0, 1, 2), write(tmp_path / "part", 2, 1)
    for length in range(len(unfinished) + 1):
        (tmp_path / "cut").write_bytes(unfinished[:length])
        assert write(tmp_path / "cut", 2, 1, 0) == whole


@pytest.mark.parametrize(
    "change",
    [
        lambda _: b"my notes",
        lambda _: b'{"prompt": "a"}\n',
        lambda data: data.replace(b'"a"', b'"b"'),
        lambda data: data + data,
        lambda data: data[:20] + b"\n" + data,
    ],
)
def test_file_that_is_not_this_runs_is_left_alone(tmp_path, change):
    path = tmp_path / "out"
    path.write_bytes(before := change(write(path, 0)))
    with pytest.raises(SpectreError, match="a new file"):
        write(path, 1)
    assert path.read_bytes() == before


def test_two_runs_cannot_share_a_file(tmp_path):
    with AnswerFile(tmp_path / "out", PROMPTS, "settings"), pytest.raises(SpectreError, match="another run"):
        write(tmp_path / "out", 0)
    assert not (tmp_path / "out").exists()


def test_rows_without_a_fingerprint_resume_and_the_new_ones_get_theirs(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(older := write(path, 0).replace(b', "fingerprint": null', b""))
    with AnswerFile(path, PROMPTS, "settings") as file:
        assert file.has_rows_without_fingerprint
        file.use_checkpoint("first")
        file.append({"index": 1, "prompt": PROMPTS[1], "output_ids": [1]})
    assert path.read_bytes().startswith(older)
    with AnswerFile(path, PROMPTS, "settings") as file, pytest.raises(SpectreError, match="line 2 is from other"):
        file.use_checkpoint("second")
