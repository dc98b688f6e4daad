"""Which addresses an allowed name may lead to. Nothing here touches the network."""

from __future__ import annotations

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from sandbox.gateway.traffic import Denied
from sandbox_platform.posix import hostrules

# Not `ipaddress.is_global`, which changes between Python releases, and which rules out
# 198.18.0.0/15: the stand-ins of an outer gateway, and of many VPN clients.
_KINDS = {
    "loopback": ("0.0.0.0/8", "127.0.0.0/8", "::/127"),
    "link-local": ("169.254.0.0/16", "fe80::/10"),
    "private": (
        *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"),
        "168.63.129.16/32",  # Azure's host agent
    ),
    "reserved": ("192.0.0.0/24", "224.0.0.0/3", "2001::/32"),
}
_RANGES = [(ip_network(text), kind) for kind, texts in _KINDS.items() for text in texts]
_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")


def internal_kind(address: str) -> str | None:
    """What kind of address it is, unless it is a public one."""
    parsed = ip_address(address)
    if isinstance(parsed, IPv6Address):
        translated = IPv4Address(parsed.packed[-4:]) if parsed in _NAT64 else None
        parsed = parsed.ipv4_mapped or parsed.sixtofour or translated or parsed
    for network, kind in _RANGES:
        if parsed in network:
            return kind
    return "reserved" if parsed.version == 6 and parsed not in _GLOBAL_UNICAST else None


def usable(rules: hostrules.Rules, addresses: Sequence[str], port: int) -> list[str]:
    """Those of a name's addresses that may be connected to. Raises `Denied` if none may."""
    kept = [each for each in addresses if rules.allows(each, port) or not internal_kind(each)]
    if not kept:
        first = addresses[0]
        detail = f"it resolves to the {internal_kind(first)} address {first}"
        raise Denied("internal_address", detail, hostrules.spell(first, port))
    return kept


def checked_addition(given: str) -> str:
    """The normalised rule, if a live run may be given it. Raises `ValueError`.

    The run itself may have talked someone into this. A rule for an internal address would also let
    every allowed name lead there.
    """
    host = hostrules.split(rule := hostrules.normalise(given))[0]
    address = hostrules.as_address("127.0.0.1" if host == hostrules.LOCALHOST else host)
    if address and (kind := internal_kind(address)):
        raise ValueError(f"it is a {kind} address, which only --allow-host can open, at the start")
    return rule
