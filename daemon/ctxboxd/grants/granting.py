"""What a project's grants give a job. It may run the user's own programs, so call it from a thread."""

import os
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ctxboxd.grants.credentials import usual_logins
from ctxboxd.grants.grant import Grant, Login, UserTools
from ctxboxd.grants.presets import PRESETS
from ctxboxd.project.caller import Caller
from ctxboxd.support.files import all_but, read_text_or_empty, stamp, trusted_program, within_any
from ctxboxd.support.variables import listed_variables, locate

# An answer lives in memory only, and for less time than a refreshed token does.
_LOGIN_SECONDS = 120
# Hosts change only with the settings, and asking can take seconds.
_HOSTS_SECONDS = 3600
_ASK_SECONDS = 20


class Granted(NamedTuple):
    env: dict[str, str]
    # By the name of the grant that opens them.
    hosts: dict[str, list[str]]
    # The credential files that stay hidden.
    hidden: list[str]
    # The granted credential files that exist, and all the places where one could be.
    opened: Sequence[str] = ()
    logins: Sequence[str] = ()
    # As in `Login`.
    files: dict[str, str] = {}
    folders: dict[str, dict[str, str]] = {}


def _without_unsafe_paths(env: dict[str, str], is_safe: Callable[[str], bool]) -> dict[str, str]:
    """Nothing that a script could have written may be run or obeyed outside the sandbox."""
    cleaned = {}
    for name, value in env.items():
        items = value.split(":")
        kept = [
            item for item in items if is_safe(item) or not (item.startswith("/") or name.endswith("PATH"))
        ]
        if name and "=" not in name and (joined := ":".join(kept)):
            cleaned[name] = joined
    return cleaned


def _with_their_files(paths: list[str]) -> list[str]:
    entries = (entry for path in paths if os.path.isdir(path) for entry in os.scandir(path))
    return [*paths, *(entry.path for entry in entries if entry.is_file())]


class Granter:
    """Works out what grants give, and remembers for a while what the user's tools answered."""

    def __init__(self) -> None:
        self._answers: dict[object, tuple[float, str]] = {}

    def everything(self, caller: Caller, writable: list[str]) -> Granted:
        env = listed_variables(caller.env, ["*"])
        for grant in PRESETS.values():
            env |= self._login(grant, caller, writable).env if grant.uses_keyring else {}
        return Granted(env, {}, [], logins=usual_logins(caller))

    def only(
        self, grants: list[Grant], credentials: list[str], caller: Caller, writable: list[str]
    ) -> Granted:
        env, logins, files = dict[str, str](), list[str](), dict[str, str]()
        folders = dict[str, dict[str, str]]()
        hosts = {grant.name: self.hosts(grant, caller, writable) for grant in grants}
        for grant in grants:
            login = self._login(grant, caller, writable)
            env |= listed_variables(caller.env, grant.env) | login.env
            files, folders = files | login.files, folders | login.folders
            logins += map(os.path.realpath, locate(grant.files, caller.env, caller.home))
        opened = [*filter(os.path.exists, logins)]
        return Granted(env, hosts, all_but(credentials, opened), opened, logins, files, folders)

    def hosts(self, grant: Grant, caller: Caller, writable: list[str]) -> list[str]:
        user = self._user_tools(grant, caller, writable, _HOSTS_SECONDS)
        named = sorted(set(grant.named_hosts(user))) if grant.named_hosts else []
        return list(dict.fromkeys([*grant.hosts, *named]))

    def _login(self, grant: Grant, caller: Caller, writable: list[str]) -> Login:
        return (
            grant.login(self._user_tools(grant, caller, writable, _LOGIN_SECONDS)) if grant.login else Login()
        )

    def _user_tools(self, grant: Grant, caller: Caller, writable: list[str], seconds: int) -> UserTools:
        def is_safe(path: str) -> bool:
            return path.startswith("/") and not within_any(os.path.realpath(path), writable)

        def read(*entries: str) -> str:
            files = filter(is_safe, locate(entries, caller.env, caller.home))
            return "\n".join(map(read_text_or_empty, files))

        def ask(name: str, *arguments: str, **variables: str) -> str:
            if (program := trusted_program(caller.search_path, name, writable)) is None:
                return ""
            env = _without_unsafe_paths(caller.env, is_safe)
            relevant = listed_variables(env, [*grant.env, "HOME"])
            versions = map(
                stamp, _with_their_files(locate((*grant.files, *grant.settings), caller.env, caller.home))
            )
            argv = [program, *arguments]
            return self._remembered((*argv, repr(relevant), *versions), argv, env | variables, seconds)

        return UserTools(caller.env, caller.home, ask, read)

    def _remembered(self, key: object, argv: list[str], env: dict[str, str], seconds: int) -> str:
        now = time.monotonic()
        self._answers = {key: old for key, old in self._answers.items() if now < old[0]}
        if answer := self._answers.get(key):
            return answer[1]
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
            printed = done.stdout.decode(errors="replace").replace("\0", "") if done.returncode == 0 else ""
        except (OSError, subprocess.TimeoutExpired):
            printed = ""
        self._answers = self._answers | {key: (now + (seconds if printed else _LOGIN_SECONDS), printed)}
        return printed
