"""A call of a shell in the same terms for every editor, and the stand-in that an editor takes for its shell."""

import os
import re
import shlex
from typing import NamedTuple
from zlib import crc32

from ctxbox.shell import COULD_NOT_RUN
from ctxboxd.editors.registration import QUICK_PROGRAM, InstallTarget, Registration, ShellSetting
from ctxboxd.support.files import read_text_or_empty

_STAND_IN = re.compile(r"/ctxbox(?:-[0-9a-f]{8})?/(?:bash|zsh)\Z")
_STOOD_IN_FOR = re.compile(r""" --program ('[^']*'|\S+) "\$@"$""", re.MULTILINE)
SHELL_NAMES = ("bash", "zsh")
# A program that has several conversations, or whose model may choose any directory, sets these.
CONVERSATION_VARIABLE, PROJECT_VARIABLE = "CTXBOX_CONVERSATION", "CTXBOX_PROJECT"


class SourcedFile(NamedTuple):
    """A file of the editor's that its script reads. The sandbox gets a copy."""

    name: str
    text: str
    # Where its path goes in the script.
    offset: int


class ShellCall(NamedTuple):
    # What the model asked for, which the rules judge and the history names.
    command: str
    # The shell's arguments: the options, the text that it runs, and $0 with what follows.
    options: list[str]
    script: str
    operands: list[str]
    conversation: str = ""
    # The project's folder, or "" for that of the directory in which the command starts.
    project: str = ""
    sourced: SourcedFile | None = None
    # The file in which the editor expects the directory after a command that has succeeded.
    directory_file: str = ""
    # The editor's own files that its commands need, and the PATH that its script sets.
    readable: tuple[str, ...] = ()
    writable: tuple[str, ...] = ()
    search_path: str = ""

    def arguments(self, inputs: str, directory_file: str) -> list[str]:
        """Returns the shell's arguments in a sandbox that has `sourced` in `inputs`, and can write `directory_file`."""
        script = self.script
        if self.sourced:
            name, _, offset = self.sourced
            script = script[:offset] + shlex.quote(f"{inputs}/{name}") + script[offset:]
        if self.directory_file:
            script += f" && pwd -P >| {shlex.quote(directory_file)}"
        return [*self.options, "--", script, *self.operands]

    def without_login(self) -> "ShellCall":
        """The user's profile is closed to the sandbox, and the system's alone would only reset PATH."""
        return self._replace(options=[option for option in self.options if option not in ("-l", "--login")])


def is_stand_in(path: object) -> bool:
    return isinstance(path, str) and bool(_STAND_IN.search(path))


def shell_behind(stand_in: str) -> str:
    """Returns the shell that an installed stand-in runs, or "" if the file is missing."""
    found = _STOOD_IN_FOR.search(read_text_or_empty(stand_in))
    return shlex.split(found[1])[0] if found else ""


def stand_in_registrations(
    target: InstallTarget, folder: str, settings: Registration, key: tuple[str, ...]
) -> list[Registration]:
    """Returns the stand-in, in the editor's `folder` in HOME, and the `settings` with its path under `key`."""
    # A project's stand-in is outside it too, where no job can change it.
    suffix = f"-{crc32(os.fsencode(target.project)):08x}" if target.project else ""
    # Editors tell the kind of a shell by its file's name.
    path = f"{folder}/ctxbox{suffix}/{'zsh' if 'zsh' in os.path.basename(target.shell) else 'bash'}"
    program = Registration(path, script=_stand_in_script(target), is_for_shell=True)
    return [program, settings._replace(shell=ShellSetting(key, path), is_for_shell=True)]


def _stand_in_script(target: InstallTarget) -> str:
    """Returns the program that the editor runs in place of `target.shell`. It never falls back to that."""
    python, *_, main = QUICK_PROGRAM
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in target.locating_env.items())
    command = shlex.join([*QUICK_PROGRAM, "shell", "--editor", target.editor, "--program", target.shell])
    missing = (
        "ctxbox: this shell should run in ctxbox's sandbox, but ctxbox is no longer installed, so nothing was run. "
        f"The user can install it again, or take this file out of the settings of {target.editor}:"
    )
    return (
        f"#!/bin/sh\n# Written by `ctxbox install {target.editor} --shell`.\n{exports}"
        f'[ -x {shlex.quote(python)} ] && [ -r {shlex.quote(main)} ] && exec {command} "$@"\n'
        f'echo {shlex.quote(missing)} "$0" >&2\nexit {COULD_NOT_RUN}\n'
    )
