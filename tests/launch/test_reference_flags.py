import re
import shlex
from pathlib import Path

import pytest

from launch.arguments import build_parser, engine_options
from launch.serve import run_follower
from launch.sglang_flags import adopt_reference_flags
from spectre_jax import SpectreError

PAGE = (Path(__file__).parents[2] / "docs/migration.md").read_text()


def adopted(flags):
    args = build_parser().parse_args(["serve", "--model=m", *flags.split()])
    adopt_reference_flags(args)
    return args, engine_options(args)


def test_drafters_flags_become_ours():
    args, options = adopted(
        "--spectre-role draft --spectre-zmq-port 30090 --spectre-draft-priority --speculative-algorithm SPECTRE "
        "--spectre-max-draft-priority-steps 7 --spectre-max-batch-size 3200"
    )
    assert (args.draft_port, options.draft_priority_steps, options.draft_load_limit) == (30090, 7, 3200)
    assert not options.speculation.enabled


def test_targets_flags_become_ours_or_name_their_replacement(caplog):
    args, options = adopted(
        "--speculative-algorithm SPECTRE --spectre-role target --spectre-zmq-addr ::1 --spectre-zmq-port 30090 "
        "--spectre-max-batch-size 1600 --spectre-reject-interval 2000 --spectre-retry-fail-ratio 0.6 "
        "--spectre-retry-min-count 15 --spectre-no-draft-ratio 0.5"
    )
    assert (args.draft_port, options.speculation.drafters, options.draft_load_limit) == (None, ("[::1]:30090",), None)
    assert len(re.findall(r"--spectre-\S+ has no effect: .*--(mode|draft-load-limit)", caplog.text)) == 5


@pytest.mark.parametrize(
    "flags",
    ["--spectre-zmq-addr a", "--spectre-zmq-port 1", "--spectre-role draft --spectre-zmq-port 1 --draft-port 2"],
)
def test_half_a_link_or_two_are_refused(flags):
    with pytest.raises(SpectreError, match="--draft-port"):
        adopted(flags)


def test_port_defaults_to_the_references(caplog):
    assert adopted("--spectre-role target")[1].speculation.drafters == ("127.0.0.1:30009",)
    assert adopted("--spectre-role target --spectre-zmq-addr 0.0.0.0")[1].speculation.drafters == ("127.0.0.1:30009",)
    assert adopted("--spectre-role draft --spectre-zmq-addr 127.0.0.1")[0].draft_port == 30009
    assert adopted("--spectre-role target --drafter a:1")[1].speculation.drafters == ("a:1",)
    assert adopted("--spectre-role draft --draft-port 1")[0].draft_port == 1
    assert not caplog.text


@pytest.mark.parametrize("role", ["target", "draft"])
def test_references_two_machine_command_is_answered_with_ours(role, caplog):
    adopted(f"--spectre-role {role} --spectre-zmq-addr 127.0.0.2")  # As the target's own address would be.
    assert ("dials itself" in caplog.text) == (role == "target")
    drafter, target = (
        build_parser().parse_args(command.split()) for command in re.findall(r"`spectre (.*?)`", caplog.text)
    )
    assert (drafter.draft_host, drafter.draft_port, target.drafter) == ("0.0.0.0", 30009, ["DRAFTER_HOST:30009"])


def test_target_that_is_given_another_machine_dials_it(caplog):
    _, options = adopted("--spectre-role target --spectre-zmq-addr 192.0.2.1")  # Only parsed: nothing is sent.
    assert (options.speculation.drafters, caplog.text) == (("192.0.2.1:30009",), "")


def test_follower_takes_the_leaders_command(monkeypatch):
    followed = []
    monkeypatch.setattr("launch.serve.follow", lambda _, options, *rest, **hooks: followed.append(options))
    hosts = "--tp 2 --nnodes 2 --node-rank 1 --dist-init-addr 127.0.0.1:29500"
    flags = f"serve --model m --speculative-algorithm SPECTRE --spectre-role target {hosts}"
    run_follower(build_parser().parse_args(flags.split()))
    assert followed[0].speculation.drafters == ("127.0.0.1:30009",)


def test_migration_page_has_every_flag_and_its_commands_parse():
    flags = {f"--{name.replace('_', '-')}" for name in vars(adopted("")[0]) if name.startswith("spectre_")}
    assert flags == set(re.findall(r"`(--spectre-[a-z-]+)", PAGE))
    commands = re.findall(r"^spectre (.*)", PAGE.replace("\\\n", ""), re.MULTILINE)
    assert len(commands) >= 2
    for command in commands:
        build_parser().parse_args(shlex.split(command, comments=True))
