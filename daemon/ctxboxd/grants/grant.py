"""What ctxbox asks of a grant."""

from collections.abc import Callable
from typing import NamedTuple

# Captures the host and port of a URL.
URL_HOST = r"https?://(?:[^/@\s]*@)?([\w.-]+(?::\d+)?)"


class UserTools(NamedTuple):
    """The user's own programs and settings, outside the sandbox. Nothing that a script wrote is among them."""

    env: dict[str, str]
    home: str
    # Runs a program and gives its output, or "" if it is missing or fails.
    ask: Callable[..., str]
    # Gives the text of settings files.
    read: Callable[..., str]
    # The script that is about to run.
    code: str


class Grant(NamedTuple):
    """The variables, credential files and hosts that one tool needs."""

    name: str
    env: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    # These ask the user's tools for variables that hold a login, and for more hosts.
    login: Callable[[UserTools], dict[str, str]] | None = None
    named_hosts: Callable[[UserTools], list[str]] | None = None
    # Whether the program of this name is useless without the grant, so that a hint should suggest it.
    is_required: bool = False
    # No job can reach a keyring, so such a login must be fetched even under the grant `all`.
    uses_keyring: bool = False
