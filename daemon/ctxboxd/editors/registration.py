"""What ctxbox adds to an editor's settings, and the parts that each editor's module builds that from."""

import os
import re
import shlex
import sys
from typing import Any, NamedTuple

import ctxbox
from ctxbox.paths import LOCATING_VARIABLES
from ctxboxd.editors.events import Json, value_at

SERVER_NAME = "ctxbox"
# With this flag the server lists its tools in the way that suits the editor.
EDITOR_FLAG = "--editor"
HOOK_SECONDS = 10
# The tools that `--approve` covers. A fetch runs outside the sandbox and an undo discards work, so both are left out.
APPROVED_TOOLS = (
    "ctx_execute", "ctx_execute_file", "ctx_batch_execute", "run_python", "run_javascript",
    "ctx_read", "ctx_index", "ctx_search",
)  # fmt: skip
# Editors block a call when its hook fails in certain ways, as it would once ctxbox had been deleted.
_IGNORE_FAILURE = ("/bin/sh", "-c", '"$@" || :', "-")


def _client_script() -> str:
    """Returns the client's __main__.py. The copy in share/ is better, as its path has no Python version in it."""
    package = os.path.dirname(ctxbox.__file__)
    usual = f"{sys.prefix}/lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages/ctxbox"
    shared = f"{sys.prefix}/share/ctxbox/__main__.py"
    return shared if package == usual and os.path.exists(shared) else f"{package}/__main__.py"


# The command that starts the client quickest, since it skips site-packages' start-up code.
QUICK_PROGRAM = (sys.executable, "-I", "-S", _client_script())


class AllowEntries(NamedTuple):
    """Entries for one of an editor's lists or tables of what needs no prompt."""

    path: tuple[str, ...]
    entries: list[Any] | Json


class ShellSetting(NamedTuple):
    """Where an editor's settings name its shell, and the path of our stand-in."""

    key: tuple[str, ...]
    stand_in: str


class Registration(NamedTuple):
    """ctxbox's additions to one settings file."""

    file: str
    # Our entry among the MCP servers, and the top-level key that lists those.
    server: Json | None = None
    section: str = "mcpServers"
    # What releases without EDITOR_FLAG put in that entry to have every tool loaded. Installing again removes it.
    former_server: Json = {}
    # For each event, the entry for its list under "hooks".
    hooks: Json | None = None
    # Top-level keys that the file must have.
    required: Json | None = None
    allowed: tuple[AllowEntries, ...] = ()
    shell: ShellSetting | None = None
    # In place of all the above: the whole content of a file that is ctxbox's alone, and whether it approves our tools.
    script: str | None = None
    is_approval: bool = False
    # Whether `--shell` adds it. Such a script is a program.
    is_for_shell: bool = False

    @property
    def receipt_name(self) -> str:
        """What `--shell` adds to a file can be removed by itself, so it has a receipt of its own."""
        return f"{self.file} --shell" if self.is_for_shell else self.file


class InstallTarget(NamedTuple):
    """Whose settings to change, and how they will start ctxbox."""

    editor: str
    # The project's folder, or None for the user's own settings.
    project: str | None
    env: dict[str, str]
    home: str
    # The command that runs `ctxbox`.
    program: list[str]
    # The projects in which ctxbox's tools are approved. "" stands for every project.
    approved_in: tuple[str, ...] = ()
    # For `--shell`, the path of the shell that the editor would otherwise use.
    shell: str = ""

    @property
    def locating_env(self) -> dict[str, str]:
        """The variables that move ctxbox's folders. An editor may drop them, and reach a daemon with other rules."""
        return {name: self.env[name] for name in LOCATING_VARIABLES if self.env.get(name)}

    @property
    def server_command(self) -> list[str]:
        return [*self.program, "mcp", EDITOR_FLAG, self.editor]

    @property
    def server(self) -> Json:
        """The usual form of an MCP server's entry."""
        server: Json = {"command": self.server_command[0], "args": self.server_command[1:]}
        return server | {"env": self.locating_env} if self.locating_env else server

    @property
    def hook_program(self) -> list[str]:
        """The command that runs `ctxbox` for a hook."""
        if assignments := [f"{name}={value}" for name, value in self.locating_env.items()]:
            return ["env", *assignments, *QUICK_PROGRAM]
        return list(QUICK_PROGRAM)

    @property
    def handler(self) -> Json:
        """The usual form of a hook's entry."""
        command = shlex.join([*_IGNORE_FAILURE, *self.hook_program, "hook", self.editor])
        return {"type": "command", "command": command, "timeout": HOOK_SECONDS}

    def hook_groups(self, *events: str, matcher: str = "", **overrides: object) -> Json:
        """Returns an entry for each event in Claude Code's form, where handlers are grouped under a tool matcher."""
        group = {"hooks": [self.handler | overrides]}
        return dict.fromkeys(events, {"matcher": matcher, **group} if matcher else group)


def is_our_hook(entry: Any) -> bool:
    """Returns whether any release of ctxbox installed this handler."""
    command = value_at(entry, "command")
    return isinstance(command, str) and bool(re.search(r"ctxbox\S* hook [\w-]+$", command))
