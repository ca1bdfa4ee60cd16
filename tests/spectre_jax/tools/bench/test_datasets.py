import functools
import json
import re

import pytest

from spectre_jax import SpectreError
from spectre_jax.tools.bench.datasets import Example, fit, read_dataset
from spectre_jax.weights.checkpoint import small_files
from spectre_jax.weights.tokenizer import Tokenizer

USER, SYSTEM = {"role": "user", "content": "Q"}, {"role": "system", "content": "S"}
long = functools.partial(Example, may_be_cut=True)
LAYOUTS = [
    ({"prompt": "caf\u00e9\u2028x"}, Example("caf\u00e9\u2028x")),
    ({"question": "Q", "answer": "2 + 2 = 4\n#### 1,004"}, Example("Q", "1,004")),
    ({"problem": "Q", "solution": "S", "answer": "\\frac12", "level": 2}, Example("Q")),
    ({"conversations": [{"from": "gpt", "value": "A"}, {"from": "human", "value": "Q"}]}, Example("Q")),
    ({"input": "Q", "context": "C", "answers": ["A"]}, long("C\n\nQ")),
    ({"input": "", "context": "C", "dataset": "gov_report"}, long("C\n\nSummarise the text above.")),
    ({"input": "", "context": "f({x}", "dataset": "lcc"}, long("Continue this code.\nf({x}", raw=True)),
    ({"input": "y", "context": "x\n", "dataset": "repobench-p_e"}, long("Continue this code.\nx\ny", raw=True)),
    ({"question": "Q", "context": "C", "choice_A": "a", "choice_B": "b"}, long("C\n\nQ\n(A) a\n(B) b")),
    ({"category": "qa", "turns": ["Q", "and then"]}, Example("Q")),
    ({"messages": [SYSTEM, USER, {"role": "assistant", "content": "A"}]}, Example([SYSTEM, USER])),
    ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}]}, Example([USER])),
    ("Q", Example("Q")),
]
ROWS = [row for row, _ in LAYOUTS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(tmp_path, data, name="prompts", category=None):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_dataset(tmp_path / name, category)


@pytest.mark.parametrize(
    "data",
    [
        LINES,
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    ],
)
def test_every_layout_in_every_way_of_saving(tmp_path, data):
    assert read(tmp_path, data) == [example for _, example in LAYOUTS]


def test_text_has_a_prompt_on_each_line(tmp_path):
    assert read(tmp_path, "\ufeffone\r\n\r\ntwo") == [Example("one"), Example("two")]
    assert read(tmp_path, "[Draft] one\n", "a.txt") == [Example("[Draft] one")]
    assert len({example.text for example in read_dataset(None)}) == 16


def test_category_chooses_rows(tmp_path):
    assert read(tmp_path, LINES, category="qa") == [Example("Q")]
    with pytest.raises(SpectreError, match="no prompts of the category math"):
        read(tmp_path, LINES, category="math")


def test_mt_bench_is_spec_benchs_first_eight_categories(tmp_path):
    eight = ["writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"]
    others = ["translation", "summarization", "qa", "math_reasoning", "rag"]
    rows = json.dumps([{"category": name, "turns": [name]} for name in eight + others])
    assert [example.text for example in read(tmp_path, rows, category="mt_bench")] == eight


@pytest.mark.parametrize("filler", ["x", "\u4e2d"], ids=["bytes", "characters of three tokens"])
def test_long_context_loses_its_middle_and_other_prompts_nothing(target_model, tmp_path, caplog, filler):
    rows = [{"context": f"START{filler * 900}", "input": "END?"}, {"context": "C", "input": "Q"}, "y" * 900]
    examples = read(tmp_path, json.dumps(rows))
    tokenizer = Tokenizer(small_files(target_model))
    cut, *others = fit(examples, tokenizer, context_length=256, new_tokens=24)
    assert others == examples[1:]
    assert 190 < len(cut.encode(tokenizer)) <= 200
    assert re.fullmatch(r"\[user\]START.*\n\nEND\?\[assistant\]", tokenizer.decode(cut.encode(tokenizer)))
    assert "middle out of 1 prompt" in caplog.text


def test_conversations_without_a_question_are_counted(tmp_path, caplog):
    assert read(tmp_path, '[{"conversations": []}, "Q"]') == [Example("Q")]
    assert "left out 1" in caplog.text


@pytest.mark.parametrize(
    "row",
    [
        *("{", '{"prompt": "a"', "3", '{"turns": []}', '{"prompt": ["a"]}', '{"text": "a"}', '{"prompt": " "}'),
        *('{"messages": []}', '{"messages": [{"content": "a"}]}', '{"conversations": [3]}'),
        pytest.param("[" * 100_000, id="deep"),
    ],
)
@pytest.mark.parametrize("layout", ['{"prompt": "a"}\n\n%s\n"b"\n', '[\n"a",\n%s,\n"b"]'])
def test_bad_row_is_named_by_its_line(tmp_path, layout, row):
    with pytest.raises(SpectreError, match="line 3"):
        read(tmp_path, layout % row)


@pytest.mark.parametrize("data", ["", "[]", '["a"', '["a"] "b"', "a\0b", b"\xff\x00"])
def test_empty_cut_or_binary_file_is_refused(tmp_path, data):
    with pytest.raises(SpectreError, match="prompts"):
        read(tmp_path, data)
