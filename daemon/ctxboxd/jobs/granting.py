"""What a project's grants give a job. It blocks: it may ask the user's own programs."""

import glob
import json
import os
import re
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ctxboxd.files import all_but, read_text_or_empty, stamp, trusted_program, within_any
from ctxboxd.jobs.scope import Scope
from ctxboxd.policy.grants import ALL, CREDENTIAL_FILES, PRESETS, Preset, locate, secret_values
from ctxboxd.runtimes.environment import listed_variables

# An answer lives in memory only, and for less time than a refreshed token does.
_REMEMBER_SECONDS = 120
_ASK_SECONDS = 20
_URL_HOST = r"https?://(?:[^/@\s]*@)?([\w.-]+(?::\d+)?)"


class Granted(NamedTuple):
    env: dict[str, str]
    hosts: list[str]
    # The credential files that stay hidden.
    hidden: list[str]
    everything: bool = False

    @property
    def secrets(self) -> tuple[str, ...]:
        return secret_values(self.env)


class _Outside(NamedTuple):
    """The user's side of the sandbox."""

    env: dict[str, str]
    home: str
    # Gives a program's output, or "" if it is missing or fails.
    ask: Callable[..., str]
    # The text of the preset's files, but for those that a script could have written.
    settings: Callable[..., str]
    code: str


Found = tuple[dict[str, str], list[str]]


def _gh(outside: _Outside) -> Found:
    host = outside.env.get("GH_HOST", "github.com")
    names = (
        ("GH_TOKEN", "GITHUB_TOKEN")
        if host in ("github.com", "github.localhost")
        else ("GH_ENTERPRISE_TOKEN",)
    )
    token = (
        ""
        if any(map(outside.env.get, names))
        else outside.ask("gh", "auth", "token", "--hostname", host).strip()
    )
    return {names[0]: token} if token else {}, [host]


def _aws(outside: _Outside) -> Found:
    names = {
        "AccessKeyId": "AWS_ACCESS_KEY_ID",
        "SecretAccessKey": "AWS_SECRET_ACCESS_KEY",
        "SessionToken": "AWS_SESSION_TOKEN",
    }
    if "AWS_ACCESS_KEY_ID" not in outside.env:
        with suppress(ValueError, AttributeError):
            answer = json.loads(outside.ask("aws", "configure", "export-credentials"))
            return {name: str(answer[key]) for key, name in names.items() if answer.get(key)}, []
    return {}, []


def _gcloud(outside: _Outside) -> Found:
    token = outside.ask("gcloud", "auth", "print-access-token").strip()
    return {"CLOUDSDK_AUTH_ACCESS_TOKEN": token} if token else {}, []


def _kubectl(outside: _Outside) -> Found:
    return {}, re.findall(
        rf"""server"?:\s*['"]?{_URL_HOST}""", outside.settings("~/.kube/config", "$KUBECONFIG")
    )


def _git(outside: _Outside) -> Found:
    return {}, re.findall(_URL_HOST, outside.settings("~/.git-credentials", "~/.config/git/credentials"))


def _npm(outside: _Outside) -> Found:
    scoped = re.findall(
        r"(?m)^[^#;\n]*registry\s*=.*", outside.settings("~/.npmrc", "$NPM_CONFIG_USERCONFIG")
    )
    return {}, re.findall(_URL_HOST, "\n".join([outside.ask("npm", "config", "get", "registry"), *scoped]))


def _pip(outside: _Outside) -> Found:
    """An index may serve its files from another host, which only its own pages name."""
    if not re.search(r"\b(pip3?|uvx?|poetry|pdm|pipx|tox|twine)\b", outside.code):
        return {}, []
    pages = outside.ask(
        "pip3", "index", "versions", "pip", "-vv", "--no-input", "--disable-pip-version-check"
    )
    return {}, re.findall(rf"(?m)^\s*(?:Found link|Fetched page|Getting page) {_URL_HOST}", pages)


def _cargo(outside: _Outside) -> Found:
    folder = outside.env.get("CARGO_HOME", f"{outside.home}/.cargo")
    indexes = glob.glob(f"{glob.escape(folder)}/registry/index/*-*/config.json")
    used = [os.path.basename(os.path.dirname(index)).rpartition("-")[0] for index in indexes]
    return {}, [*used, *re.findall(_URL_HOST, outside.settings(f"{folder}/config.toml", *indexes))]


_DISCOVERIES = {
    "gh": _gh,
    "aws": _aws,
    "gcloud": _gcloud,
    "kubectl": _kubectl,
    "git": _git,
    "npm": _npm,
    "pip": _pip,
    "cargo": _cargo,
}


class Granter:
    def __init__(self) -> None:
        self._answers: dict[object, tuple[float, str]] = {}

    def grant(self, scope: Scope, writable: list[str], code: str = "") -> Granted:
        env, home, own = scope.caller.env, scope.caller.home, scope.settings.grant
        if ALL in scope.config.grants:
            # Only the logins that live in a keyring, which no job can reach, need fetching.
            found = _gh(self._outside(scope, writable, PRESETS["gh"], code))[0] if "gh" in code else {}
            return Granted(listed_variables(env, ["*"]) | found, [], [], everything=True)
        granted, opened = Granted({}, [], []), list[str]()
        for name in scope.config.grants:
            preset = Preset(own[name].env, own[name].files, own[name].hosts) if name in own else PRESETS[name]
            fetched, hosts = (
                ({}, []) if name in own else _DISCOVERIES[name](self._outside(scope, writable, preset, code))
            )
            granted.env.update(listed_variables(env, preset.env) | fetched)
            granted.hosts.extend([*preset.hosts, *sorted(set(hosts))])
            opened += filter(os.path.exists, map(os.path.realpath, locate(preset.files, env, home)))
        granted.hidden.extend(all_but(credential_paths(scope), opened))
        return granted

    def _outside(self, scope: Scope, writable: list[str], preset: Preset, code: str) -> _Outside:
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
            # Nothing that a script could have written may be run or obeyed out here.
            lists = {key: value.split(":") for key, value in caller.env.items() if key and "=" not in key}
            env = {
                key: ":".join(
                    item for item in items if is_safe(item) or not (item[:1] == "/" or key.endswith("PATH"))
                )
                for key, items in lists.items()
            }
            env = {key: value for key, value in env.items() if value}
            files = locate(preset.files, caller.env, caller.home)
            files += [
                entry.path
                for folder in files
                if os.path.isdir(folder)
                for entry in os.scandir(folder)
                if entry.is_file()
            ]
            relevant = listed_variables(env, [*preset.env, "HOME"])
            return self._remembered(
                (program, arguments, repr(relevant), *map(stamp, files)), [program, *arguments], env
            )

        return _Outside(caller.env, caller.home, ask, settings, code)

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
