"""Defines a grant, and helps one to find hosts in a tool's settings."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ctxboxd.grants.stand_ins import Redact

# Captures the host and port of a URL.
URL_HOST = r"https?://(?:[^/\s]*@)?([\w.-]+(?::\d+)?)"


class UserTools(NamedTuple):
    """Access to the user's own programs and settings, outside the sandbox. It skips whatever a job can write."""

    env: dict[str, str]
    home: str
    # ask(program, *arguments, **variables) returns a program's output, or "" if it is missing or fails.
    ask: Callable[..., str]
    # read(*paths) returns the text of those files, joined. A path may begin with ~ or $VARIABLE.
    read: Callable[..., str]


class Login(NamedTuple):
    """The variables and temporary files that let a job log in as the user does outside."""

    env: dict[str, str] = {}
    # The text of each temporary file, by the variable that will hold its path. It lasts as long as the job.
    files: dict[str, str] = {}
    # The same for temporary folders, which the job may write. Each has its files' text by their names.
    folders: dict[str, dict[str, str]] = {}


class SettingsVariable(NamedTuple):
    """A variable that tells a tool which settings file to read."""

    name: str
    # The files that the tool looks for. It reads the first that exists.
    files: tuple[str, ...]


class Grant(NamedTuple):
    """The variables, credential files and hosts that one tool needs."""

    name: str
    # Patterns for the variables to pass.
    env: tuple[str, ...] = ()
    # The files and folders that are hidden without the grant. A path may begin with ~ or $VARIABLE.
    files: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    # Fetches a login that the tool couldn't get from inside the sandbox.
    login: Callable[[UserTools], Login] | None = None
    # Finds more hosts in the user's settings. It must make no network call.
    discover_hosts: Callable[[UserTools], list[str]] | None = None
    # Settings files that hold no login. A change to one, or to one of `files`, discards the tools' cached answers.
    settings: tuple[str, ...] = ()
    # For a package manager: a pattern that finds a failed download in a job's output.
    failed_download: str = ""
    # For a package manager: a pattern for the start of its commands, without any interpreter or folder.
    downloaders: str = ""
    # For each of `files` that also holds settings, the function that makes its redacted copy.
    stand_ins: dict[str, Redact] = {}
    # How to point the tool at that copy where it isn't at the usual path.
    stand_in_variable: SettingsVariable | None = None
    # A pattern for the tool's failure to read one of `files`, if its message doesn't name the file.
    failed_read: str = ""
    # Whether the program of this name is useless without the grant, so that a hint should suggest it.
    is_required: bool = False
    # No job can reach a keyring, so such a login must be fetched even under the grant `all`.
    uses_keyring: bool = False


def without_comments(text: str) -> str:
    return re.sub(r"(?m)(?:^|[ \t])[#;].*", "", text)


def hosts_in_settings(text: str, key: str) -> list[str]:
    """Returns the hosts of the URLs on the lines that match the pattern `key`. Comments are ignored."""
    lines = without_comments(text).splitlines()
    return [host for line in lines if re.search(key, line) for host in re.findall(URL_HOST, line)]


def variables_as_settings(env: dict[str, str]) -> str:
    """Returns variables as NAME=value lines, so that they can be searched like a settings file."""
    return "\n".join(f"{name}={value}" for name, value in env.items())
