"""The lines that ctxbox adds to a reply in its own voice."""

from typing import Literal, NamedTuple


class Note(NamedTuple):
    """One such line. A reply, and a stored run, show it as "kind: text"."""

    kind: Literal["note", "warning", "sandbox", "stopped", "held back", "changed"]
    text: str
    # Whether the command line puts it on standard error after a success, so that it doesn't spoil a pipe.
    is_aside: bool = False

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"
