"""The command line's help, and how an option's declaration becomes a flag."""

import argparse
import dataclasses
import re
import subprocess
import sys

import pytest

from launch.arguments import CommandParser, build_parser, given_fields, http_options
from launch.sglang_flags import RULES
from spectre_jax import SpectreError
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.declarations import option, validate
from spectre_jax.server.options import HttpOptions

(COMMANDS,) = (each.choices for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction))


def test_help_says_what_the_product_is_without_loading_jax():
    command = [sys.executable, "-X", "importtime", "-m", "launch", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "An LLM inference server in JAX" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "launch.arguments" in imported
    assert "jax" not in imported


def test_help_of_serve_starts_with_examples_that_parse_and_then_the_model():
    usage, examples = COMMANDS["serve"].format_help().split("\nmodel:\n  --model MODEL")[0].split("\n\nexamples:\n")
    assert usage == "usage: spectre serve --model MODEL [flags]"
    commands = [line.split() for line in examples.splitlines() if line and "#" not in line]
    assert len(commands) >= 2
    assert all(build_parser().parse_args(words[1:]).model for words in commands)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_flag_is_explained_and_no_help_points_to_the_docs(command):
    parser = COMMANDS[command]
    unexplained = [each.dest for each in parser._actions if len((each.help or "").split("(default")[0].split()) < 3]
    assert unexplained == []
    assert not re.search(r"docs/|\.md\b", parser.format_help())


def test_no_refusal_points_to_the_docs(capsys):
    with pytest.raises(SystemExit, match="2"):
        build_parser().parse_args(["serve", "--model=m", "--no-such-flag"])
    assert not re.search(r"docs/|\.md\b", capsys.readouterr().err + " ".join(rule.why for rule in RULES))


def test_serve_has_a_flag_for_every_option():
    names = {field.name for options in (EngineOptions, HttpOptions) for field in dataclasses.fields(options)}
    assert names <= {action.dest for action in COMMANDS["serve"]._actions}


def test_one_declaration_gives_the_flag_its_help_and_its_check():
    @dataclasses.dataclass(frozen=True)
    class Options:
        beam_width: int = option(2, "beams to keep", "W", group="search", aliases=("--beams",), ge=1, le=8)
        unlisted: bool = option(False, "has no group, and so no flag")

        __post_init__ = validate

    parser = CommandParser()
    parser.add_options(Options)
    assert re.search(r"search:\s+--beam-width( W)?, --beams W\s+beams to keep \(default: 2\)\n$", parser.format_help())
    assert given_fields(parser.parse_args([]), Options) == {}
    assert Options(**given_fields(parser.parse_args(["--beams=3"]), Options)) == Options(beam_width=3)
    with pytest.raises(SpectreError, match="beam_width must be between 1 and 8, not 9"):
        Options(beam_width=9)


@pytest.mark.parametrize(("name", "words"), [("api_key", "the API key"), ("admin_api_key", "the admin API key")])
def test_key_comes_from_its_flag_or_the_environment(name, words, monkeypatch):
    def key(*flags):
        sglangs = ["--reasoning-parser=qwen3", "--tool-call-parser=qwen25", "--enable-metrics"]
        return getattr(http_options(build_parser().parse_args(["serve", "--model=m", *sglangs, *flags])), name)

    flag = "--" + name.replace("_", "-")
    monkeypatch.setenv(f"SPECTRE_{name.upper()}", "outer")
    assert (key(), key(f"{flag}=inner")) == ("outer", "inner")
    with pytest.raises(SpectreError, match=f"{words} is empty"):
        key(f"{flag}=")


def test_flags_reach_the_http_options():
    flags = "--log-level=WARNING --access-log --log-interval=2.5 --max-messages=9 --tool-call-parser=qwen3_coder"
    options = http_options(build_parser().parse_args(["serve", "--model=m", *flags.split()]))
    assert (options.log_level, options.access_log, options.log_interval) == ("warning", True, 2.5)
    assert options.max_messages == 9
