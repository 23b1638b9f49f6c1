"""Which hosts and addresses may be reached. No I/O."""

import ipaddress
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from ctxboxd.support.text import matches_wildcards

Kind = Literal["public", "private", "loopback", "forbidden"]
HOST_PATTERN = r"^(\*\.)?([^\s/:*@\[\]]+|\[[0-9A-Fa-f:]+\])(:\d{1,5})?$"
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")

# Cloud metadata services outside the link-local range: Alibaba, Azure, Oracle, and AWS and Google over IPv6.
_METADATA = ("100.100.100.200/32", "168.63.129.16/32", "192.0.0.192/32", "fd00:ec2::/32", "fd20:ce::254/128")
_METADATA_NAMES = ("metadata.google.internal", "metadata.goog", "metadata", "instance-data")
_LOCAL_DOMAINS = (".localhost", ".test", ".local", ".internal")


def normal_host(host: str) -> str:
    host = host.strip("[]").rstrip(".").lower()
    try:
        return host if host.isascii() else host.encode("idna").decode()
    except UnicodeError:
        return host


def domain_matches(pattern: str, host: str) -> bool:
    """A leading `*.` covers every subdomain but not the domain itself; any other `*` is one label."""
    pattern, host = normal_host(pattern), normal_host(host)
    if pattern == "*":
        return True
    wanted, labels = pattern.removeprefix("*.").split("."), host.split(".")
    subdomains = labels[: -len(wanted)]
    if len(labels) < len(wanted) or bool(subdomains) != pattern.startswith("*.") or not all(subdomains):
        return False
    pairs = zip(wanted, labels[-len(wanted) :], strict=True)
    return all(matches_wildcards(label_pattern.split("*"), label) for label_pattern, label in pairs)


def literal_address(host: str) -> str | None:
    """Returns the address that `host` spells, in any of the forms that resolvers accept."""
    host = normal_host(host)
    try:
        if re.fullmatch(r"(?:0x[0-9a-f]*|\d+)(?:\.(?:0x[0-9a-f]*|\d+)){0,3}", host):
            *leading, last = (int(part, 16 if "x" in part else 8 if part[0] == "0" else 10) for part in host.split("."))
            number = sum(part << 24 - 8 * at for at, part in enumerate(leading)) + last
            return str(ipaddress.IPv4Address(number))
        return str(ipaddress.ip_address(host))
    except ValueError:
        return None


def kind_of(address: str) -> Kind:
    parsed = ipaddress.ip_address(address)
    if isinstance(parsed, ipaddress.IPv6Address):
        is_translated = parsed in ipaddress.ip_network("64:ff9b::/96")
        translated = ipaddress.IPv4Address(int(parsed) & 0xFFFFFFFF) if is_translated else None
        parsed = translated or parsed.ipv4_mapped or parsed.sixtofour or parsed
    is_metadata = any(parsed in ipaddress.ip_network(network) for network in _METADATA)
    if parsed.is_link_local or parsed.is_multicast or is_metadata:
        return "forbidden"
    if parsed.is_loopback or parsed.is_unspecified:
        return "loopback"
    return "public" if parsed.is_global else "private"


def kind_of_name(host: str) -> Kind | None:
    """Returns a host's kind, if that can be told without asking a resolver."""
    host = normal_host(host)
    if address := literal_address(host):
        return kind_of(address)
    if host in _METADATA_NAMES:
        return "forbidden"
    return "loopback" if host == "localhost" or host.endswith(".localhost") else None


class AllowedHost(NamedTuple):
    """An entry of sandbox.allowHosts or of a grant. With no port, it allows them all."""

    host: str
    port: int | None

    def covers(self, host: str, port: int) -> bool:
        both_local = self.host in LOOPBACK_NAMES and normal_host(host) in LOOPBACK_NAMES
        return self.port in (None, port) and (both_local or domain_matches(self.host, host))

    def reaches(self, kind: Kind) -> bool:
        """Whether this entry may resolve to that kind of address.

        Whoever controls a name's DNS must not be able to point a job at this machine or its network.
        """
        if kind in ("public", "forbidden"):
            return kind == "public"
        says_local = self.host.endswith(_LOCAL_DOMAINS) or kind_of_name(self.host) is not None
        return says_local or ("*" not in self.host and (kind == "private" or self.port is not None))


def allowed_hosts(entries: Iterable[str]) -> tuple[AllowedHost, ...]:
    parts = (re.fullmatch(r"(.*?)(?::(\d+))?", entry) for entry in entries)
    return tuple(AllowedHost(normal_host(part[1]), int(part[2]) if part[2] else None) for part in parts if part)
