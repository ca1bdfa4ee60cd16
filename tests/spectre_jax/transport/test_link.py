import contextlib
import itertools
import subprocess
import sys
from pathlib import Path
from unittest import mock

import grpc
import pytest
from google.protobuf import descriptor_pb2

from spectre_jax import SamplingParams, SpectreError
from spectre_jax.core.draft_messages import DraftJob, DraftRequest
from spectre_jax.core.request import SamplingMetadata
from spectre_jax.transport import drafter_pb2 as pb
from spectre_jax.transport import hosts_pb2, wire
from spectre_jax.transport.client import GrpcLink
from tests.support import lying_drafter
from tests.support.checkpoints import reference_greedy
from tests.support.engines import assert_every_page_free, deploy, eventually, prompt


@pytest.fixture(scope="module")
def drafter(target_model):
    with contextlib.closing(deploy(target_model, draft_port=0)) as engine:
        yield engine


def exchange(drafter, *jobs, version=1):
    """Speaks the .proto directly, with a draft request for each job."""
    hello = pb.Hello(protocol_version=version, tokenizer_fingerprint=drafter.tokenizer.fingerprint)
    sent = [pb.TargetMessage(order=pb.Order(round_id=number, jobs=[job])) for number, job in enumerate(jobs)]
    with grpc.insecure_channel(f"127.0.0.1:{drafter.draft_port}") as channel:
        call = channel.stream_stream(
            "/spectre.v1.Drafter/Draft", pb.TargetMessage.SerializeToString, pb.DrafterMessage.FromString
        )
        return [message.reply for message in call(iter([pb.TargetMessage(hello=hello), *sent]))][1:]


def test_drafter_rolls_back_in_place_and_frees_all_when_the_stream_ends(drafter, target_model):
    context, runner = prompt(21), drafter.loop.engine.runner
    first = reference_greedy(target_model, context, 5)
    corrected = [*first[:2], first[2] ^ 1]
    jobs = [pb.Job(request_id=1, tokens=context, steps=5), pb.Job(request_id=1, keep=21, tokens=corrected, steps=4)]
    with mock.patch.object(runner, "prefill", wraps=runner.prefill) as prefill:
        replies = exchange(drafter, *jobs)
    assert [list(reply.drafts[0].tokens) for reply in replies] == [
        first,
        reference_greedy(target_model, context + corrected, 4),
    ]
    assert sum(sum(call.args[0].values()) for call in prefill.call_args_list) == 20  # Only the prompt was ever read.
    assert_every_page_free(drafter)


def test_unknown_request_is_reported_lost(drafter):
    jobs = [pb.Job(request_id=1, keep=3, tokens=[1], steps=2), pb.Job(request_id=2, steps=2)]
    assert [(list(reply.lost), len(reply.drafts)) for reply in exchange(drafter, *jobs)] == [([1], 0), ([2], 0)]


def test_bad_draft_request_leaves_the_drafter_running(drafter):
    with pytest.raises(grpc.RpcError, match="temperature"):
        exchange(drafter, pb.Job(tokens=[1], sampling=pb.Sampling(temperature=-1)))
    replies = exchange(drafter, pb.Job(tokens=[1] * 300, steps=1), pb.Job(tokens=[2**32 - 1], steps=2**32 - 1))
    assert [reply.steps for reply in replies] == [0, 64]


def test_handshake_checks_version_and_tokenizer(drafter):
    with pytest.raises(grpc.RpcError, match="speaks protocol 1"):
        exchange(drafter, version=2)
    with pytest.raises(SpectreError, match="tokenizers differ"):
        GrpcLink(f"127.0.0.1:{drafter.draft_port}", "another")


def received(sampling):
    (job,) = wire.decode_request(pb.Order(jobs=[pb.Job(sampling=sampling)])).jobs
    return job.sampling


def test_drafter_gets_the_options_that_the_proto_names_and_the_drawn_seed():
    shared = dict(temperature=0.7, top_p=0.0, min_p=0.1)
    sampling = SamplingMetadata(SamplingParams(**shared, top_k=-1, seed=-1, max_new_tokens=3), 2**64 - 1, skipped=9)
    (job,) = wire.encode_request(DraftRequest(1, [DraftJob(1, 0, [1], 1, sampling)], [])).jobs
    assert job.sampling == pb.Sampling(**shared, seed=2**64 - 1, skipped=9)
    assert received(job.sampling) == SamplingMetadata(SamplingParams(**shared, top_k=0), 2**64 - 1, skipped=9)


def test_absent_options_mean_greedy_and_unfiltered():
    assert received(pb.Sampling()).params == SamplingParams(temperature=0, top_k=0, top_p=1)


@pytest.mark.parametrize(
    ("name", "value"), [("top_p", 2), ("min_p", float("nan")), ("top_k", 2**31), ("skipped", 2**31)]
)
def test_option_out_of_range_is_refused(name, value):
    with pytest.raises(SpectreError, match=name):
        received(pb.Sampling(**{name: value}))


def test_malformed_tree_is_dropped():
    trees = [pb.Tree(request_id=1, tokens=[1], parents=[0]), pb.Tree(request_id=2, tokens=[1], parents=[-1])]
    assert list(wire.decode_reply(pb.Reply(drafts=trees)).drafts) == [2]


def test_bytes_that_are_no_message_end_the_stream_with_a_plain_warning(caplog):
    def answer(messages, _):
        next(messages)
        yield pb.DrafterMessage(welcome=pb.Welcome(context_length=256)).SerializeToString()
        yield b"\xff is not a message"

    server, port = lying_drafter.serve(answer, "127.0.0.1:0")
    try:
        with contextlib.closing(GrpcLink(f"127.0.0.1:{port}", "any")):
            eventually(lambda: "(it sent what is not a message)" in caplog.text)
    finally:
        server.stop(None).wait()
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize("generated", [pb, hosts_pb2], ids=["drafter", "hosts"])
def test_generated_code_matches_the_proto(generated, tmp_path):
    source, out = generated.DESCRIPTOR.name, tmp_path / "descriptors"
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={out}", source]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[3])
    (fresh,) = descriptor_pb2.FileDescriptorSet.FromString(out.read_bytes()).file
    for message in fresh.message_type:
        for field in itertools.chain(message.field, *(nested.field for nested in message.nested_type)):
            field.ClearField("json_name")
    assert fresh == descriptor_pb2.FileDescriptorProto.FromString(generated.DESCRIPTOR.serialized_pb)
