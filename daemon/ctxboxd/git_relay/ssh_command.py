"""Builds the ssh command for a job's git, from checked parts only. Call this from a thread."""

import glob
import os
import pwd
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from ctxboxd.git_relay.settings import UserSettings, paths_in
from ctxboxd.grants.allowance import command_line
from ctxboxd.grants.ssh import GRANT, Destination, parse_destination
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import read_text_or_empty, real_path, within_any

_GIT_SERVICES = ("git-upload-pack", "git-receive-pack", "git-upload-archive")
_LFS_SERVICES = ("git-lfs-authenticate", "git-lfs-transfer")
# Git and Git LFS pass these. They are dropped.
_USUAL_OPTION = re.compile(r"SendEnv=GIT_PROTOCOL|Control(?:Master|Path|Persist)=.*")
# The server's shell may be fish or cmd.exe, so quoting alone isn't relied on. No word may look like an option.
_PATH = re.compile(r"(?!-)(?!.* -)[\w .~/+@=:,%#()-]{1,1000}")
_NEEDS_NO_QUOTES = re.compile(r"[\w.~/+@=:,%-]+")
_PROTOCOL = re.compile(r"version=[0-2]")
# ssh obeys the first value of an option, so these come before the user's own.
_OPTIONS = """BatchMode=yes ClearAllForwardings=yes Tunnel=no PermitLocalCommand=no ControlMaster=no RemoteCommand=none
    SendEnv=GIT_PROTOCOL""".split()
# It obeys the last of these flags. They turn off the forwarding of the agent, X11 and Kerberos, and a terminal.
_FLAGS = ("-a", "-x", "-k", "-T")
_RUNS_A_PROGRAM = re.compile(r"(?im)^[ \t]*(?:ProxyCommand|KnownHostsCommand|Match|\w+Provider)\b(.*)")
_INCLUDE = re.compile(r"(?im)^[ \t]*Include[ \t=]+(.*)")


class NotGranted(Refusal):
    """A refusal that a command would lift. `remedy` has the arguments of that `ctxbox` command."""

    def __init__(self, cause: str, remedy: tuple[str, ...]) -> None:
        super().__init__(f"{cause}; the user can run `{command_line(remedy)}`")
        self.remedy = remedy


class SshRequest(NamedTuple):
    destination: Destination
    service: str
    path: str
    # For Git LFS, "download" or "upload".
    operation: str
    # "-4" or "-6", if git passed one.
    family: tuple[str, ...]

    @property
    def remote_command(self) -> str:
        """The command as git and Git LFS write it, since a forge parses it without a shell."""
        is_bare = self.operation and _NEEDS_NO_QUOTES.fullmatch(self.path)
        return " ".join(filter(None, (self.service, self.path if is_bare else f"'{self.path}'", self.operation)))

    @property
    def login(self) -> list[str]:
        user, host, port = self.destination
        return [*(("-p", port) if port else ()), f"{user}@{host}" if user else host]


def parse_request(arguments: Sequence[str]) -> SshRequest:
    """Reads the arguments that git gives ssh, and refuses any other."""
    rest, port, family = list(arguments), "", ""
    while rest and rest[0].startswith("-"):
        option = rest.pop(0)
        if option in ("-o", "-p") and rest:
            option += rest.pop(0)
        if option == "--":
            break
        if option in ("-4", "-6"):
            family = option
        elif option.startswith("-p"):
            port = option[2:]
        elif not (option.startswith("-o") and _USUAL_OPTION.fullmatch(option[2:])):
            raise Refusal(f"a script can't give ssh the option {option[:80]!r}; the user can put it in ~/.ssh/config")
    if len(rest) != 2:
        raise Refusal("ssh runs outside the sandbox only for git's fetch and push")
    user, _, host = rest[0].rpartition("@")
    destination = parse_destination(str(Destination(user, host.strip("[]"), port)))
    if not destination or destination[:2] != (user, host.strip("[]")) or "*" in host:
        raise Refusal(f"{rest[0][:80]!r} with the port {port[:20] or 'left out'} is not a host; correct the address")
    return SshRequest(destination, *_parse_command(rest[1]), (family,) if family else ())


def _parse_command(command: str) -> tuple[str, str, str]:
    try:
        words = shlex.split(command[:4000])
    except ValueError:
        words = []
    match words:
        case [service, path] if service in _GIT_SERVICES:
            operation = ""
        case [service, path, "download" | "upload" as operation] if service in _LFS_SERVICES:
            pass
        case _:
            raise Refusal(
                f"ssh runs only git's own commands for a script, not {command[:80]!r}; "
                "leave out --upload-pack, --receive-pack and --exec"
            )
    if not _PATH.fullmatch(path) or ".." in path.split("/"):
        raise Refusal(f"the path {path[:80]!r} has a leading dash, `..` or a shell's character; correct the address")
    return service, path, operation


