"""TLS and shared tokens, for the links that carry prompts."""

import hmac
import os
import secrets
import ssl
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import grpc

from spectre_jax.core.errors import InputError

_HEADER = "authorization"


def server_credentials(certificate: str | None, key: str | None) -> grpc.ServerCredentials | None:
    """Loads a drafter's certificate and key from PEM files. Without them it returns None, for a port without TLS."""
    if certificate is None or key is None:
        return None
    pair = _read(key), _read(certificate)
    try:  # gRPC would only say that it can't listen.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        raise InputError(f"{certificate} and {key} are not a PEM certificate and its unencrypted key") from error
    return grpc.ssl_server_credentials([pair])


def client_credentials(authority: str | None) -> grpc.ChannelCredentials | None:
    """Loads the certificates to trust from a PEM file. Without one it returns None, to connect without TLS."""
    if authority is None:
        return None
    roots = _read(authority)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(authority)
    except ssl.SSLError as error:
        raise InputError(f"{authority} holds no PEM certificate") from error
    return grpc.ssl_channel_credentials(roots)


def token_metadata(token: str | None) -> tuple[tuple[str, str], ...]:
    return ((_HEADER, f"Bearer {token}"),) if token else ()


def has_token(metadata: Iterable[Any], token: str) -> bool:
    """Tells whether a target presents the token, or the one that is derived from it."""
    accepted = [os.fsencode(f"Bearer {each}") for each in (token, derived_token(token))]
    presented = [value.encode() for key, value in metadata if key == _HEADER]
    return any(hmac.compare_digest(value, expected) for value in presented for expected in accepted)


def derived_token(api_key: str) -> str:
    """Returns what a target presents in place of its API key, which a drafter or an eavesdropper must not learn."""
    return _sign(api_key, b"spectre draft port").hex()


def proof(token: str, role: Literal["leader", "follower"], follower_nonce: bytes, leader_nonce: bytes) -> bytes:
    """Returns a host's proof that it has the token. It holds for one role on one stream, so it can't be replayed."""
    return _sign(token, f"spectre {role} {follower_nonce.hex()} {leader_nonce.hex()}".encode())


def new_nonce() -> bytes:
    return secrets.token_bytes(32)


def _sign(secret: str, message: bytes) -> bytes:
    return hmac.digest(os.fsencode(secret), message, "sha256")


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
