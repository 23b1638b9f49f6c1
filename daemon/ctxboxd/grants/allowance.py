"""One thing that the user can open to a project's jobs, and the command that does so. No I/O."""

import shlex
from typing import Literal, NamedTuple

Kind = Literal["host", "read", "write", "socket", "env", "device", "command", "loopback"]
# The field of the `sandbox` settings that each kind adds to. "loopback" has none, so no file can set it.
SETTING_OF: dict[Kind, str] = {
    "host": "allow_hosts",
    "read": "read",
    "write": "write",
    "socket": "sockets",
    "env": "env",
    "device": "devices",
    "command": "outside",
}
_ACTIONS: dict[Kind, str] = {
    "host": "connect to {}",
    "read": "read {}",
    "write": "write {}",
    "socket": "connect to the socket {}",
    "env": "read the variable {}",
    "device": "use the {}",
    "command": "run {} outside the sandbox",
    "loopback": "start servers, and connect to any port of this machine",
}


class Allowance(NamedTuple):
    kind: Kind
    # A path is real and absolute. One that is to be made as a folder ends in a slash. "loopback" has no value.
    value: str = ""

    @property
    def arguments(self) -> tuple[str, ...]:
        """The arguments of the `ctxbox` command that allows it."""
        return ("allow", self.kind, self.value) if self.value else ("allow", self.kind)

    @property
    def action(self) -> str:
        """Completes "scripts may …". The value is quoted, as a script may have chosen it."""
        return _ACTIONS[self.kind].format("GPU" if self.kind == "device" else quoted(self.value))


LOOPBACK = Allowance("loopback")


def quoted(text: str) -> str:
    """Returns the text in quotes and on one line, with each character that could mislead a reader as an escape."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(each if each.isprintable() else ascii(each)[1:-1] for each in escaped) + '"'


def command_line(arguments: tuple[str, ...]) -> str:
    return shlex.join(("ctxbox", *arguments))
