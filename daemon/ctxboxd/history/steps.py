"""A step is a run, or a call of one of an editor's own tools, that changed files. Call these from a thread.

A step lies in the `changes` folder of its run. `changes.json` has the step, and each path before and after.
`step.json` repeats the step alone, so that choosing among steps reads little. The content is in the project's store.
"""

import json
import os
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ctxboxd.history.backups import NoCopy
from ctxboxd.history.change_log import FINISHED
from ctxboxd.history.file_kinds import FileKind
from ctxboxd.history.versions import is_folder
from ctxboxd.project import former_paths
from ctxboxd.runs.record import CHANGES_FOLDER
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import is_within, read_small, write_atomically
from ctxboxd.support.safe_path import FileState
from ctxboxd.support.text import printable

FORMAT = 2
_HEADER = "step.json"
_MAX_FILE_BYTES = 1 << 30
HIDDEN_NAME = "a hidden file"


class Change(NamedTuple):
    """One path, before and after a step."""

    path: str
    before: FileState | None
    after: FileState | None
    kind: FileKind = "project"
    # Whether a rule closes it to scripts. It can be restored, but neither its name nor its content is shown.
    is_hidden: bool = False
    # Why `before` got no copy, if that is known.
    no_copy: NoCopy = ""
    # "shared" if someone else wrote it during the step too, and "unseen" if how the step left it wasn't recorded.
    # "moved in" if the file came from a place that the history doesn't cover, and so may be its only copy.
    doubt: Literal["", "shared", "unseen", "moved in"] = ""

    @property
    def concerns_a_file(self) -> bool:
        """Folders count only through their files, unless those are unknown."""
        before, after = self.before, self.after
        return (
            bool((after and not is_folder(after)) or (before and not is_folder(before))) or self.no_copy == "too many"
        )

    @property
    def verb(self) -> Literal["added", "modified", "deleted"]:
        if self.no_copy == "too many" or not self.after or is_folder(self.after):
            return "deleted"
        return "modified" if self.before and not is_folder(self.before) else "added"

    def name(self, root: str) -> str:
        """Returns the path as a reply shows it."""
        if self.is_hidden:
            return HIDDEN_NAME
        return printable(self.path.removeprefix(f"{root}/")).replace("\n", "?")


class Step(NamedTuple):
    # The folder of its run, and the checkout that it changed.
    folder: str
    root: str
    started: float
    # The time of its last change. Steps are taken back in this order, which can differ from that of their numbers.
    ended: float
    # The editor's session, if one of the editor's own tools made it.
    session: str = ""
    # Whether it has a line of changes. A bare undo passes over a step that has none.
    is_reported: bool = False
    # False if its changes are known only by their time, so that some may be the user's.
    is_exact: bool = True
    # True if they may well all be the user's. Such a step is taken back only when it is named.
    is_doubtful: bool = False
    # Says what may be missing from its changes.
    gap: str = ""
    # For an undo: the numbers of the steps that it took back, and the paths of theirs that it didn't.
    undoes: tuple[int, ...] = ()
    rest: tuple[str, ...] = ()
    # An undo is stored before it writes anything, and this is set afterwards.
    is_finished: bool = True

    @property
    def number(self) -> int:
        return int(os.path.basename(self.folder))

    @property
    def id(self) -> str:
        return f"run:{self.number}"


class StepChanges(NamedTuple):
    changes: list[Change]
    # HEAD and its branch as the step left them, in each repository whose refs or index it changed.
    heads: dict[str, FileState | None]


def save_step(step: Step, changes: StepChanges) -> None:
    """Paths are stored relative to the checkout, so that they still hold after it has been renamed."""
    folder, prefix = f"{step.folder}/{CHANGES_FOLDER}", f"{step.root}/"
    rows = [(path.removeprefix(prefix), *rest) for path, *rest in changes.changes]
    heads = {path.removeprefix(prefix): state for path, state in changes.heads.items()}
    fields = step._replace(rest=tuple(path.removeprefix(prefix) for path in step.rest))._asdict()
    del fields["folder"]
    header = {"format": FORMAT, "step": fields}
    os.makedirs(folder, mode=0o700, exist_ok=True)
    write_atomically(f"{folder}/{FINISHED}", json.dumps(header | {"changes": rows, "heads": heads}).encode())
    write_atomically(f"{folder}/{_HEADER}", json.dumps(header).encode())


def read_json(path: str) -> dict[str, Any] | None:
    """Returns one of a step's files, or None if it is missing or damaged. Refuses one in a newer format."""
    try:
        stored = json.loads(read_small(path, _MAX_FILE_BYTES) or b"")
        is_newer = stored["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        return None  # A power cut or a full disk can leave the file empty.
    if is_newer:
        raise Refusal("This run's changes were kept by a newer ctxbox. Upgrade to read or undo them.")
    return dict(stored)


def state_from(fields: Sequence[Any] | None) -> FileState | None:
    return FileState(*fields) if fields else None


def change_from(fields: Sequence[Any]) -> Change:
    path, before, after, *rest = fields
    return Change(path, state_from(before), state_from(after), *rest)


class StepReader:
    """Reads one project's steps, with their paths as they are after any rename of the project."""

    def __init__(self, data: str, project: str) -> None:
        self._project, self._former_paths = project, former_paths(data)

    def moved(self, path: str) -> str:
        for former in self._former_paths:
            if is_within(path, former) and not is_within(path, self._project):
                return self._project + path.removeprefix(former)
        return path

    def step(self, run_folder: str) -> Step | None:
        """Returns None if the run has no step, or if its step has still to be imported or is damaged."""
        folder = f"{run_folder}/{CHANGES_FOLDER}"
        stored = read_json(f"{folder}/{_HEADER}") or read_json(f"{folder}/{FINISHED}")
        if stored is None or stored["format"] != FORMAT:
            return None
        step = Step(run_folder, **stored["step"])
        step = step._replace(root=self.moved(step.root))
        return step._replace(undoes=tuple(step.undoes), rest=tuple(self._absolute(step, path) for path in step.rest))

    def changes(self, step: Step) -> StepChanges:
        stored = read_json(f"{step.folder}/{CHANGES_FOLDER}/{FINISHED}")
        if stored is None or stored["format"] != FORMAT or not step.root:
            raise Refusal(
                f"The record of what {step.id} changed is damaged, so it can't be shown or undone. "
                "To undo another step, name it: see `ctxbox log`."
            )
        changes = [change_from((self._absolute(step, path), *rest)) for path, *rest in stored["changes"]]
        heads = {self._absolute(step, path): state_from(state) for path, state in stored["heads"].items()}
        return StepChanges(changes, heads)

    def _absolute(self, step: Step, path: str) -> str:
        return self.moved(path) if path.startswith("/") else f"{step.root}/{path}"
