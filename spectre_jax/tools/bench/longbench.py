"""LongBench's rows. What one asks for depends on its task, which its `dataset` names. The wording is ours."""

from typing import NamedTuple


class Task(NamedTuple):
    template: str
    raw: bool = False  # LongBench's runner leaves the chat template out for code and few-shot tasks.


_QUESTION = Task("{context}\n\n{input}")
_SUMMARY = Task("{context}\n\nSummarise the text above.")
_CODE = Task("Continue this code.\n{context}{input}", raw=True)
_FEW_SHOT = Task("Answer the last item as in these examples.\n\n{context}\n{input}", raw=True)
_RETRIEVAL = Task("{context}\n\nWhich of the paragraphs above does this abstract describe?\n\n{input}")
_TASKS = {
    **dict.fromkeys(("lcc", "repobench-p"), _CODE),
    **dict.fromkeys(("trec", "triviaqa", "samsum", "lsht"), _FEW_SHOT),
    **dict.fromkeys(("passage_retrieval_en", "passage_retrieval_zh"), _RETRIEVAL),
    "passage_count": Task("{context}\n\nHow many different paragraphs are there above, not counting repeats?"),
}


def task_of(name: object, question: str) -> Task:
    """LongBench-E adds `_e` to a name. The other tasks either have a question, or want a summary."""
    return _TASKS.get(str(name).removesuffix("_e"), _QUESTION if question else _SUMMARY)
