"""Checks the rules before the daemon itself reads a file for a caller."""

import os
from typing import BinaryIO, NamedTuple

from ctxbox.saved import path_of
from ctxboxd.policy.decide import Decision, Policy
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import open_regular
from ctxboxd.support.text import fold_case


class ReadGate(NamedTuple):
    """Decides which files the daemon may read for one caller, and opens them. Call it from a thread."""

    policy: Policy
    # The real paths that no job may read: credentials, ctxbox's own data, and the targets of denied links.
    closed: tuple[str, ...]

    def closes(self, real: str) -> bool:
        """Returns whether a real path is in /proc, or at or below one of the `closed` paths."""
        comparable = fold_case if self.policy.ignores_case else str
        prefixes = (*(f"{comparable(path)}/" for path in self.closed), "/proc/")
        return f"{comparable(real)}/".startswith(prefixes)

    def decide(self, path: str, real: str) -> Decision:
        """Judges a read of `path`, which is `real` once its links are resolved."""
        decision = self.policy.decide_path("Read", path, real)
        if decision.effect == "allow" and self.closes(real):
            reason = "it is closed to scripts: a credential, a denied path or ctxbox's own data"
            return Decision("deny", path, reason=reason)
        return decision

    def open(self, path: str) -> BinaryIO:
        """Opens a regular file for reading, or raises Refusal."""
        self.decide(path, os.path.realpath(path)).enforce()
        try:
            file = open_regular(path)
        except OSError as error:
            raise Refusal(f"Can't read {path}: {error.strerror}. Check the path.") from None
        try:
            # A running script could have swapped a link in since the first check.
            self.decide(path, path_of(file.fileno())).enforce()
        except Refusal:
            file.close()
            raise
        return file
