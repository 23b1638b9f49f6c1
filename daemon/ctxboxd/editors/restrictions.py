"""What an editor's own deny and ask rules forbid, in the terms of ctxbox's rules, so that they hold for our tools."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from ctxboxd.editors.events import Json, first_text
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import read_text_or_empty

Effect = Literal["deny", "ask"]
SCRIPT_TOOLS = ("ctx_execute", "ctx_execute_file", "ctx_batch_execute", "run_python", "run_javascript")
READING_TOOLS = ("ctx_read", "ctx_index", "ctx_search")


class Restriction(NamedTuple):
    """One of an editor's rules. Its patterns and exceptions are arguments of a ctxbox rule for `tool`."""

    effect: Effect
    tool: Literal["Bash", "Read", "Edit", "WebFetch"]
    # Where the user can find the rule.
    source: str
    patterns: tuple[str, ...]
    exceptions: tuple[str, ...] = ()


class OurCall(NamedTuple):
    """A call of one of ctxbox's tools."""

    tool: str
    arguments: Json
    # The calling agent's rules in the editor's own form, if its hook event had them.
    permissions: Any = None

    @property
    def path(self) -> str:
        """The file or folder that the call may read."""
        return first_text(self.arguments, "path", *(["id"] if self.tool == "ctx_read" else []))

    @property
    def scripts(self) -> list[str]:
        commands = self.arguments.get("commands")
        items = [self.arguments, *(commands if isinstance(commands, list) else [commands])]
        return [
            text for item in items if (text := item if isinstance(item, str) else first_text(item, "code", "command"))
        ]


def refusal(effect: str, subject: str, source: str) -> Refusal:
    """Returns the refusal for a rule that is judged from the call's own arguments."""
    if effect == "deny":
        return Refusal(f"Refused: `{subject[:200]}` is denied by {source}.")
    advice = "ctxbox can't ask them, so use the editor's own tool, which can."
    return Refusal(f"Refused: `{subject[:200]}` needs the user's approval under {source}. {advice}")


def with_arguments(prefixes: Iterable[str]) -> tuple[str, ...]:
    """Returns the patterns for the commands that begin with any of these words. An empty prefix is every command."""
    return tuple(f"{prefix.removesuffix(':*').strip()} *".lstrip() for prefix in prefixes)


def path_pattern(path: str) -> str:
    """Returns the pattern for a path in which, as in a shell, one leading slash means the root."""
    return f"/{path}" if path.startswith("/") else path


def denial(text: str, source: str) -> Iterator[Restriction]:
    """Yields the meaning of one of Copilot's or Cursor's deny rules, such as `shell(git push)` or `Write(*.key)`."""
    name, _, argument = text.strip().removesuffix(")").partition("(")
    match name.lower():
        case "shell":
            yield Restriction(
                "deny", "Bash", source, with_arguments([argument.removesuffix(":*").replace(":", " ", 1), argument])
            )
        case "read":
            yield Restriction("deny", "Read", source, (path_pattern(argument or "*"),))
        case "write":
            yield Restriction("deny", "Edit", source, (path_pattern(argument or "*"),))
        case "url" | "webfetch":
            host = re.split(r"[/:]", argument.split("://", 1)[-1])[0]
            yield Restriction("deny", "WebFetch", source, (f"domain:{host or '*'}",))


def ignored_files(file: str, call: OurCall) -> Iterator[Restriction]:
    """Yields the rules of a file such as .cursorignore, which keeps the editor's readers out but not its shell."""
    if call.tool in READING_TOOLS:
        lines = (line.strip() for line in read_text_or_empty(file).splitlines())
        if patterns := tuple(line for line in lines if line and not line.startswith("#")):
            yield Restriction("deny", "Read", file, patterns)
