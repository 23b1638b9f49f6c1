"""Defines a grant, with helpers that find hosts in a tool's settings and that redact its logins."""

import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import urlsplit

from ctxboxd.network.tokens import Token

# Captures the host and port of a URL.
URL_HOST = r"https?://(?:[^/\s]*@)?([\w.-]+(?::\d+)?)"
# Some registries put the token in the address, so a path must be made of plain words.
_PLAIN_PATH = re.compile(r"(?:/(?:[a-z]{1,14}\d?(?:[-_.][a-z]{1,14}\d?)*)?)*")
_SECRET = re.compile(r"(?i)pass|token|secret|key|auth|credential")
# No ordinary setting is longer, and looking for addresses in a line takes quadratic time.
_MAX_LINE_LENGTH = 2000
NOTICE = "ctxbox has left logins out of this copy. For the real file, the user can run `ctxbox grant {}`."


class StandIn(NamedTuple):
    """A redacted copy of a hidden settings file. Some tools won't start if they can't read their settings."""

    text: str
    # Whether nothing was left out. A backend that can't mount the copy may then show the real file.
    is_whole: bool = False


# Takes the real file's text and returns its stand-in, or None if the text isn't in the expected format.
Redact = Callable[[str], StandIn | None]


class UserTools(NamedTuple):
    """Access to the user's own programs and settings, outside the sandbox. It skips whatever a job can write."""

    env: dict[str, str]
    home: str
    # ask(program, *arguments, **variables) returns a program's output, or "" if it is missing or fails.
    ask: Callable[..., str]
    # read(*paths) returns the text of those files, joined. A path may begin with ~ or $VARIABLE.
    read: Callable[..., str]

    @property
    def env_text(self) -> str:
        """The variables as NAME=value lines, which can be searched like a settings file."""
        return "\n".join(f"{name}={value}" for name, value in self.env.items())


class Login(NamedTuple):
    """The variables and temporary files that let a job log in as the user does outside."""

    env: dict[str, str] = {}
    # The text of each temporary file, by the variable that will hold its path. It lasts as long as the job.
    # With VARIABLE/name, the variable holds the file's folder. Several variables are separated by spaces.
    files: dict[str, str] = {}
    # The same for temporary folders, which the job may write. Each has its files' text by their names.
    folders: dict[str, dict[str, str]] = {}


class LoginWithStandIns(NamedTuple):
    """A login in which each token is replaced by its stand-in."""

    tokens: list[Token]
    login: Login
    # The text that jobs read in place of each of the user's files.
    copies: dict[str, str]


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
    # Takes the place of `login` and of opening `files`, where the proxy can put in real tokens. It is given the hosts
    # of each of the job's grants.
    with_stand_ins: Callable[[UserTools, dict[str, list[str]]], LoginWithStandIns] | None = None
    # Returns why the tool can't use stand-ins as the user has it, or "".
    needs_real_token: Callable[[UserTools], str] = lambda _: ""
    # Finds more hosts in the user's settings. It must make no network call.
    discover_hosts: Callable[[UserTools], list[str]] | None = None
    # Settings files that jobs can read. One that holds a secret after all is hidden without the grant. A change to
    # one, or to one of `files`, discards the tools' cached answers.
    settings: tuple[str, ...] = ()
    # For a package manager: a pattern that finds a failed download in a job's output.
    failed_download: str = ""
    # For a package manager: a pattern for the start of its commands, without any interpreter or folder.
    downloaders: str = ""
    # For each of `files` that also holds settings, the function that makes its redacted copy.
    stand_ins: dict[str, Redact] = {}
    # A variable that points the tool at that copy, with the files of which the tool reads the first that exists.
    stand_in_variables: dict[str, tuple[str, ...]] = {}
    # A pattern for the tool's failure to read one of `files`, if its message doesn't name the file.
    failed_read: str = ""
    # Whether the program of this name is useless without the grant, so that a hint should suggest it.
    is_required: bool = False
    # No job can reach a keyring, so such a login must be fetched even under the grant `all`.
    uses_keyring: bool = False
    # The variables whose values jobs can use at `hosts`, but never hold.
    tokens: tuple[str, ...] = ()
    # Whether the daemon runs the tool outside the sandbox for the job's git. The job itself then gets nothing more,
    # and `hosts` are not opened to it.
    is_relayed: bool = False


def without_comments(text: str) -> str:
    return re.sub(r"(?m)(?:^|[ \t])[#;].*", "", text)


def hosts_in_settings(text: str, key: str) -> list[str]:
    """Returns the hosts of the URLs on the lines that match the pattern `key`. Comments are ignored."""
    lines = without_comments(text).splitlines()
    return [host for line in lines if re.search(key, line) for host in re.findall(URL_HOST, line)]


def is_plain_url(url: str) -> bool:
    """Returns whether a URL has no part that could hold a login or a token."""
    try:
        parts = urlsplit(url.lower() if url.isupper() else url)
    except ValueError:
        return False
    return "@" not in parts.netloc and not parts.query and bool(_PLAIN_PATH.fullmatch(parts.path))


def line_redactor(grant: str, keys: str) -> Redact:
    """Returns a redactor of one setting a line. It keeps those that are true or false, or whose key matches `keys`."""

    def is_harmless(line: str) -> bool:
        if len(line) > _MAX_LINE_LENGTH:
            return False
        if re.fullmatch(r"\[[a-z]+\]\s*", line):
            return True
        setting = re.fullmatch(r"""([@\w]\S*?)(?:\s*=\s*|:\s+)(.*?)\s*""", line)
        if not setting or _SECRET.search(line) or line.endswith("\\"):
            return False
        urls = re.findall(r"""\w+://[^\s"']*?(?=:?(?:[\s"']|$))""", line)
        if not all(map(is_plain_url, urls)):
            return False
        key, value = setting.groups()
        return value.strip("\"'").lower() in ("true", "false") or bool(re.fullmatch(keys, key, re.IGNORECASE))

    def redact(text: str) -> StandIn | None:
        lines = [line for line in text.removeprefix("\ufeff").splitlines() if line.strip() not in ("", "---")]
        if lines and not any(re.match(r"[#;\[]|\S+\s*=|\S+:(\s|$)", line) for line in lines):
            return None
        # Comments are dropped too, because people leave old logins in them.
        kept = [*filter(is_harmless, (re.sub(r"\s[#;].*", "", line) for line in lines))]
        notice = [f"# {NOTICE.format(grant)}"] if kept != lines else []
        return StandIn("".join(f"{line}\n" for line in (*notice, *kept)), kept == lines)

    return redact
