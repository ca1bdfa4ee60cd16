"""Reads hosts and ports as users write them."""

import ipaddress
import re

from spectre_jax.core.errors import InputError


def split_address(name: str, value: object, last_port: int = 65535) -> tuple[str, int]:
    """Returns the host, without an IPv6 address's brackets, and the port."""
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+)):(\d{1,5})", value) if isinstance(value, str) else None
    if not match or not 0 < int(match[3]) <= last_port:
        raise InputError(f"{name} is HOST:PORT, not {value!r}")
    return match[1] or match[2], int(match[3])


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Returns None for a name. An IPv4 address that is written as IPv6 counts as the former."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = ip_address(host)
    return address.is_loopback if address else host == "localhost"
