"""Divides a machine's accelerators between a target and the drafter that it starts.

JAX takes its devices and their memory when it starts, as its environment variables say. So the division is made before
that, from what a short-lived child process sees.
"""

import dataclasses
import json
import os
import subprocess
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax

from spectre_jax.child_process import start_python
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.platform import plugins
from spectre_jax.platform.defaults import GPU_MEMORY_SHARE
from spectre_jax.platform.host import cores

_MEMORY_SHARE, _OLD_MEMORY_SHARE = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_MOST_SHARED = 0.97  # the share of a card that two processes may take together
_FEWEST_TOKENS = 1024  # in each pool on a shared card
_CHIP_COUNTS = {1, 2, 4}  # the parts of a TPU host that a process can own
_ELSEWHERE = "pass --draft-placement shared, or run the drafter elsewhere and pass --drafter"
_PROBE = """
import jax, json
devices = jax.local_devices()
chips = len({tuple(getattr(device, "coords", [device.id])) for device in devices})
print(json.dumps([devices[0].platform, len(devices), chips, (devices[0].memory_stats() or {}).get("bytes_limit", 0)]))
"""


class Footprint(NamedTuple):
    """The memory that a process needs on a device: a fixed part, and a part for each token of its KV pool."""

    fixed_bytes: float
    token_bytes: float
    most_tokens: int  # the most that its pool could use

    def tokens_in(self, size: float) -> float:
        return (size - self.fixed_bytes) / self.token_bytes

    def bytes_for(self, tokens: float) -> float:
        return self.fixed_bytes + tokens * self.token_bytes


@dataclasses.dataclass(frozen=True)
class Machine:
    platform: str
    devices: int = 0
    chips: int = 0  # A TPU7x chip is two devices.
    device_bytes: int = 0


@dataclasses.dataclass(frozen=True)
class Division:
    """The environment variables that give the target and the drafter their devices."""

    target: dict[str, str]
    drafter: dict[str, str]
    summary: str


def is_slice(options: EngineOptions) -> bool:
    """Tells whether the target spans several TPU hosts. Such a host can't start JAX alone, even to list devices."""
    return "libtpu" in plugins.wanted() and options.nnodes > 1


