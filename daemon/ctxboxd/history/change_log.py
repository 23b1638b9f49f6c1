"""What one run wrote, as it is kept in that run's `changes` folder.

`before.jsonl` lists each path as it was before its first write. At the end, `changes.json` takes its place,
with the paths that really differ. A file's earlier content lies beside them, named after its number.
"""

import fcntl
import json
import os
import re
import stat
from contextlib import suppress
from typing import NamedTuple

from ctxboxd.history.backups import (
    Backups,
    FindRebuildable,
    copy_file,
    is_intact,
)
from ctxboxd.history.concurrent_edits import ConcurrentEdits
from ctxboxd.support.safe_path import FileState, SafePath, checksum, is_same, is_summed, state_of

FORMAT = 1
UNFINISHED, FINISHED = "before.jsonl", "changes.json"
# A ref, HEAD or an index. It captures the folder of the repository, submodule or worktree that has it.
GIT_STATE = re.compile(r"(.*\.git(?:/modules/.+?)?(?:/worktrees/[^/]+)?)/(?:index|HEAD|packed-refs|refs/.+)")


class Change(NamedTuple):
    """One path, before and after a run."""

    path: str
    before: FileState | None
    after: FileState | None
    # Names the file that holds the earlier content, if that was kept.
    number: int
    # False if someone else changed the file while the run went on, or if the run's end wasn't recorded.
    is_certain: bool = True


class ChangeLog:
    """Is told of each write before it happens. It never fails the write: what can't be kept just can't be undone."""

    def __init__(self, folder: str, root: str, most_bytes: int, find_rebuildable: FindRebuildable) -> None:
        self.folder, self._root = folder, root
        self._earlier = Backups(folder, most_bytes, find_rebuildable)
        self._before: dict[str, tuple[FileState | None, int]] = {}
        self.authorship = ConcurrentEdits()
        self._other_names: dict[int, list[str]] = {}
        self._unwritten: list[tuple[str, FileState | None]] = []
        self._journal: int | None = None

    def creating(self, path: str) -> None:
        """For a call that fails if the path exists."""
        self._note(path, needs_absent=True)

    def writing(self, path: str, may_create: bool = False) -> None:
        if now := self._note(path, needs_present=not may_create):
            for other in self._other_names.pop(now.inode, ()):
                self._note(other, needs_present=True)
            with suppress(OSError):
                self._earlier.unlink_from(now.inode)

    def linking(self, path: str, inode: int, is_seen: bool) -> None:
        """The file gets a second name. `is_seen` says whether writes under that one will be noted."""
        if is_seen:
            self._other_names.setdefault(inode, []).append(path)
        else:
            self.writing(path)

    def restoring(self, path: str, is_going: bool) -> None:
        """For an undo, which may do anything to the path."""
        self._note(path, is_going=is_going)
        self.arriving(path)

    def arriving(self, path: str) -> None:
        """For a path that is about to get a file. It isn't looked at, so it must be absent or noted already."""
        self.add(path, None)
        self.authorship.changing(path, None)

    def replacing(self, path: str, by: FileState | None, is_going: bool = True) -> None:
        """For a removal or a rename. Unless `is_going`, the present file may go on under another name."""
        now = self._note(path, needs_present=by is None, is_going=is_going)
        if now or by:
            self.authorship.replacing(path, now, by)

    def _note(
        self, path: str, needs_absent: bool = False, needs_present: bool = False, is_going: bool = False
    ) -> FileState | None:
        """Gives what is at the path now."""
        try:
            with SafePath(path) as place:
                now = place.state()
                if needs_absent if now else needs_present:
                    return None
                self.authorship.changing(path, now)
                if path not in self._before:
                    number = self.add(path, now)
                    if now and stat.S_ISREG(now.mode):
                        self.flush()
                        with suppress(OSError):
                            self._earlier.keep(number, path, place, now, is_going)
                return now
        except OSError:
            return None  # Its folder is missing or closed, so the call will fail too.

    def add(self, path: str, before: FileState | None) -> int:
        """Notes a path without looking at it, unless it is known already. Gives its number."""
        if path not in self._before:
            self._unwritten.append((path, before))
            self._before[path] = before, len(self._before)
        return self._before[path][1]

    def is_kept(self, path: str) -> bool:
        before, number = self._before.get(path, (None, 0))
        return not before or not stat.S_ISREG(before.mode) or is_intact(f"{self.folder}/{number}", before)

    def flush(self) -> None:
        """Puts what has been noted on the disk, where it outlives this process."""
        with suppress(OSError):
            if self._unwritten and self._journal is None:
                os.mkdir(self.folder, 0o700)
                self._journal = os.open(f"{self.folder}/{UNFINISHED}", os.O_WRONLY | os.O_CREAT, 0o600)
                fcntl.flock(self._journal, fcntl.LOCK_EX)  # Readers wait for the end.
                os.write(self._journal, json.dumps({"format": FORMAT, "root": self._root}).encode())
            if self._unwritten and self._journal is not None:
                rows, self._unwritten = self._unwritten, []
                os.write(self._journal, f"\n{json.dumps(rows)}".encode())

    def finish(self, is_exact: bool = True) -> None:
        """`is_exact` is False where files were only compared, so that the writer is unknown."""
        self.flush()
        if self._journal is None:
            return
        changes = []
        for path, (before, number) in self._before.items():
            if change := settled(self.folder, path, before, number):
                is_jobs = self.authorship.is_jobs(path, change.after)
                changes.append(change if is_jobs else change._replace(is_certain=False))
            elif before:
                self._earlier.drop(number)
        with suppress(OSError):
            save(self.folder, self._root, changes, is_exact)
        os.close(self._journal)


