"""What a project's grants give a job. It blocks: it may ask the user's own programs."""

import os
import subprocess
import time
from collections.abc import Callable
from typing import NamedTuple

from ctxboxd.files import all_but, read_text_or_empty, stamp, trusted_program, within_any
from ctxboxd.jobs.logins import DISCOVERIES, Outside
from ctxboxd.jobs.scope import Scope
from ctxboxd.policy.grants import ALL, CREDENTIAL_FILES, PRESETS, Preset, locate, secret_values
from ctxboxd.runtimes.environment import listed_variables

# An answer lives in memory only, and for less time than a refreshed token does.
_REMEMBER_SECONDS = 120
_ASK_SECONDS = 20


class Granted(NamedTuple):
    env: dict[str, str]
    hosts: list[str]
    # The credential files that stay hidden.
    hidden: list[str]
    everything: bool = False

    @property
    def secrets(self) -> tuple[str, ...]:
        return secret_values(self.env)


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
    def __init__(self) -> None:
        self._answers: dict[object, tuple[float, str]] = {}

    def grant(self, scope: Scope, writable: list[str], code: str = "") -> Granted:
        env, home, own = scope.caller.env, scope.caller.home, scope.settings.grant
        if ALL in scope.config.grants:
            # Only the logins that live in a keyring, which no job can reach, need fetching.
            found = (
                DISCOVERIES["gh"](self._outside(scope, writable, PRESETS["gh"], code))[0]
                if "gh" in code
                else {}
            )
            return Granted(listed_variables(env, ["*"]) | found, [], [], everything=True)
        granted, opened = Granted({}, [], []), list[str]()
        for name in scope.config.grants:
            preset = scope.settings.presets[name]
            outside = self._outside(scope, writable, preset, code)
            fetched, hosts = ({}, []) if name in own else DISCOVERIES[name](outside)
            granted.env.update(listed_variables(env, preset.env) | fetched)
            granted.hosts.extend([*preset.hosts, *sorted(set(hosts))])
            opened += filter(os.path.exists, map(os.path.realpath, locate(preset.files, env, home)))
        granted.hidden.extend(all_but(credential_paths(scope), opened))
        return granted

    def _outside(self, scope: Scope, writable: list[str], preset: Preset, code: str) -> Outside:
        caller = scope.caller

        def is_safe(path: str) -> bool:
            return path.startswith("/") and not within_any(os.path.realpath(path), writable)

        def settings(*entries: str) -> str:
            return "\n".join(
                map(read_text_or_empty, filter(is_safe, locate(entries, caller.env, caller.home)))
            )

        def ask(name: str, *arguments: str) -> str:
            if (program := trusted_program(caller.search_path, name, writable)) is None:
                return ""
            env = _without_unsafe_paths(caller.env, is_safe)
            relevant = listed_variables(env, [*preset.env, "HOME"])
            versions = map(stamp, _with_their_files(locate(preset.files, caller.env, caller.home)))
            return self._remembered(
                (program, arguments, repr(relevant), *versions), [program, *arguments], env
            )

        return Outside(caller.env, caller.home, ask, settings, code)

    def _remembered(self, key: object, argv: list[str], env: dict[str, str]) -> str:
        now = time.monotonic()
        self._answers = {
            known: answer for known, answer in self._answers.items() if now - answer[0] < _REMEMBER_SECONDS
        }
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
        self._answers = self._answers | {key: (now, printed)}
        return printed


def credential_paths(scope: Scope) -> list[str]:
    """Real paths of the usual credential files that exist, and of the files of the user's own grants."""
    entries = (*CREDENTIAL_FILES, *(path for own in scope.settings.grant.values() for path in own.files))
    located = dict.fromkeys(locate(entries, scope.caller.env, scope.caller.home))
    real = [os.path.realpath(path) for path in located if os.access(path, os.F_OK)]
    # A variable that points at HOME or the project doesn't make all of it a credential.
    return [
        path
        for path in real
        if not any(within_any(big, [path]) for big in (scope.caller.home, scope.workspace.root))
    ]
