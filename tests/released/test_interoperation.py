"""The released code and today's draft for each other, over loopback."""

import subprocess

import pytest

from tests.released import seeds, servers, surface

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def released_code(tmp_path_factory):
    git = ["git", "-C", servers.ROOT]
    try:
        subprocess.run([*git, "cat-file", "-e", f"{servers.RELEASE}^{{commit}}"], check=True, capture_output=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone that has the released commit {servers.RELEASE}")
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run([*git, "archive", servers.RELEASE], check=True, capture_output=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def check_speculation(target, record):
    """The recorded tokens are those of plain decoding."""
    surface.await_drafts(target)
    for case in ("greedy", "temperature", "all filters"):
        answers = seeds.answers_from_server(target, case)
        assert [answer["output_ids"] for answer in answers] == list(record["tokens"][case].values())
        servers.eventually(lambda case=case: accepts_drafts(target, case), 60)


def accepts_drafts(target, case):
    """Asked until it holds, because replies can be late on a busy machine."""
    metas = [answer["meta_info"] for answer in seeds.answers_from_server(target, case)]
    accepted = sum(meta["spec_accept_token_num"] for meta in metas)
    # Prompt lookup, or a drafter that misread the seed, would still guess a token now and then.
    return accepted > sum(meta["completion_tokens"] for meta in metas) / 4


def serve_target(code, model, drafter):
    """It asks for trees, which use more of the protocol than chains."""
    return servers.serve_target(code, model, drafter, "--speculative-branches=2", "--speculative-eagle-topk=2")


def test_released_target_accepts_drafts_of_todays_drafter(released_code, target_model, drafter, record):
    with serve_target(released_code, target_model, drafter) as target:
        check_speculation(target, record)


def test_todays_target_accepts_drafts_of_the_released_drafter(released_code, target_model, draft_model, record):
    with (
        servers.serve_drafter(released_code, draft_model) as drafter,
        serve_target(servers.ROOT, target_model, drafter) as target,
    ):
        check_speculation(target, record)