def settled(folder: str, path: str, before: FileState | None, number: int) -> Change | None:
    """Compares a path with what it was. None means that it is the same again."""
    try:
        after = state_of(path, with_checksum=True)
    except OSError:
        return Change(
            path, before, FileState(before.mode if before else stat.S_IFREG), number, is_certain=False
        )
    if before and is_summed(path, before) and is_intact(f"{folder}/{number}", before):
        with suppress(OSError), open(f"{folder}/{number}", "rb") as kept:
            before = before._replace(detail=checksum(kept))
    return None if is_same(before, after) else Change(path, before, after, number)


def save(folder: str, root: str, changes: list[Change], is_exact: bool) -> None:
    states = [
        (change, found)
        for change in changes
        if ".git" in change.path and (found := GIT_STATE.fullmatch(change.path))
    ]
    heads = {
        path: state_of(path, True)
        for git_dir in {found[1] for _, found in states}
        for path in _head_files(git_dir)
    }
    for change, _ in states:
        # git rewrites an index even to refresh it, so only its entries can tell whether it has changed since.
        if change.after and change.path.endswith("/index"):
            with suppress(OSError), SafePath(change.path) as place, place.open() as index:
                copy_file(index, f"{folder}/{change.number}.after", 0)
    summary = {"format": FORMAT, "root": root, "isExact": is_exact, "changes": changes, "heads": heads}
    with open(f"{folder}/{FINISHED}.tmp", "w") as file:
        file.write(json.dumps(summary))
    os.rename(f"{folder}/{FINISHED}.tmp", f"{folder}/{FINISHED}")
    os.unlink(f"{folder}/{UNFINISHED}")


def _head_files(git_dir: str) -> list[str]:
    """The files that say which commit is checked out. If they move on, the run's refs and index are out of date."""
    with suppress(OSError), SafePath(f"{git_dir}/HEAD") as place, place.open() as head:
        branch = re.fullmatch(r"ref: (refs/[^\0]+)\n", os.fsdecode(head.read(4096)))
        common = re.sub(r"/worktrees/[^/]+$", "", git_dir)
        return [f"{git_dir}/HEAD", *([f"{common}/{branch[1]}"] if branch and ".." not in branch[1] else [])]
    return []
