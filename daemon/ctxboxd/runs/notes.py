"""The lines that ctxbox adds to a reply in its own voice."""

from typing import Literal, NamedTuple


class Note(NamedTuple):
    """A line that ctxbox adds to a reply. It is shown and stored as "kind: text", or as bare text if it is "plain"."""

    kind: Literal["plain", "note", "warning", "sandbox", "stopped", "held back", "changed"]
    text: str
    # Whether the command line puts it on standard error after a success, so that it doesn't spoil a pipe.
    is_aside: bool = False
    # Set where two hints can say the same thing. A reply has only the first hint on each topic.
    topic: Literal["hidden path"] | None = None

    def __str__(self) -> str:
        return self.text if self.kind == "plain" else f"{self.kind}: {self.text}"
