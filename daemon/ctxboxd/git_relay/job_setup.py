"""Points a job's git at the relay. Call these from a thread."""

import os
import shlex
from typing import NamedTuple

from ctxboxd.config.scope import Scope
from ctxboxd.git.config import expand_path
from ctxboxd.git_relay.job_side import DEFAULT_KEY, SIGNERS, SSH, USERS_KEYRING
from ctxboxd.git_relay.settings import UserSettings
from ctxboxd.grants import signing, ssh
from ctxboxd.sandbox.plan import Scratch
from ctxboxd.support.files import read_text_or_empty
from ctxboxd.support.job_code import JOB_CODE

# These name lists of public keys, which ssh-keygen needs to verify a signature. They are often kept in ~/.ssh.
_KEY_LISTS = ("gpg.ssh.allowedsignersfile", "gpg.ssh.revocationfile")


def calls_folder(scratch: Scratch) -> str:
    return f"{scratch.tmp}/.ctxbox-git"


def _programs_folder(scratch: Scratch) -> str:
    return f"{scratch.inputs}/git-relay"


class RelayedGit(NamedTuple):
    """Which of git's helper programs a job has replaced by the relay."""

    has_ssh: bool
    has_signing: bool
    # The text of each list of public keys, by the setting that names it.
    key_lists: dict[str, str]

    def variables(self, scratch: Scratch, env: dict[str, str]) -> dict[str, str]:
        """Returns what to add to `env`. Variables come before every config file, the repository's too."""
        folder = _programs_folder(scratch)
        added = {"GIT_SSH_COMMAND": f"{folder}/{SSH}", "GIT_SSH_VARIANT": "ssh"} if self.has_ssh else {}
        if self.has_signing:
            settings = {f"gpg.{kind}.program": f"{folder}/{program}" for kind, program in SIGNERS.items()}
            settings["gpg.ssh.defaultkeycommand"] = f"echo key::{DEFAULT_KEY}"
            settings |= {name: f"{folder}/{name}" for name in self.key_lists}
            ours = " ".join(f"'{name}={value}'" for name, value in settings.items())
            added["GIT_CONFIG_PARAMETERS"] = f"{env.get('GIT_CONFIG_PARAMETERS', '')} {ours}".lstrip()
            added |= {USERS_KEYRING: env["GNUPGHOME"]} if "GNUPGHOME" in env else {}
        return added

    def write_files(self, scratch: Scratch) -> None:
        """Writes the programs that git will run. Call this before the sandbox starts."""
        os.mkdir(folder := _programs_folder(scratch))
        python = JOB_CODE.python("ctxboxd.git_relay.job_side")
        scripts = {
            name: f'#!/bin/sh\nexec {shlex.join([*python, calls_folder(scratch), name])} "$@"\n'
            for name in (SSH, *SIGNERS.values())
        }
        for name, text in (scripts | self.key_lists).items():
            with open(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT, 0o500), "wb") as file:
                file.write(os.fsencode(text))


def is_relayed(name: str, scope: Scope) -> bool:
    """Whether a project has that grant, and no custom grant has taken its name."""
    return name in scope.config.grants and scope.settings.known_grants[name].is_relayed


def relayed_git(scope: Scope, writable: list[str]) -> RelayedGit | None:
    has_ssh, has_signing = is_relayed(ssh.GRANT.name, scope), is_relayed(signing.GRANT.name, scope)
    if not has_ssh and not has_signing:
        return None
    paths = key_lists(UserSettings(scope.caller, scope.workspace, writable)) if has_signing else {}
    texts = {name: read_text_or_empty(path) for name, path in paths.items()}
    public = {name: text for name, text in texts.items() if text and "PRIVATE KEY" not in text}
    return RelayedGit(has_ssh, has_signing, public)


def key_lists(user: UserSettings) -> dict[str, str]:
    """Returns the path of each list of public keys that the user's own settings name."""
    names = (name for name in _KEY_LISTS if name in user.own and name not in user.of_project)
    paths = {name: expand_path(user.own[name], user.caller.home) for name in names}
    return {name: path for name, path in paths.items() if user.is_safe(path)}
