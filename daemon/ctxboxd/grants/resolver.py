"""Works out what a project's grants give a job. It may run the user's own programs, so call it from a thread."""

import logging
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ctxboxd.grants.credentials import usual_credential_paths
from ctxboxd.grants.grant import Grant, Login, UserTools
from ctxboxd.grants.presets import PRESETS
from ctxboxd.grants.settings import with_wildcards, without_secrets
from ctxboxd.network.addresses import allowed_hosts
from ctxboxd.network.tokens import Token, stand_in_for
from ctxboxd.project import Caller
from ctxboxd.support import disk, survey
from ctxboxd.support.files import all_but, read_text_or_empty, real_path, stamp, trusted_program, within_any
from ctxboxd.support.masking import is_secret
from ctxboxd.support.variables import expand_paths, matching_variables

log = logging.getLogger(__name__)

# A fetched login is cached in memory only, and for less time than a refreshed token lasts.
_LOGIN_SECONDS = 120
# Hosts change only with the settings, and asking can take seconds.
_HOSTS_SECONDS = 3600
_ASK_SECONDS = 20


class GrantedAccess(NamedTuple):
    """The variables, hosts and files that a job's grants give it."""

    env: dict[str, str]
    # The hosts that each grant opens, by its name.
    hosts: dict[str, list[str]]
    # The credential files that stay hidden.
    hidden: list[str]
    # The granted credential files that exist, as their tools spell them.
    opened: Sequence[str] = ()
    # As in `Login`.
    files: dict[str, str] = {}
    folders: dict[str, dict[str, str]] = {}
    # The tokens that the job has stand-ins for, and the text that it reads for each hidden file that holds one.
    tokens: tuple[Token, ...] = ()
    copies: dict[str, str] = {}


class _CachedAnswer(NamedTuple):
    expires: float
    output: str


