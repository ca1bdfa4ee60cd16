"""Writes record.json from the released code and its docs. Run this in the repository's root:

mkdir RELEASED && git archive COMMIT ':!tests' | tar -x -C RELEASED
PYTHONPATH=RELEASED:. .venv/bin/python -P tests/released/record.py
"""

import json
import os
import sys
import tempfile
from pathlib import Path


def describe_release(folder):
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")  # before JAX loads

    import spectre_jax
    from tests.released import answers, seeds, servers, surface
    from tests.released.documented import Docs
    from tests.support.chat_model import write_chat_model
    from tests.support.checkpoints import write_checkpoint

    code = Path(spectre_jax.__file__).parents[1]
    if code.resolve() == servers.ROOT.resolve():
        sys.exit("this would record today's code: put the released code first in PYTHONPATH")
    model = write_checkpoint(folder / "target")
    chat_model = write_chat_model(model, folder / "chat")
    docs = Docs(code)
    record = {
        "commands": docs.commands(surface.commands()),
        "python": docs.python_api(surface.python_api()),
        "protocol": surface.protocol(),
        "answers": answers.generate(code, model, folder),
    }
    with (
        servers.serve_drafter(code, write_checkpoint(folder / "drafter", noise=0.04)) as drafter,
        servers.serve_target(code, chat_model, drafter, f"--served-model-name={surface.MODEL_NAME}") as target,
    ):
        with seeds.load(model, devices=1) as llm:
            record["tokens"] = {case: seeds.tokens_from_llm(llm, case) for case in seeds.CASES}
        record["tokens"]["n=3"] = seeds.tokens_of_choices(target)
        record["routes"] = docs.routes(surface.routes(target))
        record["metrics"] = docs.metrics(surface.metrics(target, drafter))
    return record


def render(value, depth=0):
    """JSON with a line for each flag, parameter, field, metric and output."""
    if isinstance(value, dict) and value and depth < 3:
        items = [f"{json.dumps(key)}: {render(item, depth + 1)}" for key, item in value.items()]
        brackets = "{}"
    elif isinstance(value, list) and value and isinstance(value[0], str):
        items = [json.dumps(item) for item in value]
        brackets = "[]"
    else:
        return json.dumps(value)
    indent = "\n" + " " * depth
    return brackets[0] + ",".join(f"{indent} {item}" for item in items) + indent + brackets[1]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(__file__).with_name("record.json").write_text(render(describe_release(Path(scratch))) + "\n")
