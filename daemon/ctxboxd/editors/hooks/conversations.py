"""What the hook remembers of each of the editors' sessions. It is lost with the daemon, at little cost."""

import threading
from dataclasses import dataclass, field

from ctxboxd.editors.events import Event

_MOST_SESSIONS, _MOST_FACTS = 200, 1000


@dataclass
class Conversation:
    # Hashes of what it has been told.
    said: set[int] = field(default_factory=set)
    # The keys of the commands that failed when they last ran.
    failing: set[str] = field(default_factory=set)
    # The mark of its last compaction, or None before the first look.
    compaction: str | None = None
    is_owed_recap: bool = False
    # For each kind of event, which installed hook brought it first.
    hooks: dict[str, str] = field(default_factory=dict)

    def is_first_time(self, *facts: object) -> bool:
        if len(self.said) > _MOST_FACTS:
            self.said = set()
        is_new = hash(facts) not in self.said
        self.said.add(hash(facts))
        return is_new

    def note_compaction(self, mark: str) -> None:
        self.is_owed_recap |= self.compaction is not None and mark not in ("", self.compaction)
        self.compaction = mark or self.compaction or ""


class Conversations:
    def __init__(self) -> None:
        self._known: dict[tuple[str, str], Conversation] = {}
        self._lock = threading.Lock()

    def of(self, editor: str, event: Event) -> Conversation:
        with self._lock:
            found = self._known.pop((editor, event.session), None) or Conversation()
            self._known[editor, event.session] = found
            if len(self._known) > _MOST_SESSIONS:
                del self._known[next(iter(self._known))]
        return found
