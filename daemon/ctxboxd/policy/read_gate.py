"""Checks the rules before the daemon itself reads a file for a caller."""

import os
import shlex
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

from ctxbox.saved import path_of
from ctxboxd.policy.decide import Decision, Policy
from ctxboxd.policy.home_view import HomeView
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import as_prefixes, open_regular, within_any
from ctxboxd.support.text import fold_case, printable


class ReadGate(NamedTuple):
    """Decides which files the daemon may read for one caller, and opens them. Call it from a thread."""

    policy: Policy
    # The real paths that no job may read: credentials, ctxbox's own data, and the targets of denied links.
    closed: tuple[str, ...]
    home: HomeView = HomeView()
    # The parts of ctxbox's data that the project's jobs can read.
    own: tuple[str, ...] = ()

    def closes(self, real: str) -> bool:
        """Returns whether a real path is closed, whatever the rules say of it."""
        return self._is_hidden(real) or self.is_in_closed_home(real)

    def is_in_closed_home(self, real: str) -> bool:
        return self._is_below(real, self.home.closed) and not self._is_below(real, (*self.home.shown, *self.own))

    def showing(self, paths: Iterable[str]) -> "ReadGate":
        """Returns the gate with these real paths in view. What is hidden or denied inside them stays so."""
        return self._replace(home=self.home._replace(shown=(*self.home.shown, *paths)))

    def _is_hidden(self, real: str) -> bool:
        return self._is_below(real, (*self.closed, "/proc")) and not within_any(real, self.own)

    def _is_below(self, real: str, folders: tuple[str, ...]) -> bool:
        comparable = fold_case if self.policy.ignores_case else str
        return f"{comparable(real)}/".startswith(as_prefixes(map(comparable, folders)))

    def decide(self, path: str, real: str) -> Decision:
        """Judges a read of `path`, which is `real` once its links are resolved."""
        decision = self.policy.decide_path("Read", path, real)
        if decision.effect == "allow" and self._is_hidden(real):
            reason = "it is closed to scripts: a credential, a denied path or ctxbox's own data"
            return Decision("deny", path, reason=reason)
        if decision.effect == "allow" and self.is_in_closed_home(real):
            reason = f"it is closed to scripts. The user can run `ctxbox allow read {shlex.quote(printable(real))}`"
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