def ssh_command(request: SshRequest, granted: Sequence[str], user: UserSettings) -> list[str]:
    if not any(each.covers(request.destination) for each in filter(None, map(parse_destination, granted))):
        name = str(request.destination)
        raise NotGranted(f"ssh to {name} is not granted", ("grant", GRANT.name, "--host", name))
    _check_repository(request, user)
    words = _users_ssh(user)
    _check_config(words, user)
    # A wrapper, such as `env A=b ssh`, has its own arguments first.
    start = next((index + 1 for index, word in enumerate(words) if os.path.basename(word) == "ssh"), len(words))
    options = [word for option in _OPTIONS for word in ("-o", option)]
    return [*words[:start], *options, *words[start:], *_FLAGS, *request.family, *request.login, request.remote_command]


def protocol_variables(asked: str) -> dict[str, str]:
    return {"GIT_PROTOCOL": asked} if _PROTOCOL.fullmatch(asked) else {}


def _users_ssh(user: UserSettings) -> list[str]:
    """Returns the start of the command, chosen in the order in which git chooses it."""
    env = user.caller.env
    if line := env.get("GIT_SSH_COMMAND"):
        return user.command(line, "GIT_SSH_COMMAND")
    if line := user.own.get("core.sshcommand"):
        return user.command(line, "core.sshCommand")
    return [user.program(env.get("GIT_SSH") or "ssh")]


def _account(user: UserSettings) -> tuple[str, str]:
    """Returns the account's name and home folder. ssh goes by these, and not by $HOME."""
    try:
        entry = pwd.getpwuid(os.getuid())
    except KeyError:
        return "", user.caller.home
    return entry.pw_name, entry.pw_dir


def _check_repository(request: SshRequest, user: UserSettings) -> None:
    """The host may be this machine, or share its disk. It would run the hooks of a repository that a job has made."""
    name, home = _account(user)
    owner, _, below = request.path.partition("/")
    if request.path.startswith("/"):
        paths = [request.path]
    elif owner.startswith("~") and owner != "~":
        paths = [os.path.expanduser(request.path)]
    elif request.destination.user in ("", name):
        paths = [f"{top}/{below if owner == '~' else request.path}" for top in (home, user.caller.home)]
    else:
        return
    for path in (os.path.normpath("/" + path.lstrip("/")) for path in paths if path.startswith("/")):
        is_special = within_any(path, ("/proc", "/dev")) or within_any(real_path(path), ("/proc", "/dev"))
        if is_special or not user.is_safe(path) or not user.is_safe(f"{path}.git"):
            raise Refusal(
                f"scripts can write {path} here, and a host that shares this disk would run its hooks; "
                "reach the repository by another path or, if the account differs there, name it in the address"
            )


def _check_config(words: list[str], user: UserSettings) -> None:
    """Refuses if a job can write ssh's config, a file that it includes or a program that it names."""
    homes = dict.fromkeys((_account(user)[1], user.caller.home))
    named = [word[2:] or after for word, after in zip(words, [*words[1:], ""], strict=True) if word.startswith("-F")]
    files = [os.path.join("/", file) for file in named] or [f"{home}/.ssh/config" for home in homes]
    for file in files:
        user.check_safe(file, "ssh's config")
        text = read_text_or_empty(file)
        for home in homes:
            for line in _RUNS_A_PROGRAM.findall(text):
                for path in paths_in(re.sub(r"%d|\$HOME\b|\$\{HOME\}", "~", line), home):
                    user.check_safe(path, f"a part of a command in {file}")
            for pattern in (word.strip('"') for line in _INCLUDE.findall(text) for word in line.split()):
                pattern = os.path.join(home, pattern[2:] if pattern.startswith("~/") else os.path.join(".ssh", pattern))
                user.check_safe(pattern, "ssh's config")
                files += [each for each in glob.glob(pattern) if real_path(each) not in map(real_path, files)]


def advice_after_failure(request: SshRequest, stderr: str, user: UserSettings) -> str:
    """Says what to do if ssh gave up where it would have asked the user. Otherwise returns ""."""
    if "Host key verification failed" in stderr:
        check = shlex.join(["ssh", *request.login])
        return f"ssh doesn't trust the host's key, and can't ask here; the user can check it by running `{check}`"
    if "Permission denied (" not in stderr:
        return ""
    if "core.sshcommand" in user.of_project:
        return "the repository's core.sshCommand never runs outside; the user can put its options in ~/.ssh/config"
    return "ssh can't ask for a passphrase or a password here; the user can add the key to their agent with `ssh-add`"
