"""The user's own git settings and programs, apart from all that a job could have written. Call these from a thread."""

import os
import re
import shlex
from collections.abc import Iterable

from ctxboxd.git.config import GitConfig, Setting
from ctxboxd.grants.resolver import without_unsafe_paths
from ctxboxd.project import Caller, Workspace
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import expand_home, link_chain, parents, real_path, trusted_program, within_any
from ctxboxd.support.variables import matching_variables

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")
_SHELL_SYNTAX = re.compile(r"[;&|<>`$()\n]")
_SINGLE_QUOTED = re.compile(r"'[^']*'")
_PATH_START = re.compile(r"""(?:^-\w|^|[\s="'])(?=(~?/[^"']*))""")


class UserSettings:
    """What may decide a command outside the sandbox. `writable` lists the folders that jobs can write."""

    def __init__(self, caller: Caller, workspace: Workspace, writable: Iterable[str]) -> None:
        self.caller, self.workspace = caller, workspace
        self.writable = (*writable, *([workspace.project] if workspace.writable else []))
        git = workspace.git
        folders = (git.git_dir, git.common_dir) if git else (os.devnull, os.devnull)
        self.all = GitConfig(*folders, caller.home, caller.env).settings
        in_repository = (f"{folders[0]}/config.worktree", f"{folders[1]}/config")
        is_own = {file: file not in in_repository and self.is_safe(file) for each in self.all for file in each.files}
        self._own = [each for each in self.all if all(is_own[file] for file in each.files)]
        # The last value of each setting in the system's and the user's files, with their includes for this checkout.
        self.own = _last_values(self._own)

    @property
    def of_project(self) -> dict[str, str]:
        """The settings that are in force, and come from the repository or another file that a job can write."""
        last = {each.name: each for each in self.all}
        return _last_values(each for each in last.values() if each not in self._own)

    def is_safe(self, path: str) -> bool:
        """Whether no job can write an absolute path, or a symlink on the way to it."""
        if not path.startswith("/") or "\0" in path:
            return False
        steps = link_chain(path)
        steps += [real_path(folder) for step in steps for folder in parents(step)]
        return not any(within_any(step, self.writable) for step in steps)

    def check_safe(self, path: str, what: str) -> None:
        if not self.is_safe(path):
            raise Refusal(f"scripts can write {path}, so it can't serve as {what}; keep that outside their reach")

    def environment(self) -> dict[str, str]:
        """Returns the variables for a program outside. They leave it no terminal or helper to ask a question with."""
        env = without_unsafe_paths(matching_variables(self.caller.env, ["*"]), self.is_safe)
        env = {name: value for name, value in env.items() if not name.startswith(("GIT_", "SSH_ASKPASS"))}
        fixed = {"HOME": self.caller.home, "PWD": "/", "SSH_ASKPASS_REQUIRE": "never", "GPG_TTY": os.devnull}
        return {"PATH": os.defpath} | env | fixed

    def program(self, name: str) -> str:
        """Returns the path of a program that no job can have written."""
        name = expand_home(name, self.caller.home)
        folder, base = os.path.split(name)
        is_relative = folder and not folder.startswith("/")
        if is_relative or not (found := trusted_program(folder or self.caller.search_path, base, self.writable)):
            raise Refusal(f"there is no program {name} outside the folders that scripts can write; install it")
        return found

    def command(self, line: str, source: str) -> list[str]:
        """Returns the words of a user's command line. No shell runs it, so it must be one plain command."""
        problem = f"the user's {source} is more than a program and its arguments; put it in a script, and name that"
        if _SHELL_SYNTAX.search(_VARIABLE.sub("", _SINGLE_QUOTED.sub("", line))):
            raise Refusal(problem)
        try:
            words = [self._expanded(word, line) for word in shlex.split(line)]
        except ValueError:
            words = []
        if not words:
            raise Refusal(problem)
        for path in (path for word in words[1:] for path in paths_in(word, self.caller.home)):
            self.check_safe(path, f"a part of {source}")
        return [self.program(words[0]), *words[1:]]

    def _expanded(self, word: str, line: str) -> str:
        quoted = "".join(_SINGLE_QUOTED.findall(line))

        def value(found: re.Match[str]) -> str:
            return found[0] if found[0] in quoted else self.caller.env.get(found[1] or found[2], "")

        return _VARIABLE.sub(value, expand_home(word, self.caller.home))


def paths_in(text: str, home: str) -> list[str]:
    """Returns what may be absolute paths in a command or one of its words, whether a space ends them or not."""
    found = (spelling for rest in _PATH_START.findall(text) for spelling in (rest, rest.split()[0]))
    return [expand_home(path, home) for path in found]


def _last_values(settings: Iterable[Setting]) -> dict[str, str]:
    return {each.name: each.value for each in settings}
