"""Describes the client that sent a request."""

import os
import pwd
from typing import Literal

from msgspec import Struct

from ctxboxd.editors.all_editors import EDITORS


class Caller(Struct, kw_only=True):
    """A client's directory and environment. Every request brings its own, and the daemon's never reach a job."""

    cwd: str
    env: dict[str, str] = {}
    # The folders that an MCP client has open.
    roots: list[str] = []
    # The pid of the process that started the client: it ties an editor's hooks to its MCP server.
    parent: int = 0
    # Whether replies should suggest calls of tools, or commands to type.
    reader: Literal["tool", "command"] = "tool"

    def __post_init__(self) -> None:
        if not self.cwd.startswith("/") or "\0" in self.cwd:
            raise ValueError("`cwd` must be an absolute path")
        if "\0" in "".join([*self.env, *self.env.values(), *self.roots]):
            raise ValueError("`env` and `roots` can't hold a NUL character")

    @property
    def home(self) -> str:
        home = self.env.get("HOME", "")
        if not home.startswith("/"):
            return pwd.getpwuid(os.getuid()).pw_dir
        return home.rstrip("/") or "/"

    @property
    def search_path(self) -> str:
        return self.env.get("PATH", os.defpath)

    @property
    def named_project(self) -> str | None:
        """The project's folder, where the editor names it in a variable."""
        variables = (editor.project_variable for editor in EDITORS.values() if editor.project_variable)
        return next(filter(None, map(self.env.get, variables)), None)
