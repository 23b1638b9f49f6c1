"""Numbers, finds and retires the kept runs of every project. Call these from a thread."""

import glob
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from ctxboxd.config.schema import Limits
from ctxboxd.runs.capture import Capture
from ctxboxd.runs.record import START, Marks, Record, StoredRun, load, save
from ctxboxd.support.clock import WaryClock
from ctxboxd.support.errors import NoSuchName, Refusal
from ctxboxd.support.files import read_text_or_empty, write_atomically
from ctxboxd.support.masking import mask
from ctxboxd.support.safe_path import remove_tree

_MOST_FOLLOWED = 1000
_CLOCK_SLACK, _MOST_LOOKED_BACK, _SCRIPT_START = 600, 300, 4000
# What a run's folder takes on disk, beside its files.
_OVERHEAD = 4 << 10
_RUN_ID = re.compile(r"(?:run:)?(\d{1,15})")


def run_number(text: str) -> int | None:
    return int(match[1]) if (match := _RUN_ID.fullmatch(text.strip())) else None


def _numbers(runs: str) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(runs) if name.isdecimal())
    except (FileNotFoundError, NotADirectoryError):
        return []


def _is_newer(folder: str) -> bool:
    try:
        load(folder)
    except Refusal:
        return True
    except OSError:
        pass
    return False


def last_run_of_same_script(kept: StoredRun) -> StoredRun | None:
    """It looks among the few hundred runs before, and only for one that ran to its end."""
    runs, record = os.path.dirname(kept.folder), kept.record
    earlier = [number for number in _numbers(runs) if number < record.number] if record.script_key else []
    for number in reversed(earlier[-_MOST_LOOKED_BACK:]):
        with suppress(Refusal, OSError):
            other = load(f"{runs}/{number}")
            if other and other.script_key == record.script_key and other.state in ("exited", "captured"):
                return StoredRun(f"{runs}/{number}", other)
    return None


class _OnDisk(NamedTuple):
    ended: float
    number: int
    data: str
    size: int


def _blocks_in(folder: str) -> int:
    with os.scandir(folder) as entries:
        return sum(
            _blocks_in(entry.path) if entry.is_dir(follow_symlinks=False) else entry.stat().st_blocks
            for entry in entries
        )


def _on_disk(data: str) -> list[_OnDisk]:
    """Whatever the clock said, no run is from the future, or older than the one before it."""
    runs, following = [], time.time()
    future = following + _CLOCK_SLACK
    for number in reversed(_numbers(f"{data}/runs")):
        with suppress(OSError):
            folder = os.stat(path := f"{data}/runs/{number}")
            blocks = folder.st_blocks + _blocks_in(path)
            following = following if folder.st_mtime > future else folder.st_mtime
            runs.append(_OnDisk(following, number, data, blocks * 512))
    return list(accumulate(reversed(runs), lambda last, run: run._replace(ended=max(last.ended, run.ended))))


