"""One model on two processes of four CPU devices each, on loopback."""

import concurrent.futures
import contextlib
import json
import os
import re
import select
import shutil
import signal
import socket
import uuid
from pathlib import Path

import httpx
import pytest
import scipy.special

from tests.support.checkpoints import (
    HYBRID,
    edit_tensors,
    edited_copy,
    in_bfloat16,
    reference_greedy,
    reference_logits,
    write_checkpoint,
)
from tests.support.engines import deploy, eventually, prompt
from tests.support.mtp import train_mtp
from tests.support.processes import child, free_port_pair, start

pytestmark = pytest.mark.slow

LONG = {"input_ids": prompt(5), "sampling_params": {"max_new_tokens": 250, "ignore_eos": True}}
# Every host compiles every program, so these keep to two buckets, or three with drafts.
FEW_BUCKETS = ["--max-running-requests=2", "--chunked-prefill-size=4", "--max-total-tokens=2048"]
# A leader with this prelude gives up on a silent follower after five seconds, not thirty.
QUICK_PINGS = """
from spectre_jax.transport import wire
quick = {"grpc.keepalive_time_ms": 1000, "grpc.keepalive_timeout_ms": 4000, "grpc.http2.ping_timeout_ms": 4000}
assert quick.keys() <= dict(wire.SERVER_OPTIONS).keys()
wire.SERVER_OPTIONS[:] = (dict(wire.SERVER_OPTIONS) | quick).items()
"""


@contextlib.contextmanager
def two_hosts(model, *flags, follower_flags=(), follower_variables=None, leader_prelude=None, **variables):
    shared = [f"--model={model}", "--tp=8", "--nnodes=2", f"--dist-init-addr=127.0.0.1:{free_port_pair()}"]
    shared += [*FEW_BUCKETS, *flags]
    variables |= dict(JAX_NUM_CPU_DEVICES="4", SPECTRE_DIST_TOKEN="open-sesame")
    with (
        start(*shared, "--node-rank=1", *follower_flags, **variables | (follower_variables or {})) as follower,
        start(*shared, prelude=leader_prelude, **variables) as leader,
    ):
        yield leader, follower


def assert_ends_with(server, message):
    assert server.process.wait(90) == 1, server.log
    assert f"spectre: error: {message}" in server.log


def greedy(server, prompts, **options):
    body = {"input_ids": prompts, "sampling_params": {"temperature": 0, "max_new_tokens": 12, **options}}
    return server.post(body | {"cache_salt": uuid.uuid4().hex}).json()  # So that no earlier answer is looked up.


@pytest.mark.parametrize(
    ("model", "drafted"), [("target_model", None), ("moe_model", "remote"), ("moe_model", "shared")]
)
def test_two_hosts_give_the_tokens_of_transformers_and_then_drain(model, drafted, request, tmp_path):
    model, prompts = request.getfixturevalue(model), [prompt(1), prompt(37)]
    if drafted == "shared":  # This case also runs on the CPU's own kernels, which take bfloat16 weights.
        model = in_bfloat16(model, tmp_path)
    with contextlib.ExitStack() as stack:
        flags = [f"--draft-model={model}", "--mode=ordinary"] if drafted == "shared" else []
        if drafted == "remote":
            drafter = stack.enter_context(contextlib.closing(deploy(model, draft_port=0)))
            flags = [f"--drafter=127.0.0.1:{drafter.draft_port}", "--mode=ordinary"]
        leader, follower = stack.enter_context(two_hosts(model, *flags))

        def speculates_as_asked():
            answers = greedy(leader, prompts)
            assert [answer["output_ids"] for answer in answers] == [reference_greedy(model, ids, 12) for ids in prompts]
            return not drafted or max(answer["meta_info"]["spec_accept_length"] for answer in answers) > 2

        eventually(speculates_as_asked)  # Drafts can be late on a busy machine.
        assert ("drafts on the target's own devices" in follower.log) == (drafted == "shared")
        assert ("float32 from bfloat16 weights" in leader.log) == (drafted == "shared")

        # As a scheduler does, signal both at once, in the middle of a request.
        options = {"temperature": 0, "max_new_tokens": 12, "repetition_penalty": 1.5}
        body = {"input_ids": prompts[1], "sampling_params": options, "stream": True}
        with httpx.stream("POST", f"{leader.url}/generate", json=body, timeout=120, trust_env=False) as response:
            for server in (follower, leader):
                server.process.terminate()
            *_, last, _ = (line.removeprefix("data: ") for line in response.iter_lines() if line)
        assert json.loads(last)["output_ids"] == reference_greedy(model, prompts[1], 12, repetition_penalty=1.5)
        assert [leader.process.wait(60), follower.process.wait(60)] == [0, 0], leader.log + follower.log


