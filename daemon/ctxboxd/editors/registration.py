"""What ctxbox adds to an editor's settings, and the parts that editors build it from. No I/O."""

import re
import shlex
from typing import Any, NamedTuple

from ctxbox.paths import LOCATING_VARIABLES
from ctxboxd.editors.events import Json

NAME = "ctxbox"
HOOK_SECONDS = 10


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


class Site(NamedTuple):
    """Whose settings to change, and how they reach ctxbox."""

    editor: str
    # The project's folder, or None for the user's own settings.
    project: str | None
    env: dict[str, str]
    home: str
    # The first runs ctxbox, and the second does so with the quickest start.
    program: list[str]
    quick_program: list[str]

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
        return ["env", *settings, *self.quick_program] if settings else self.quick_program

    @property
    def handler(self) -> Json:
        command = shlex.join([*self.hook_program, "hook", self.editor])
        return {"type": "command", "command": command, "timeout": HOOK_SECONDS}

    @property
    def config_home(self) -> str:
        return self.env.get("XDG_CONFIG_HOME") or f"{self.home}/.config"


def grouped(handler: Json, events: str, matcher: str = "") -> Json:
    group = {"matcher": matcher, "hooks": [handler]} if matcher else {"hooks": [handler]}
    return dict.fromkeys(events.split(), group)


def is_our_hook(entry: Any) -> bool:
    command = entry.get("command") if isinstance(entry, dict) else None
    return isinstance(command, str) and bool(re.search(r"ctxbox\S* hook [\w-]+$", command))
