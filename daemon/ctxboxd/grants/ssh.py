"""The grant `ssh`, and the destinations that it opens to git. No I/O."""

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote

from ctxboxd.grants.grant import Grant
from ctxboxd.network.addresses import domain_matches

GRANT = Grant("ssh", is_relayed=True)

# ssh puts a user and a host into the shell commands of its config, so they may hold no character of a shell's.
_USER = r"\w[\w.+@-]{0,200}"
_HOST = r"(?:\*\.)?\w[\w.-]{0,252}"
_DESTINATION = re.compile(rf"(?:({_USER})@)?(?:({_HOST})|\[([0-9A-Fa-f:.]+)\])(?::(\d{{1,5}}))?", re.ASCII)
_SSH_URL = re.compile(r"(?:ssh|git\+ssh|ssh\+git)://([^/]*)/.*", re.DOTALL)
_SCP_LIKE = re.compile(r"((?:[^/:\[]*@)?\[[^/\]]*\]|[^/:]+):(?!:|//).*", re.DOTALL)
# The account that nearly every forge serves git from.
_USUAL_USER = "git"


class Destination(NamedTuple):
    """Where ssh logs in. The host may be an alias, and an empty user or port is left to the user's ssh config."""

    user: str
    host: str
    port: str

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.user}{'@' if self.user else ''}{host}{':' if self.port else ''}{self.port}"

    def covers(self, asked: "Destination") -> bool:
        """Names are compared as written, because ssh's config can send two spellings to different machines."""
        is_below = self.host.startswith("*.") and domain_matches(self.host, asked.host)
        return (self.user, self.port) == (asked.user, asked.port) and (is_below or self.host == asked.host)


def parse_destination(text: str) -> Destination | None:
    """Reads `[USER@]HOST[:PORT]`, in which an IPv6 address has brackets."""
    if not (found := _DESTINATION.fullmatch(text)) or not 0 < int(found[4] or 22) < 65536:
        return None
    return Destination(found[1] or "", found[2] or found[3], str(int(found[4])) if found[4] else "")


def destination_of(url: str) -> Destination | None:
    """Returns where git would log in for a remote's address, or None if it wouldn't use ssh."""
    if found := _SSH_URL.fullmatch(url):
        text = unquote(found[1]).removesuffix(":")
    elif found := _SCP_LIKE.fullmatch(url):
        text = found[1]
    else:
        return None
    # Brackets may also enclose a name with its port, or a user with an IPv6 address.
    spellings = (text, re.sub(r"[\[\]]", "", text), re.sub(r"^\[(.*@)", r"\1[", text))
    destination = next(filter(None, map(parse_destination, spellings)), None)
    return destination if destination and "*" not in destination.host else None


def with_usual_user(hosts: Iterable[str]) -> list[str]:
    """Returns the destinations for hosts that the user typed. One without a user is also meant for `git@`."""
    return [each for host in hosts for each in ([host] if "@" in host else [f"{_USUAL_USER}@{host}", host])]
