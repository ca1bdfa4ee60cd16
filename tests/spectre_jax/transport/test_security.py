"""TLS, the token and the health service, on a drafter that only echoes."""

import contextlib
import hashlib
import hmac
import os
import shutil
import stat
import tempfile
import types
from pathlib import Path
from unittest import mock

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from spectre_jax import SamplingParams, SpectreError
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.draft_messages import DraftJob, DraftReply, DraftRequest
from spectre_jax.transport.access import check_links
from spectre_jax.transport.client import GrpcLink
from spectre_jax.transport.ports import private_socket, unix_address
from spectre_jax.transport.security import client_credentials, server_credentials
from spectre_jax.transport.service import DraftServer
from tests.support.engines import answers, eventually, pair, prompt

ECHO = types.SimpleNamespace(draft=lambda _, request, reply: reply(DraftReply(request.round_id)), forget=lambda _: None)


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    blobs = dict(
        ca=authority.cert_pem,
        other_ca=trustme.CA().cert_pem,
        cert=issued.cert_chain_pems[0],
        key=issued.private_key_pem,
    )
    for name, blob in blobs.items():
        blob.write_to_path(folder / name)
    return types.SimpleNamespace(**{name: str(folder / name) for name in blobs})


@contextlib.contextmanager
def echoing(**security):
    with contextlib.closing(DraftServer(ECHO, "same", 99, ("127.0.0.1", 0), **security)) as server:
        yield f"127.0.0.1:{server.port}"


def gets_through(address, **security):
    with contextlib.closing(GrpcLink(address, "same", **security)) as link:
        link.send(DraftRequest(5, [DraftJob(1, 1, [], 1, None)], []))
        return link.receive(60) is not None


def test_only_a_target_that_trusts_the_certificate_gets_through(pem, caplog):
    with echoing(tls=server_credentials(pem.cert, pem.key)) as address:
        assert gets_through(address, tls=client_credentials(pem.ca))
        assert not gets_through(address, tls=client_credentials(pem.other_ca))
        assert "the TLS handshake failed" in caplog.text
        assert not gets_through(address)
        assert "only one side has TLS" in caplog.text


def test_target_that_wants_tls_sends_nothing_to_a_drafter_without_it(pem):
    with echoing() as address:
        assert not gets_through(address, tls=client_credentials(pem.ca))


@pytest.mark.parametrize("wrong", [None, "open", "open-sesame!"])
def test_wrong_token_is_an_error_at_the_start(wrong):
    with echoing(token="open-sesame") as address:
        assert gets_through(address, token="open-sesame")
        with pytest.raises(SpectreError, match="--draft-token"):
            gets_through(address, token=wrong)


def test_health_service_needs_no_token():
    with echoing(token="open-sesame") as address, grpc.insecure_channel(address) as channel:
        for service in ("", "spectre.v1.Drafter"):
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert answer.status == health_pb2.HealthCheckResponse.SERVING


def test_unusable_pem_file_is_named(pem):
    with pytest.raises(SpectreError, match="not a PEM certificate and its unencrypted key"):
        server_credentials(pem.ca, pem.key)
    with pytest.raises(SpectreError, match="holds no PEM certificate"):
        client_credentials(pem.key)
    with pytest.raises(SpectreError, match=r"cannot read absent\.pem"):
        client_credentials("absent.pem")


@pytest.mark.slow
@mock.patch.dict(os.environ, SPECTRE_DRAFT_TOKEN="open-sesame")
def test_engines_take_tls_from_options_and_the_token_from_the_environment(target_model, plain, pem):
    secured = dict(draft_tls_cert=pem.cert, draft_tls_key=pem.key, draft_token="open-sesame")
    jobs = [(prompt(9), SamplingParams(seed=1, max_new_tokens=60, ignore_eos=True))]
    with pair(target_model, target_model, secured, drafter_tls_ca=pem.ca) as (target, drafter):

        def accepts_drafts():
            assert answers(target, jobs) == answers(plain, jobs)
            return target.loop.engine.stats.accepted

        eventually(accepts_drafts)  # Drafts can be late on a busy machine.
        assert drafter.loop.status().lending.steps


def test_target_with_the_drafters_api_key_gets_through_without_sending_it():
    def tokens(key):
        return check_links(EngineOptions(), ("0.0.0.0", 1), key)  # Only checked: the port below is on loopback.

    ours = tokens("the API key")
    assert ours.for_drafters == hmac.new(b"the API key", b"spectre draft port", hashlib.sha256).hexdigest()
    with echoing(token=ours.for_targets) as address:
        assert gets_through(address, token=ours.for_drafters)
        assert gets_through(address, token="the API key")
        for wrong in (None, tokens("another key").for_drafters):
            with pytest.raises(SpectreError, match="--draft-token"):
                gets_through(address, token=wrong)


@pytest.mark.parametrize("folder", ["a b%41?#é", "deep" * 30], ids=["odd", "too long"])
def test_private_socket_works_whatever_the_temporary_folder(folder, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        Path(short, folder).mkdir()
        monkeypatch.setattr(tempfile, "tempdir", f"{short}/{folder}")
        path = private_socket()
        assert path.is_relative_to(short) == (len(folder) < 100)
        assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
        with contextlib.closing(DraftServer(ECHO, "same", 99, unix_address(path))):
            assert path.is_socket()
            assert gets_through(unix_address(path))
        shutil.rmtree(path.parent)
        assert not list(Path(short, folder).iterdir())


def test_socket_that_is_not_there_yet_is_no_fault_of_tls(caplog):
    caplog.set_level("INFO", "spectre_jax")
    path = private_socket()
    assert not gets_through(unix_address(path))
    path.parent.rmdir()
    assert "is not up yet" in caplog.text