def find_machine(options: EngineOptions) -> Machine:
    if not plugins.wanted():
        return Machine("cpu")
    if is_slice(options):
        raise InputError(f"a TPU slice of several hosts can't be divided: {_ELSEWHERE}")
    environment = with_variables({_MEMORY_SHARE: "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    with start_python("-c", _PROBE, environment=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as probe:
        try:
            output, errors = probe.communicate()
        finally:
            probe.kill()  # After a Ctrl-C it would still hold the devices.
    if probe.returncode:
        reason = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise SpectreError(f"cannot list this machine's devices: {reason.rstrip('.')}. {plugins.advice()}")
    return Machine(*json.loads(output.splitlines()[-1]))


def has_spare(machine: Machine, target: int) -> bool:
    """Tells whether a device is left for a drafter once the target has `target` of them. On a CPU this starts JAX."""
    if machine.platform == "cpu":  # A second core will do, unless virtual devices stand for a host that is full.
        start_jax({})
        return cores() > 1 and (target == 1 or target < jax.local_device_count())
    # Nobody has run a divided TPU host, so only a flag asks for one.
    return machine.platform != "tpu" and target < machine.devices


def divide(
    machine: Machine,
    target: int,
    drafter: int,
    footprints: Callable[[], tuple[Footprint, Footprint]],
    environment: Mapping[str, str],
) -> Division:
    """Gives the first `target` devices to the target, and the last `drafter` devices to the drafter."""
    if machine.platform == "cpu":
        return Division({}, {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(drafter)}, "the same CPU cores")
    if max(target, drafter) > machine.devices:
        flag, wanted = ("--tp", target) if target > machine.devices else ("--draft-tp", drafter)
        raise InputError(f"{flag} needs {wanted} {machine.platform} devices here, but there are {machine.devices}")
    if machine.platform == "tpu":
        return _divide_chips(machine, target, drafter, environment)

    cards = _visible(environment, "CUDA_VISIBLE_DEVICES", machine.devices)
    own, theirs = ",".join(cards[:target]), ",".join(cards[-drafter:])
    summary = f"GPU {own} and GPU {theirs}"
    if target + drafter <= machine.devices:
        return Division({"CUDA_VISIBLE_DEVICES": own}, {"CUDA_VISIBLE_DEVICES": theirs}, summary)

    given = environment.get(_MEMORY_SHARE) or environment.get(_OLD_MEMORY_SHARE)
    rest, share = _divide_card(machine.device_bytes, *footprints(), float(given) if given else None)
    return Division(
        {"CUDA_VISIBLE_DEVICES": own, _MEMORY_SHARE: str(rest)},
        {"CUDA_VISIBLE_DEVICES": theirs, _MEMORY_SHARE: str(share)},
        f"{summary}, with {rest:.0%} and {share:.0%} of a card's memory",
    )


def _divide_card(card_bytes: int, target: Footprint, drafter: Footprint, given: float | None) -> tuple[float, float]:
    """Returns the target's and the drafter's shares of a card, such that both pools hold as many tokens.

    `given` is the target's share, if the user has set it.
    """
    if given:
        own = max(target.tokens_in(given * card_bytes), _FEWEST_TOKENS)  # If it has less, it will say so itself.
        tokens = min(own, drafter.tokens_in((_MOST_SHARED - given) * card_bytes))
    else:
        spare = GPU_MEMORY_SHARE * card_bytes - target.fixed_bytes - drafter.fixed_bytes
        tokens = spare / (target.token_bytes + drafter.token_bytes)
    share = round(drafter.bytes_for(max(min(tokens, target.most_tokens), _FEWEST_TOKENS)) / card_bytes, 4)
    if tokens < _FEWEST_TOKENS:
        needed = given or target.bytes_for(_FEWEST_TOKENS) / card_bytes
        raise InputError(
            f"no GPU is spare, and the drafter needs {share:.0%} of a card beside the target's {needed:.0%}: "
            f"change --tp, raise --draft-tp, {_ELSEWHERE}"
        )
    return given or round(GPU_MEMORY_SHARE - share, 4), share


def _divide_chips(machine: Machine, target: int, drafter: int, environment: Mapping[str, str]) -> Division:
    chips = _visible(environment, "TPU_VISIBLE_CHIPS", machine.chips)
    own, theirs = (-(-devices * machine.chips // machine.devices) for devices in (target, drafter))
    if own + theirs > len(chips):
        raise InputError(
            f"a TPU chip belongs to one process, and the target needs {own} and the drafter {theirs} of the "
            f"{len(chips)} here: lower --tp, {_ELSEWHERE}"
        )
    if not {own, theirs} <= _CHIP_COUNTS:
        raise InputError(f"a TPU host divides into parts of 1, 2 or 4 chips, not {own} and {theirs}")

    def variables(part: list[str], port: int) -> dict[str, str]:
        return {
            "TPU_VISIBLE_CHIPS": ",".join(part),
            "TPU_CHIPS_PER_PROCESS_BOUNDS": f"1,{len(part)},1",  # as tpu-inference sets it
            "TPU_PROCESS_BOUNDS": "1,1,1",
            # Each process is a slice of its own, and so the first of one. It would otherwise take the host's port.
            "TPU_PROCESS_ADDRESSES": f"localhost:{port + 2}",
            "TPU_PROCESS_PORT": str(port + 2),
            "CLOUD_TPU_TASK_ID": "0",
            "TPU_MESH_CONTROLLER_ADDRESS": f"localhost:{port}",
            "TPU_MESH_CONTROLLER_PORT": str(port),
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # libtpu takes four chips to mean the whole host, and would lock it.
        }

    summary = f"TPU chip {','.join(chips[:own])} and chip {','.join(chips[-theirs:])}"
    return Division(variables(chips[:own], 8476), variables(chips[-theirs:], 8477), summary)


def _visible(environment: Mapping[str, str], name: str, count: int) -> list[str]:
    """Returns the devices' names, within any choice that the user or a job scheduler has made already."""
    given = environment.get(name)
    return [part.strip() for part in given.split(",")][:count] if given else [str(index) for index in range(count)]


def with_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns our environment with these variables set. JAX refuses a memory share under both of its names."""
    dropped = _OLD_MEMORY_SHARE if _MEMORY_SHARE in variables else None
    return {name: value for name, value in os.environ.items() if name != dropped} | dict(variables)


def start_jax(variables: Mapping[str, str]) -> None:
    """Starts JAX's back end under these variables, unless it runs already, and then restores the environment."""
    before = dict(os.environ)
    unset = not before.keys() & {_MEMORY_SHARE, _OLD_MEMORY_SHARE}
    during = with_variables({**({_MEMORY_SHARE: str(GPU_MEMORY_SHARE)} if unset else {}), **variables})
    changed = {name for name in before.keys() | during.keys() if before.get(name) != during.get(name)}

    def adopt(environment: dict[str, str]) -> None:
        for name in changed:
            os.environ.pop(name, None)
        os.environ.update({name: environment[name] for name in changed & environment.keys()})

    adopt(during)
    try:
        plugins.start_backend()
    finally:
        adopt(before)
