"""What ctxbox asks of a grant."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ctxboxd.grants.stand_ins import Redact

# Captures the host and port of a URL.
URL_HOST = r"https?://(?:[^/\s]*@)?([\w.-]+(?::\d+)?)"


class UserTools(NamedTuple):
    """The user's own programs and settings, outside the sandbox. Nothing that a script wrote is among them."""

    env: dict[str, str]
    home: str
    # Runs a program, with any keyword as a variable, and gives its output, or "" if it is missing or fails.
    ask: Callable[..., str]
    # Gives the text of settings files.
    read: Callable[..., str]


class Login(NamedTuple):
    """What lets a job act as the user does outside."""

    env: dict[str, str] = {}
    # For each of these variables, the text of a file that it is to name. The file lasts as long as the job.
    files: dict[str, str] = {}
    # Likewise for a folder that the job may write, with its files by name.
    folders: dict[str, dict[str, str]] = {}


class Grant(NamedTuple):
    """The variables, credential files and hosts that one tool needs."""

    name: str
    env: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    # These ask the user's tools for a login, and for more hosts. Asking for hosts makes no network call.
    login: Callable[[UserTools], Login] | None = None
    named_hosts: Callable[[UserTools], list[str]] | None = None
    # Settings files that hold no login, but on which the tools' answers depend.
    settings: tuple[str, ...] = ()
    # For a package manager: a pattern that finds its failed download in a job's output.
    failed_download: str = ""
    # And a pattern for the start of the commands that download for it, after any interpreter and without folders.
    downloaders: str = ""
    # For those of `files` that hold settings too: what makes the copy that jobs read without the grant.
    stand_ins: dict[str, Redact] = {}
    # A variable that points the tool at such a copy, with the files that it replaces. The first that exists counts.
    stand_in_variable: tuple[str, tuple[str, ...]] = ("", ())
    # A pattern for the tool's failure to read one of `files`, where its message names none.
    failed_read: str = ""
    # Whether the program of this name is useless without the grant, so that a hint should suggest it.
    is_required: bool = False
    # No job can reach a keyring, so such a login must be fetched even under the grant `all`.
    uses_keyring: bool = False


def without_comments(text: str) -> str:
    return re.sub(r"(?m)(?:^|[ \t])[#;].*", "", text)


def hosts_in_settings(text: str, key: str) -> list[str]:
    """The hosts of the URLs on each line in which the pattern `key` stands before any comment."""
    lines = without_comments(text).splitlines()
    return [host for line in lines if re.search(key, line) for host in re.findall(URL_HOST, line)]


def variables_as_settings(env: dict[str, str]) -> str:
    return "\n".join(f"{name}={value}" for name, value in env.items())
