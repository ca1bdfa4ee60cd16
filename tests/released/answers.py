"""A file of answers from `spectre generate --output`, which a later release must resume."""

import subprocess
import sys

from tests.released import servers


def generate(code, model, folder, stored=()):
    """Runs the command in `folder`, on a file that has the rows `stored`. Returns the file's rows afterwards."""
    (folder / "model").symlink_to(model)  # A row's hash covers the model's name as it was typed.
    (folder / "in.txt").write_text("a\nb\n")
    (folder / "out.jsonl").write_text("".join(f"{row}\n" for row in stored))
    flags = ["--input=in.txt", "--output=out.jsonl", "--model=model", "--raw", "--seed=1", "--max-new-tokens=4"]
    command = [sys.executable, "-m", "launch", "generate", *flags, *servers.SMALL_FLAGS]
    subprocess.run(command, cwd=folder, env=servers.environment(code), check=True)
    return (folder / "out.jsonl").read_text().splitlines()