def _output_of(argv: list[str], env: dict[str, str]) -> str:
    """Runs one of the user's programs, and returns its output, or "" if it fails."""
    try:
        done = subprocess.run(
            argv,
            env=env,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_ASK_SECONDS,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        log.warning("running %s failed: %s", argv[0], error)
        return ""
    return done.stdout.decode(errors="replace").replace("\0", "") if done.returncode == 0 else ""


def without_unsafe_paths(env: dict[str, str], is_safe: Callable[[str], bool]) -> dict[str, str]:
    """Drops the paths that a job can write, since a program outside the sandbox must not run or obey those."""
    cleaned = {}
    for name, value in env.items():
        items = value.split(":")
        kept = [item for item in items if is_safe(item) or not (item.startswith("/") or name.endswith("PATH"))]
        if name and "=" not in name and (joined := ":".join(kept)):
            cleaned[name] = joined
    return cleaned


def _with_their_files(paths: list[str]) -> list[str]:
    """Returns the paths, and the files directly inside those that are folders."""
    entries = (entry for path in paths if disk.is_dir(path) for entry in disk.entries(path))
    return [*paths, *(entry.path for entry in entries if disk.is_file(entry.path))]


class GrantResolver:
    """Works out what grants give, and caches what the user's tools answered.

    In each method, `writable` lists the folders that jobs can write. Nothing in them is run or read.
    """

    def __init__(self) -> None:
        self._answers: dict[object, _CachedAnswer] = {}

    def everything(self, caller: Caller, writable: list[str]) -> GrantedAccess:
        """Returns what the grant `all` gives."""
        env = matching_variables(caller.env, ["*"])
        for grant in PRESETS.values():
            if grant.uses_keyring:
                env |= self._login(grant, caller, writable).env
        return GrantedAccess(env, {}, [], [*filter(disk.exists, usual_credential_paths(caller))])

    def only(
        self,
        grants: list[Grant],
        credentials: list[str],
        caller: Caller,
        writable: list[str],
        has_proxy: bool,
        allowed_variables: Sequence[str],
    ) -> GrantedAccess:
        """Returns what these grants give. The `credentials` that they don't open stay hidden.

        A job that `has_proxy` gets stand-ins for tokens, except for those that `allowed_variables` name in full.
        """
        env: dict[str, str] = {}
        logins: list[str] = []
        files: dict[str, str] = {}
        folders: dict[str, dict[str, str]] = {}
        tokens: list[Token] = []
        copies: dict[str, str] = {}
        hosts = {grant.name: self.hosts(grant, caller, writable) for grant in grants}
        for grant in grants:
            if (
                has_proxy
                and grant.with_stand_ins
                and not self.reason_to_hold_tokens(grant, caller, writable, allowed_variables)
            ):
                user = self._user_tools(grant, caller, writable, _LOGIN_SECONDS)
                found, login, texts = grant.with_stand_ins(user, hosts)
                tokens += found
                stand_ins = [token.stand_in for token in found]
                copies |= {real_path(path): without_secrets(text, stand_ins) for path, text in texts.items()}
            else:
                login = self._login(grant, caller, writable)
                logins += with_wildcards(expand_paths((*grant.files, *grant.settings), caller.env, caller.home))
            env |= matching_variables(caller.env, (*grant.env, *grant.tokens)) | login.env
            files |= login.files
            folders |= login.folders
        for grant in grants if has_proxy else ():
            for name in (name for name in grant.tokens if caller.env.get(name) and name not in allowed_variables):
                real = caller.env[name]
                tokens.append(Token(stand_in_for(real), real, allowed_hosts(hosts[grant.name])))
        # The same token is often in several variables.
        stand_in_of = {token.real: token.stand_in for token in tokens if token.real}
        env = {
            name: value if name in allowed_variables else stand_in_of.get(value, value) for name, value in env.items()
        }
        opened = [*filter(disk.exists, logins)]
        hidden = all_but(credentials, [*map(real_path, opened)])
        return GrantedAccess(env, hosts, hidden, opened, files, folders, tuple(dict.fromkeys(tokens)), copies)

    def reason_to_hold_tokens(
        self, grant: Grant, caller: Caller, writable: list[str], allowed_variables: Sequence[str]
    ) -> str:
        """Returns why jobs get the real token of a grant that has `with_stand_ins`, despite their proxy, or ""."""
        secret = (name for name in allowed_variables if is_secret(name, ""))
        if named := matching_variables(dict.fromkeys(secret, ""), grant.env):
            return f"you have allowed {min(named)}"
        return grant.needs_real_token(self._user_tools(grant, caller, writable, _LOGIN_SECONDS))

    def hosts(self, grant: Grant, caller: Caller, writable: list[str]) -> list[str]:
        """Returns a grant's fixed hosts, and those that the user's settings name."""
        user = self._user_tools(grant, caller, writable, _HOSTS_SECONDS)
        named = sorted(set(grant.discover_hosts(user))) if grant.discover_hosts else []
        return list(dict.fromkeys([*grant.hosts, *named]))

    def _login(self, grant: Grant, caller: Caller, writable: list[str]) -> Login:
        return grant.login(self._user_tools(grant, caller, writable, _LOGIN_SECONDS)) if grant.login else Login()

    def _user_tools(self, grant: Grant, caller: Caller, writable: list[str], seconds: int) -> UserTools:
        """Returns the user's tools for one grant. Their answers are cached for `seconds`."""

        def is_safe(path: str) -> bool:
            return path.startswith("/") and not within_any(real_path(path), writable)

        def read(*entries: str) -> str:
            files = filter(is_safe, expand_paths(entries, caller.env, caller.home))
            return "\n".join(map(read_text_or_empty, files))

        def ask(name: str, *arguments: str, **variables: str) -> str:
            if (program := trusted_program(caller.search_path, name, writable)) is None:
                return ""
            env = without_unsafe_paths(caller.env, is_safe)
            relevant = matching_variables(env, [*grant.env, "HOME"])
            settings = _with_their_files(expand_paths((*grant.files, *grant.settings), caller.env, caller.home))
            argv = [program, *arguments]
            key = (*argv, repr(relevant), *map(stamp, settings))
            return self._cached_output(key, argv, env | variables, seconds)

        return UserTools(caller.env, caller.home, ask, read)

    def _cached_output(self, key: object, argv: list[str], env: dict[str, str], seconds: int) -> str:
        # Several threads use the cache, so it is replaced rather than changed.
        now = time.monotonic()
        self._answers = {key: old for key, old in self._answers.items() if now < old.expires}
        if (answer := self._answers.get(key)) is None:
            output = _output_of(argv, env)
            lifetime = seconds if output else _LOGIN_SECONDS  # A failure is soon tried again.
            self._answers = self._answers | {key: (answer := _CachedAnswer(now + lifetime, output))}
        survey.expire_at(answer.expires)
        return answer.output