def test_two_hosts_score_prompts_share_a_prefill_and_take_new_weights(target_model, draft_model, tmp_path):
    tokens = prompt(21)

    def assert_serves(model, version):
        options = {"temperature": 0, "max_new_tokens": 8}
        samples = leader.post({"input_ids": [tokens] * 2, "sampling_params": options}).json()
        assert [each["output_ids"] for each in samples] == [reference_greedy(model, tokens, 8)] * 2
        assert samples[1]["meta_info"]["cached_tokens"] == 20
        scoring = {"return_logprob": True, "logprob_start_len": 0, "token_ids_logprob": [263]}
        meta = leader.post({"input_ids": tokens, "sampling_params": options, **scoring}).json()["meta_info"]
        expected = scipy.special.log_softmax(reference_logits(model, tokens)[:-1], axis=1)
        own = [logprob for logprob, *_ in meta["input_token_logprobs"][1:]]
        assert own == pytest.approx(expected[range(20), tokens[1:]], abs=1e-3)
        assert [each[0][0] for each in meta["input_token_ids_logprobs"][1:]] == pytest.approx(
            expected[:, 263], abs=1e-3
        )
        assert meta["weight_version"] == version

    def update(folder):
        url = f"{leader.url}/update_weights_from_disk"
        return httpx.post(url, json={"model_path": folder}, timeout=120, trust_env=False)

    # Only the follower's devices hold the end of the vocabulary.
    broken = edit_tensors(edited_copy(draft_model, tmp_path), lambda tensors: tensors["lm_head.weight"][-1].div_(0))
    with two_hosts(target_model) as (leader, _):
        refusal = update(broken)
        assert refusal.status_code == 400
        assert re.match("on the host of rank 1: lm_head.weight in .* holds NaN", refusal.json()["message"])
        assert_serves(target_model, "default")
        assert update(draft_model).json()["success"]
        assert_serves(draft_model, "1")


