"""llama.cpp with a draft model, through its own `llama-speculative-simple`."""

import dataclasses
import re
import subprocess

from spectre_jax.core.errors import SpectreError


@dataclasses.dataclass(frozen=True)
class DraftedLlama:
    program: str
    gguf: str
    draft_gguf: str
    setting: str  # the longest draft, and the least probability of a token in it: "4:0.5"
    threads: int

    def decode(self, prompt: str, limit: int) -> tuple[str, int, float]:
        """Returns the text with its prompt, the tokens decoded, and the seconds that they took after the prefill."""
        longest, _, least = self.setting.partition(":")
        flags = {
            "--model": self.gguf,
            "--spec-type": "draft-simple",
            "--spec-draft-model": self.draft_gguf,
            "--spec-draft-n-max": longest,
            "--spec-draft-p-min": least or 0,
            "--threads": self.threads,
            "--spec-draft-threads": self.threads,
            "--ctx-size": 1024,
            "--temp": 0,
            "--top-k": 1,
            "--n-predict": limit - 1,  # It stops once it has more.
            "--prompt": prompt,
        }
        command = [self.program, "--no-escape", *(str(part) for pair in flags.items() for part in pair)]
        done = subprocess.run(command, capture_output=True, errors="replace")
        if not (found := re.search(r"decoded +(\d+) tokens in +([\d.]+) seconds", done.stderr)):
            raise SpectreError(f"{self.program} gave no timing: {done.stderr[-500:]}")
        return done.stdout.lstrip("\n"), int(found[1]), float(found[2])
