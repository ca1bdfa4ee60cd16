"""Who may use the links. Beyond loopback a port needs a token and a drafter needs TLS, unless a flag waives that."""

import dataclasses
import os

from spectre_jax.config.options import UNIX_SCHEME, EngineOptions
from spectre_jax.core.addresses import is_loopback, split_address
from spectre_jax.core.errors import InputError, check_token
from spectre_jax.transport.security import derived_token

_DRAFT_VARIABLE, _DIST_VARIABLE, _KEY_VARIABLE = "SPECTRE_DRAFT_TOKEN", "SPECTRE_DIST_TOKEN", "SPECTRE_API_KEY"

DraftAddress = tuple[str, int] | str  # A host and a port, or a Unix socket in a private folder.


@dataclasses.dataclass(frozen=True, repr=False)
class LinkTokens:
    for_drafters: str | None  # what this engine presents as a target
    for_targets: str | None  # what its own draft port asks for
    for_hosts: str | None


def check_links(
    options: EngineOptions, draft_address: DraftAddress | None = None, api_key: str | None = None
) -> LinkTokens:
    """Returns the token of each link, or refuses a link that would be open. It opens no socket and loads nothing."""
    _check_drafters(options)
    api_key = api_key or os.environ.get(_KEY_VARIABLE)
    given = _given(options.draft_token, _DRAFT_VARIABLE)
    return LinkTokens(
        for_drafters=given or (derived_token(api_key) if api_key else None),
        for_targets=_draft_port_token(options, draft_address, given, api_key),
        for_hosts=hosts_token(options, api_key),
    )


def hosts_token(options: EngineOptions, api_key: str | None = None) -> str | None:
    """Returns the secret that the hosts of one model prove to each other, or refuses to go without one."""
    if options.nnodes == 1:
        return None
    host, _ = split_address("dist_init_addr", options.dist_init_addr)
    given = _given(options.dist_token, _DIST_VARIABLE)
    if given or is_loopback(host) or options.open_dist_port:
        return given
    if key := api_key or os.environ.get(_KEY_VARIABLE):
        return key
    raise InputError(
        f"--dist-init-addr {options.dist_init_addr} is beyond loopback, where whoever joins first gets every prompt: "
        f"give every host the same {_DIST_VARIABLE} (or --dist-token) or API key, or pass --open-dist-port"
    )


def _draft_port_token(
    options: EngineOptions, address: DraftAddress | None, given: str | None, api_key: str | None
) -> str | None:
    if not isinstance(address, tuple):
        return None
    if given or is_loopback(address[0]) or options.open_draft_port:
        return given
    if api_key:
        return api_key
    raise InputError(
        f"the draft port on {address[0]} is beyond loopback, where anyone could use the model: "
        f"set {_DRAFT_VARIABLE} (or --draft-token) or --api-key, or pass --open-draft-port"
    )


def _check_drafters(options: EngineOptions) -> None:
    if options.drafter_tls_ca or options.drafter_plaintext or not options.speculation.enabled:
        return
    for address in options.speculation.drafters:
        if not (address.startswith(UNIX_SCHEME) or is_loopback(split_address("a drafter's address", address)[0])):
            raise InputError(
                f"the drafter {address} is beyond loopback, and would be sent every prompt in the clear: "
                "pass --drafter-tls-ca, or --drafter-plaintext on a network that you trust"
            )


def _given(option: str | None, variable: str) -> str | None:
    token = option or os.environ.get(variable)
    check_token(variable, token)  # An unset shell variable gives an empty token, which must not mean "no token".
    return token