class RunStore:
    """The kept runs of all projects. In its methods, `data` is one project's folder among ctxbox's data."""

    def __init__(self, projects_dir: str) -> None:
        self._projects_dir = projects_dir
        self._last: dict[str, int] = {}
        self._lock = threading.Lock()
        self.clock = WaryClock()
        # Set when enough has been written since the last pruning to make another worthwhile.
        self.has_grown = threading.Event()
        self._written = 0
        # The runs of this daemon that haven't ended, by folder.
        self._live: dict[str, tuple[Record, float]] = {}
        self._captures: dict[str, Capture] = {}
        # How far callers have been shown the runs that they last waited for, oldest first.
        self._shown: dict[str, Marks] = {}

    def begin(self, data: str, record: Record, limits: Limits, secrets: tuple[str, ...] = ()) -> Capture:
        """Numbers a run and opens it for output. `end` must follow."""
        runs = f"{data}/runs"
        with self._lock:
            # After the data folder was deleted, a second daemon may have numbered runs here too.
            if data not in self._last or os.path.exists(f"{runs}/{self._last[data] + 1}"):
                retired = read_text_or_empty(f"{runs}/last")
                self._last[data] = max([int(retired) if retired.isdecimal() else 0, *_numbers(runs)])
            record.number = self._last[data] = self._last[data] + 1
            kept = StoredRun(f"{runs}/{record.number}", record)
            self._live[kept.folder] = record, time.monotonic()
        try:
            os.makedirs(kept.folder, mode=0o700)
            save(kept.folder, record)
            capture = self._captures[kept.folder] = Capture(kept, limits, secrets)
            return capture
        except OSError:
            del self._live[kept.folder]
            with suppress(OSError):
                remove_tree(kept.folder)
            raise

    def end(self, capture: Capture, script: str) -> StoredRun:
        """Stores how the run ended, as its record now says, and gives what a reply needs."""
        folder, record = capture.kept.folder, capture.kept.record
        try:
            record.notes = [mask(note, capture.secrets) for note in (*record.notes, *capture.finish())]
            if not capture.is_deleted:
                save(folder, record)
        except OSError as error:
            record.notes.append(f"warning: how this run ended could not be kept: {error.strerror}")
        finally:
            del self._live[folder], self._captures[folder]
        with suppress(OSError):
            self._written += _OVERHEAD + _blocks_in(folder) * 512
        if self._written > capture.limits.run_bytes // 16:
            self.has_grown.set()
        return StoredRun(folder, record, capture.tails(), script[:_SCRIPT_START], capture.size)

    def size_while_running(self, folder: str) -> int | None:
        """None once the run is stored. This and the next two don't touch the disk."""
        return capture.size if (capture := self._captures.get(folder)) else None

    def shown(self, folder: str) -> Marks:
        return self._shown.get(folder, START)

    def note_shown(self, folder: str, marks: Marks) -> None:
        before = self._shown.pop(folder, START)
        self._shown[folder] = max(before[0], marks[0]), max(before[1], marks[1])
        if len(self._shown) > _MOST_FOLLOWED:
            del self._shown[next(iter(self._shown))]

    def find(self, data: str, number: int) -> StoredRun:
        if kept := self._open(f"{data}/runs/{number}"):
            return kept
        raise NoSuchName(
            f"This project has no run:{number}; it may have expired (limits.runDays, limits.runBytes). "
            "`ctxbox jobs --all` lists its runs."
        )

    def newest_first(self, data: str) -> Iterator[StoredRun]:
        """Runs that a newer version kept are left out."""
        for number in reversed(_numbers(f"{data}/runs")):
            with suppress(Refusal):
                if kept := self._open(f"{data}/runs/{number}"):
                    yield kept

    def running(self, data: str) -> list[StoredRun]:
        folders = [folder for folder in list(self._live) if folder.startswith(f"{data}/")]
        return [kept for kept in map(self._open, folders) if kept and kept.record.state == "running"]

    def _open(self, folder: str) -> StoredRun | None:
        if live := self._live.get(folder):
            return StoredRun(folder, replace(live[0], seconds=time.monotonic() - live[1]))
        record = load(folder)
        if record and record.state == "running":
            record.state = "interrupted"
        return StoredRun(folder, record) if record else None

    def remove(self, data: str, numbers: list[int] | None = None) -> int:
        """Removes the given runs, or all that have ended. Their numbers are never used again."""
        runs, removed = f"{data}/runs", 0
        if present := _numbers(runs):
            with suppress(OSError):  # On a full disk, making room matters more.
                write_atomically(f"{runs}/last", b"%d" % max(present[-1], self._last.get(data, 0)))
        for number in present if numbers is None else sorted(set(numbers) & set(present)):
            if f"{runs}/{number}" not in self._live and not _is_newer(f"{runs}/{number}"):
                remove_tree(f"{runs}/{number}")
                removed += 1
        return removed

    def prune(self, oldest: float, most_bytes: int) -> None:
        """Removes runs from before `oldest`, then the oldest of the rest until they fit."""
        projects = glob.glob(f"{glob.escape(self._projects_dir)}/*")
        doomed: dict[str, list[int]] = {}
        total = self._written = 0
        newest_first = sorted((run for data in projects for run in _on_disk(data)), reverse=True)
        for index, run in enumerate(newest_first):
            total += run.size
            if run.ended < oldest or (total > most_bytes and index):
                doomed.setdefault(run.data, []).append(run.number)
        for data, numbers in doomed.items():
            self.remove(data, numbers)
