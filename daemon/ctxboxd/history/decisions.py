"""What an undo is asked to take back, and what it can decide about a path."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ctxboxd.history.steps import Change, Step, StepChanges
from ctxboxd.support.safe_path import FileState


class Target(NamedTuple):
    """A step to take back."""

    step: Step
    stored: StepChanges
    # The paths to take back, or None for all. Those that belong with them are taken back too.
    chosen: Collection[str] | None = None
    # Whether the caller named those paths.
    is_named: bool = False
    # What an earlier undo of this step wrote. A file that is still so isn't merged a second time.
    written_by_undo: Sequence[Change] = ()

    @property
    def chosen_changes(self) -> list[Change]:
        return [each for each in self.stored.changes if self.chosen is None or each.path in self.chosen]


class Decision(NamedTuple):
    change: Change
    wanted: FileState | None
    # Where the wanted file is now, if it was only moved and has no copy.
    source: str = ""
    is_merged: bool = False


class Obstacle(NamedTuple):
    """Why a path is left as it is."""

    reason: str
    # Whether it should be gone in a moment, so that a bare undo tries again and doesn't go further back.
    is_passing: bool = False
    # Whether it is a later change, which a later step may have made.
    is_conflict: bool = False


CHANGED_SINCE = Obstacle("changed since (`force` overrides)", is_conflict=True)
