"""What ctxbox adds to an editor's settings, and the parts that editors build it from. No I/O."""

import os
import re
import shlex
import sys
from typing import Any, NamedTuple

import ctxbox
from ctxbox.paths import LOCATING_VARIABLES
from ctxboxd.editors.events import Json

NAME = "ctxbox"
HOOK_SECONDS = 10
_PACKAGE = os.path.dirname(ctxbox.__file__)
_IS_LAID_OUT_AS_USUAL = (
    "{}/lib/python{}.{}/site-packages/ctxbox".format(sys.prefix, *sys.version_info) == _PACKAGE
)
_LASTING = f"{sys.prefix}/share/ctxbox/__main__.py"
QUICK_PROGRAM = (
    sys.executable,
    "-I",
    "-S",
    _LASTING if _IS_LAID_OUT_AS_USUAL and os.path.exists(_LASTING) else f"{_PACKAGE}/__main__.py",
)
# What `--approve` covers. A fetch runs outside the sandbox and an undo discards work, so neither is here.
APPROVED_TOOLS = (
    "ctx_execute", "ctx_execute_file", "ctx_batch_execute", "run_python", "run_javascript",
    "ctx_read", "ctx_index", "ctx_search",
)  # fmt: skip
# Editors block a call when its hook fails in certain ways, as it would once ctxbox had been deleted.
_NEVER_FAILING = ("/bin/sh", "-c", '"$@" || :', "-")


class Allowed(NamedTuple):
    """Entries for one of an editor's lists or tables of what needs no prompt."""

    path: tuple[str, ...]
    entries: list[Any] | Json


class Registration(NamedTuple):
    """Our additions to one settings file."""

    file: str
    # The object that lists MCP servers, and our entry in it.
    server: tuple[str, Json] | None = None
    # Our entry for each event's list under "hooks".
    hooks: Json | None = None
    # Top-level keys that the file must have.
    required: Json | None = None
    # Or the whole content of a file that is ours alone.
    script: str | None = None
    allowed: tuple[Allowed, ...] = ()
    # Whether `script` is an approval.
    is_approval: bool = False


class Site(NamedTuple):
    """Whose settings to change, and how they reach ctxbox."""

    editor: str
    # The project's folder, or None for the user's own settings.
    project: str | None
    env: dict[str, str]
    home: str
    program: list[str]
    # The places in which our tools are approved, as `Editor.approval_place` gives them.
    approved_in: tuple[str, ...] = ()

    @property
    def located(self) -> dict[str, str]:
        """Editors pass on only some variables, and a daemon in another folder would have other rules."""
        return {name: self.env[name] for name in LOCATING_VARIABLES if self.env.get(name)}

    @property
    def server(self) -> Json:
        server: Json = {"command": self.program[0], "args": [*self.program[1:], "mcp"]}
        return server | {"env": self.located} if self.located else server

    @property
    def hook_program(self) -> list[str]:
        settings = [f"{name}={value}" for name, value in self.located.items()]
        return [*(["env", *settings] if settings else []), *QUICK_PROGRAM]

    @property
    def handler(self) -> Json:
        command = shlex.join([*_NEVER_FAILING, *self.hook_program, "hook", self.editor])
        return {"type": "command", "command": command, "timeout": HOOK_SECONDS}


def config_home(env: dict[str, str], home: str) -> str:
    return env.get("XDG_CONFIG_HOME") or f"{home}/.config"


def grouped(handler: Json, events: str, matcher: str = "") -> Json:
    group = {"matcher": matcher, "hooks": [handler]} if matcher else {"hooks": [handler]}
    return dict.fromkeys(events.split(), group)


def is_our_hook(entry: Any) -> bool:
    command = entry.get("command") if isinstance(entry, dict) else None
    return isinstance(command, str) and bool(re.search(r"ctxbox\S* hook [\w-]+$", command))