def test_two_hosts_draft_with_the_mtp_head_and_replace_it(tmp_path):
    sizes = HYBRID | dict(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    untrained, tokens = write_checkpoint(tmp_path / "untrained", mtp=True, **sizes), prompt(9)
    answer = reference_greedy(untrained, tokens, 12, eos_token_id=None)
    trained = train_mtp(untrained, tmp_path / "trained", tokens + answer, len(tokens), steps=2)

    def passes():
        found = greedy(leader, tokens, ignore_eos=True)
        assert found["output_ids"] == answer
        return found["meta_info"]["spec_verify_ct"]

    flags = ["--speculative-algo=NEXTN", "--speculative-num-steps=2", "--mode=ordinary", "--max-running-requests=1"]
    with two_hosts(untrained, *flags) as (leader, _):
        assert passes() > 8
        url = f"{leader.url}/update_weights_from_disk"
        assert httpx.post(url, json={"model_path": trained}, timeout=120, trust_env=False).json()["success"]
        assert passes() == 4


def test_neither_host_compiles_at_a_second_start(target_model):
    def compiles_nothing():
        with two_hosts(target_model, JAX_LOG_COMPILES="1") as hosts:
            assert greedy(hosts[0], prompt(37))["output_ids"] == reference_greedy(target_model, prompt(37), 12)
            logs = [host.log for host in hosts]
        compiled = [set(re.findall(r"Compiling jit\((.*?)\) with", log)) for log in logs]
        assert not any("Persistent compilation cache" in log for log in logs)  # JAX's own isn't private.
        assert all("broadcast_in_dim" in names for names in compiled)  # It fills the KV pool at every start.
        return all(names <= {"broadcast_in_dim", "convert_element_type"} for names in compiled)

    assert compiles_nothing() or compiles_nothing()  # An earlier test has usually made the first start.


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_lost_follower_fails_every_request_and_ends_the_job(target_model, fate):
    with (
        two_hosts(target_model, leader_prelude=QUICK_PINGS) as (leader, follower),
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        assert leader.url
        waiting = pool.submit(leader.post, LONG | {"input_ids": [prompt(5)] * 40})
        streamed = LONG | {"stream": True}
        with httpx.stream("POST", f"{leader.url}/generate", json=streamed, timeout=120, trust_env=False) as response:
            follower.process.send_signal(fate)
            *_, last, done = (line.removeprefix("data: ") for line in response.iter_lines() if line)
        assert (list(json.loads(last)), done) == (["error"], "[DONE]")
        assert waiting.result().status_code == 503
        # A broken collective may be noticed before the broken link.
        assert_ends_with(leader, "lost the host of rank 1" if fate == signal.SIGSTOP else "")


def test_follower_exits_when_its_leader_is_killed(target_model):
    with two_hosts(target_model) as (leader, follower):
        assert leader.url
        leader.process.kill()
        assert follower.process.wait(90)


def test_killed_http_process_fails_every_host(target_model):
    with two_hosts(target_model) as (leader, follower):
        assert leader.url
        os.kill(child(leader, "spectre_jax.server.main"), signal.SIGKILL)
        assert [leader.process.wait(60), follower.process.wait(60)] == [1, 1], leader.log + follower.log


def test_follower_that_cannot_load_tells_the_leader_why(target_model, tmp_path):
    Path(edited_copy(target_model, tmp_path), "model.safetensors").unlink()
    with two_hosts(target_model, follower_flags=[f"--model={tmp_path}"]) as hosts:
        for host in hosts:
            assert_ends_with(host, f"the host of rank 1 failed: {tmp_path} has no model.safetensors")


def test_shared_drafter_that_a_follower_lacks_is_refused(target_model, draft_model, moe_model):
    flags = [f"--draft-model={draft_model}", "--draft-placement=shared"]
    with two_hosts(target_model, *flags, follower_flags=[f"--draft-model={moe_model}"]) as (leader, _):
        assert_ends_with(leader, f"{draft_model} runs on the devices of all hosts, so the host of rank 1 needs it too")


def test_hosts_with_different_models_are_refused(target_model, moe_model):
    with two_hosts(target_model, follower_flags=[f"--model={moe_model}"]) as hosts:
        for host in hosts:
            assert_ends_with(host, "the host of rank 1 has a model config with the digest")


def test_hosts_of_one_version_with_different_code_are_refused(target_model, tmp_path):
    for package in ("spectre_jax", "kernels_pallas"):
        shutil.copytree(Path(__file__).parents[2] / package, tmp_path / package)
    with (tmp_path / "spectre_jax/runner/buffers.py").open("a") as source:
        source.write("# Another commit.\n")
    other_code = dict(PYTHONPATH=f"{tmp_path}{os.pathsep}{Path(__file__).parents[2]}", PYTHONSAFEPATH="1")
    with two_hosts(target_model, follower_variables=other_code) as hosts:
        for host in hosts:
            assert_ends_with(host, "the host of rank 1 has spectre-jax ")
            assert len(set(re.findall(r"with the source digest (\w+)", host.log))) == 2


def test_hosts_reach_each_other_past_a_proxy_and_refuse_different_weights(target_model, draft_model):
    """Weights are compared only once both hosts have joined JAX's coordinator."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        variables = dict(https_proxy=f"http://127.0.0.1:{proxy.getsockname()[1]}", no_proxy="", no_grpc_proxy="")
        with two_hosts(target_model, follower_flags=[f"--model={draft_model}"], **variables) as hosts:
            eventually(lambda: select.select([proxy], [], [], 0)[0] or hosts[0].process.poll() is not None)
            assert not select.select([proxy], [], [], 0)[0]
            for host in hosts:
                assert host.process.wait(90) == 1
                assert "the host of rank 1 has other weights than the leader" in host.log
