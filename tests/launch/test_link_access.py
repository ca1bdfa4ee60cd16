"""What is refused beyond loopback. No model exists, so a refusal that came after any loading would not be seen."""

import socket

import grpc
import pytest

from launch.cli import main
from spectre_jax import LLM, SpectreError
from spectre_jax.config.options import EngineOptions
from spectre_jax.tools.bench.contenders import Contenders
from spectre_jax.transport.access import check_links

HOSTS = "--tp=2 --nnodes=2 --dist-init-addr"
OPEN_DRAFTS, OPEN_HOSTS = "--draft-token --api-key --open-draft-port", "--dist-token --open-dist-port"
CLEAR = "--drafter-tls-ca --drafter-plaintext"
EVERYWHERE, LOOPBACK = ("0.0.0.0", 50051), ("127.0.0.1", 50051)


@pytest.fixture(autouse=True)
def _no_secrets_and_no_ports(monkeypatch):
    for name in ("SPECTRE_API_KEY", "SPECTRE_DRAFT_TOKEN", "SPECTRE_DIST_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("a port was opened"))
    for name in ("insecure_channel", "secure_channel"):
        monkeypatch.setattr(grpc, name, lambda *_, **__: pytest.fail("an address was dialled"))


@pytest.fixture
def absent(tmp_path):
    return str(tmp_path / "absent")


@pytest.mark.parametrize(
    ("command", "remedies"),
    [
        ("serve --host=0.0.0.0 --draft-port=1", OPEN_DRAFTS),
        ("serve --draft-host=:: --draft-port=1", OPEN_DRAFTS),
        ("serve --host=0.0.0.0 --spectre-role=draft", OPEN_DRAFTS),
        (f"serve {HOSTS}=leader.invalid:1", OPEN_HOSTS),
        (f"serve {HOSTS}=192.0.2.1:1 --node-rank=1", OPEN_HOSTS),
        (f"generate a {HOSTS}=192.0.2.1:1", OPEN_HOSTS),
        ("serve --drafter=127.0.0.1:1 --drafter=192.0.2.1:1 --draft-token=t", CLEAR),
        ("generate a --drafter=small.invalid:1", CLEAR),
        ("serve --spectre-role=target --spectre-zmq-addr=192.0.2.1", CLEAR),
    ],
)
def test_command_refuses_an_open_link_and_names_the_flags(command, remedies, absent, capsys, monkeypatch):
    monkeypatch.setattr("launch.command.leave", lambda _: None)
    monkeypatch.setattr("launch.sglang_flags._is_own_address", lambda _: False)
    assert main([*command.split(), f"--model={absent}"]) == 1
    error = capsys.readouterr().err
    assert [flag for flag in remedies.split() if flag not in error] == []


def test_python_and_a_sweep_refuse_too(absent):
    with pytest.raises(SpectreError, match="--drafter-plaintext"):
        LLM(absent, drafter="192.0.2.1:1")
    with pytest.raises(SpectreError, match="--open-dist-port"):
        LLM(absent, tp_size=2, nnodes=2, dist_init_addr="192.0.2.1:1")
    with pytest.raises(SpectreError, match="--drafter-plaintext"):
        Contenders(absent, EngineOptions(drafter="192.0.2.1:1", draft_model=absent), None, pin=True)


@pytest.mark.parametrize(
    "options",
    [
        dict(drafter=["localhost:1", "[::1]:1", "127.0.0.2:1"]),
        dict(drafter="192.0.2.1:1", drafter_tls_ca="ca.pem"),
        dict(drafter="192.0.2.1:1", drafter_plaintext=True),
        dict(drafter="192.0.2.1:1", mode="plain"),
    ],
)
def test_drafter_on_loopback_or_with_tls_or_the_flag_is_let_through(options):
    assert check_links(EngineOptions(**options, draft_token="t")).for_drafters == "t"


@pytest.mark.parametrize(
    ("address", "given", "is_open", "expected"),
    [
        (EVERYWHERE, None, False, "key"),
        (EVERYWHERE, "own", False, "own"),
        (EVERYWHERE, None, True, None),
        (EVERYWHERE, "own", True, "own"),
        (LOOPBACK, None, False, None),
        (LOOPBACK, "own", False, "own"),
    ],
)
def test_port_takes_its_own_token_or_beyond_loopback_the_api_key(address, given, is_open, expected):
    hosts = dict(tp_size=2, nnodes=2, dist_init_addr=f"{address[0]}:1", dist_token=given, open_dist_port=is_open)
    tokens = check_links(EngineOptions(**hosts, draft_token=given, open_draft_port=is_open), address, "key")
    assert (tokens.for_targets, tokens.for_hosts) == (expected, expected)


def test_secrets_come_from_the_environment_and_an_empty_one_is_refused(monkeypatch):
    options = EngineOptions(tp_size=2, nnodes=2, dist_init_addr="leader.invalid:1")
    monkeypatch.setenv("SPECTRE_API_KEY", "key")
    assert check_links(options, EVERYWHERE).for_hosts == "key"
    monkeypatch.setenv("SPECTRE_DIST_TOKEN", "hosts")
    monkeypatch.setenv("SPECTRE_DRAFT_TOKEN", "drafts")
    tokens = check_links(options, EVERYWHERE)
    assert (tokens.for_hosts, tokens.for_targets, tokens.for_drafters) == ("hosts", "drafts", "drafts")
    monkeypatch.setenv("SPECTRE_DIST_TOKEN", "")
    with pytest.raises(SpectreError, match="SPECTRE_DIST_TOKEN must be"):
        check_links(options, EVERYWHERE)


def test_only_true_waives_a_protection_and_tokens_are_not_shown():
    with pytest.raises(SpectreError, match="true or false"):
        EngineOptions(open_dist_port="false")
    options = EngineOptions(dist_token="hunter2", draft_token="hunter2")
    assert "hunter2" not in f"{options} {options.public()} {check_links(options)}"
