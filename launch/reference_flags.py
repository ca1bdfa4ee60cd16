"""The `--spectre-*` flags of the SGLang reference. Each works, or says what has taken its place."""

import argparse
import logging
import socket

from spectre_jax.core.errors import InputError
from spectre_jax.transport.ports import host_port

logger = logging.getLogger("spectre_jax.serve")

_DEFAULT_PORT = 30009
_SAME_MACHINE = (
    None,
    "127.0.0.1",
    "0.0.0.0",
    "localhost",
    "::1",
)
_BY_THRESHOLD = "the measured threshold r* decides when to wait for drafts, and --mode ordinary or parallel pins that"
_NOT_NEEDED = {
    "spectre_reject_interval": "a drafter that refuses work is tried again with back-off; see its --draft-load-limit",
    "spectre_no_draft_ratio": "measured step times decide when to decode plainly, and --mode plain pins that",
    "spectre_retry_fail_ratio": _BY_THRESHOLD,
    "spectre_retry_min_count": _BY_THRESHOLD,
}


def add_reference_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the SGLang reference's flags; see docs/migration.md").add_argument
    add("--spectre-role", choices=("target", "draft"), help="which side the next two flags describe")
    add("--spectre-zmq-addr", metavar="HOST", help="on a target, the host in --drafter")
    add(
        "--spectre-zmq-port", type=int, metavar="PORT", help=f"--draft-port, or the port in --drafter ({_DEFAULT_PORT})"
    )
    add("--spectre-max-batch-size", type=int, metavar="N", help="on a drafter, --draft-load-limit")
    add("--spectre-draft-priority", action="store_true", help="always on")
    add("--spectre-max-draft-priority-steps", type=int, metavar="K", help="--draft-priority-steps")
    for name in _NOT_NEEDED:
        add(_flag(name), type=float, metavar="X", help="not needed")


def adopt_reference_flags(args: argparse.Namespace) -> None:
    """Sets our own flags from them."""

    def adopt(ours: str, value: object, theirs: str) -> None:
        if value is not None:
            if getattr(args, ours) not in (None, value):
                raise InputError(f"{_flag(theirs)} and {_flag(ours)} disagree: give only one")
            setattr(args, ours, value)

    def ignore(name: str, why: str) -> None:
        if getattr(args, name) is not None:
            logger.warning("%s has no effect: %s", _flag(name), why)

    role, host, port = args.spectre_role, args.spectre_zmq_addr, args.spectre_zmq_port
    if not role and (host or port is not None):
        raise InputError(
            "--spectre-zmq-addr and --spectre-zmq-port need --spectre-role; "
            "our own flags are --draft-port on the drafter, and --drafter HOST:PORT on the target"
        )
    port = _DEFAULT_PORT if port is None else port
    if role == "target" and (host or args.spectre_zmq_port is not None or not args.drafter):
        dialled = "127.0.0.1" if host in (None, "0.0.0.0") else host
        adopt("drafter", [host_port(dialled, port)], "spectre_zmq_port")
        if host not in _SAME_MACHINE and _is_own_address(host):
            logger.warning(
                "--spectre-zmq-addr %s is this machine, so this target dials itself, and decodes plainly unless "
                "the drafter is here too. %s",
                host,
                _two_machines(port),
            )
    elif role == "draft":
        if args.spectre_zmq_port is not None or args.draft_port is None:
            adopt("draft_port", port, "spectre_zmq_port")
        if host not in _SAME_MACHINE:
            ignore("spectre_zmq_addr", f"a drafter dials nobody. {_two_machines(args.draft_port)}")
    if args.draft_port is None:
        ignore("spectre_max_batch_size", _NOT_NEEDED["spectre_no_draft_ratio"])
    else:
        adopt("draft_load_limit", args.spectre_max_batch_size, "spectre_max_batch_size")
    if role == "draft" and args.speculative_algorithm == "SPECTRE":
        args.speculative_algorithm = None
    # The reference's 0 means a number of its own choosing.
    adopt("draft_priority_steps", args.spectre_max_draft_priority_steps or None, "spectre_max_draft_priority_steps")
    for name, why in _NOT_NEEDED.items():
        ignore(name, why)


def _two_machines(port: int) -> str:
    return (
        "In the reference the drafter dials the target, and here the target dials the drafter. On two machines, "
        f"replace --spectre-role and --spectre-zmq-*: run `spectre serve --model SMALL --draft-host 0.0.0.0 "
        f"--draft-port {port}` on the drafter's, and `spectre serve --model LARGE --drafter DRAFTER_HOST:{port}` "
        "on the target's. Give both the same SPECTRE_DRAFT_TOKEN, and the target --drafter-tls-ca or "
        "--drafter-plaintext"
    )


def _is_own_address(host: str) -> bool:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        try:
            probe.bind((host, 0))
        except OSError:
            return False
    return True


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
