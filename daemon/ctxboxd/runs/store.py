"""Numbers, finds and removes the stored runs of every project. Call these from a thread."""

import glob
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from ctxboxd.config.schema import Limits
from ctxboxd.runs.capture import Capture
from ctxboxd.runs.record import (
    CHANGES_FOLDER,
    SCRIPT_FILE,
    START,
    STREAMS,
    Note,
    Positions,
    Record,
    StoredRun,
    load,
    save,
    segments,
)
from ctxboxd.support.errors import NoSuchName, Refusal, logging_failure
from ctxboxd.support.files import read_text_or_empty, write_atomically
from ctxboxd.support.masking import mask
from ctxboxd.support.safe_path import remove_tree

_DAY = 86_400
_MAX_POSITIONS_REMEMBERED = 1000
_MAX_RUNS_SEARCHED = 300
_CLOCK_SLACK_SECONDS = 600
_SCRIPT_START_CHARS = 4000
# What a run's folder takes on disk, beside its files.
_FOLDER_BYTES = 4 << 10
_RUN_ID = re.compile(r"(?:run:)?(\d{1,15})")


def _uptime() -> float:
    """Returns seconds on a clock that never jumps. Unlike time.monotonic, it goes on while the machine sleeps."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class JumpSafeClock:
    """A system clock that has just jumped may be wrong, so a jump of over a day is accepted only a day later."""

    def __init__(self) -> None:
        self._offset = time.time() - _uptime()
        self._jumped_at: float | None = None

    def doubt(self) -> str | None:
        """Checks for a jump, and returns a warning for the user while one is not yet accepted."""
        uptime = _uptime()
        jump = time.time() - uptime - self._offset
        if abs(jump) < _DAY or uptime - (self._jumped_at or uptime) > _DAY:
            self._offset += jump
            self._jumped_at = None
            return None
        self._jumped_at = self._jumped_at or uptime
        return (
            f"the clock jumped {abs(jump) / _DAY:,.0f} days {'ahead' if jump > 0 else 'back'}; for a day, "
            "kept runs age by the earlier of the two times. If the jump is a mistake, correct the clock"
        )

    def now(self) -> float:
        """Returns the earlier of the system time and the time that it would be without the jump."""
        return min(time.time(), _uptime() + self._offset)


def run_number(text: str) -> int | None:
    """Returns 17 for "run:17" or "17", and None for anything that isn't a run's id."""
    return int(match[1]) if (match := _RUN_ID.fullmatch(text.strip())) else None


def _numbers(runs: str) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(runs) if name.isdecimal())
    except (FileNotFoundError, NotADirectoryError):
        return []


def folders_with_changes(data: str) -> list[str]:
    """Returns the folders of a project's runs that wrote something, oldest first."""
    folders = (f"{data}/runs/{number}" for number in _numbers(f"{data}/runs"))
    return [folder for folder in folders if os.path.isdir(f"{folder}/{CHANGES_FOLDER}")]


def _has_newer_format(folder: str) -> bool:
    try:
        with logging_failure("reading a run's record"):
            load(folder)
    except Refusal:
        return True
    return False


def last_run_of_same_script(run: StoredRun) -> StoredRun | None:
    """Returns the last run of the same script that reached its end, if it is among the few hundred before."""
    if not run.record.script_key:
        return None
    runs = os.path.dirname(run.folder)
    earlier = [number for number in _numbers(runs) if number < run.record.number]
    for number in reversed(earlier[-_MAX_RUNS_SEARCHED:]):
        with logging_failure("reading a run's record", expected=(Refusal, FileNotFoundError)):
            other = load(f"{runs}/{number}")
            if other and other.script_key == run.record.script_key and other.state in ("exited", "captured"):
                return StoredRun(f"{runs}/{number}", other)
    return None


class _OnDisk(NamedTuple):
    """What pruning needs to know of a run. These sort by age."""

    ended: float
    number: int
    data: str
    size: int

    @property
    def folder(self) -> str:
        return f"{self.data}/runs/{self.number}"


def _blocks_in(folder: str) -> int:
    with os.scandir(folder) as entries:
        return sum(
            _blocks_in(entry.path) if entry.is_dir(follow_symlinks=False) else entry.stat().st_blocks
            for entry in entries
        )


def _on_disk(data: str) -> list[_OnDisk]:
    """Returns a project's runs. Whatever the clock said, none is dated in the future or before the one it follows."""
    runs = []
    ended = time.time()
    future = ended + _CLOCK_SLACK_SECONDS
    for number in reversed(_numbers(f"{data}/runs")):
        with logging_failure("measuring a run", expected=(FileNotFoundError,)):
            folder = os.stat(path := f"{data}/runs/{number}")
            blocks = folder.st_blocks + _blocks_in(path)
            if folder.st_mtime <= future:  # Otherwise it takes the date of the next run.
                ended = folder.st_mtime
            runs.append(_OnDisk(ended, number, data, blocks * 512))
    return list(accumulate(reversed(runs), lambda last, run: run._replace(ended=max(last.ended, run.ended))))


def _drop_output(folder: str) -> None:
    """Removes a run's output, and leaves its record, its changes and its date."""
    files = [segment.path for name in STREAMS for segment in segments(folder, name)]
    if files and (record := load(folder)):
        dated = os.stat(folder).st_mtime
        for file in files:
            os.unlink(file)
        record.notes.append(str(Note("note", "its output has expired (limits.runBytes)")))
        save(folder, record)
        os.utime(folder, (dated, dated))


class RunStore:
    """The stored runs of all projects. In its methods, `data` is one project's folder among ctxbox's data."""

    def __init__(self, projects_dir: str) -> None:
        self._projects_dir = projects_dir
        # The highest run number of each project.
        self._last: dict[str, int] = {}
        self._lock = threading.Lock()
        self.clock = JumpSafeClock()
        # Set when enough has been written since the last pruning to make another worthwhile.
        self.has_grown = threading.Event()
        self._written = 0
        # The runs of this daemon that haven't ended, by folder, each with its start on the monotonic clock.
        self._live: dict[str, tuple[Record, float]] = {}
        self._captures: dict[str, Capture] = {}
        # How far callers have been shown the runs that they last waited for, oldest first.
        self._shown: dict[str, Positions] = {}

    def begin(
        self, data: str, record: Record, limits: Limits, secrets: tuple[str, ...] = (), script: str = ""
    ) -> Capture:
        """Numbers a run, keeps its script and opens it for output. `end` must follow."""
        runs = f"{data}/runs"
        with self._lock:
            # After the data folder was deleted, a second daemon may have numbered runs here too.
            if data not in self._last or os.path.exists(f"{runs}/{self._last[data] + 1}"):
                removed = read_text_or_empty(f"{runs}/last")
                self._last[data] = max([int(removed) if removed.isdecimal() else 0, *_numbers(runs)])
            record.number = self._last[data] = self._last[data] + 1
            run = StoredRun(f"{runs}/{record.number}", record)
            self._live[run.folder] = record, time.monotonic()
        try:
            os.makedirs(run.folder, mode=0o700)
            save(run.folder, record)
            if script.strip() not in ("", record.title):
                with open(os.open(f"{run.folder}/{SCRIPT_FILE}", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    file.write(mask(script, secrets).encode(errors="replace"))
            capture = self._captures[run.folder] = Capture(run, limits, secrets)
            return capture
        except OSError:
            del self._live[run.folder]
            with logging_failure("removing a run that couldn't begin", expected=(FileNotFoundError,)):
                remove_tree(run.folder)
            raise

    def end(self, capture: Capture, script: str, notes: Sequence[Note] = ()) -> StoredRun:
        """Stores the run's record as it now is, with these notes added. Returns the run, ready for a reply."""
        folder, record = capture.run.folder, capture.run.record
        record.notes = [mask(note, capture.secrets) for note in record.notes]
        inline_notes = list(record.notes)

        def add(notes: Sequence[Note]) -> None:
            for note in notes:
                record.notes.append(text := mask(str(note), capture.secrets))
                if not note.is_aside:
                    inline_notes.append(text)

        try:
            add(notes)
            add(capture.finish())
            if not capture.is_deleted:
                save(folder, record)
        except OSError as error:
            add([Note("warning", f"how this run ended could not be kept: {error.strerror}")])
        finally:
            del self._live[folder], self._captures[folder]
        with logging_failure("measuring a run", expected=(FileNotFoundError,)):
            self._written += _FOLDER_BYTES + _blocks_in(folder) * 512
        if self._written > capture.limits.run_bytes // 16:
            self.has_grown.set()
        is_lost = capture.is_deleted or capture.write_error
        tails = (capture.stdout.tail(), capture.stderr.tail()) if is_lost else None
        return StoredRun(folder, record, tails, script[:_SCRIPT_START_CHARS], capture.size, inline_notes=inline_notes)

    # These four methods don't touch the disk, so they need no thread.

    def capture_while_running(self, folder: str) -> Capture | None:
        return self._captures.get(folder)

    def size_while_running(self, folder: str) -> int | None:
        """Returns the bytes that a run has printed so far, or None once it is stored."""
        return capture.size if (capture := self._captures.get(folder)) else None

    def shown(self, folder: str) -> Positions:
        return self._shown.get(folder, START)

    def mark_shown(self, folder: str, positions: Positions) -> None:
        before = self._shown.pop(folder, START)
        self._shown[folder] = max(before[0], positions[0]), max(before[1], positions[1])
        if len(self._shown) > _MAX_POSITIONS_REMEMBERED:
            del self._shown[next(iter(self._shown))]

    def find(self, data: str, number: int) -> StoredRun:
        if run := self._open(f"{data}/runs/{number}"):
            return run
        raise NoSuchName(
            f"This project has no run:{number}; it may have expired (limits.runDays, limits.runBytes). "
            "`ctxbox jobs --all` lists its runs."
        )

    def newest_first(self, data: str) -> Iterator[StoredRun]:
        """Yields a project's runs, except those in a newer format."""
        for number in reversed(_numbers(f"{data}/runs")):
            with suppress(Refusal):
                if run := self._open(f"{data}/runs/{number}"):
                    yield run

    def is_writing(self, data: str) -> bool:
        """Whether a run of that project is still to be stored, even if its job has ended."""
        return any(folder.startswith(f"{data}/") for folder in list(self._live))

    def running(self, data: str) -> list[StoredRun]:
        folders = [folder for folder in list(self._live) if folder.startswith(f"{data}/")]
        return [run for run in map(self._open, folders) if run and run.record.state == "running"]

    def _open(self, folder: str) -> StoredRun | None:
        if live := self._live.get(folder):
            running, started = live
            return StoredRun(folder, replace(running, seconds=time.monotonic() - started))
        record = load(folder)
        if record and record.state == "running":
            record.state = "interrupted"
        return StoredRun(folder, record) if record else None

    def remove(self, data: str, numbers: list[int] | None = None) -> int:
        """Removes the given runs, or all that have ended, and returns how many. No number is used again."""
        runs = f"{data}/runs"
        removed = 0
        if present := _numbers(runs):
            # On a full disk this fails, and the runs must still be removed.
            with logging_failure("saving the last run's number"):
                write_atomically(f"{runs}/last", b"%d" % max(present[-1], self._last.get(data, 0)))
        for number in present if numbers is None else sorted(set(numbers) & set(present)):
            if f"{runs}/{number}" not in self._live and not _has_newer_format(f"{runs}/{number}"):
                remove_tree(f"{runs}/{number}")
                removed += 1
        return removed

    def prune(self, oldest: float, max_bytes: int) -> None:
        """Removes runs from before `oldest`, then the oldest of the rest until they fit.

        A run that changed files loses only its output to others' output, so that it can still be undone.
        """
        projects = glob.glob(f"{glob.escape(self._projects_dir)}/*")
        expired: dict[str, list[int]] = {}
        total = total_of_spared = self._written = 0
        newest_first = sorted((run for data in projects for run in _on_disk(data)), reverse=True)
        for index, run in enumerate(newest_first):
            total += run.size
            is_over = total > max_bytes and index > 0 and run.folder not in self._live
            if is_over and os.path.isdir(f"{run.folder}/{CHANGES_FOLDER}"):
                with logging_failure("removing a run's output", expected=(FileNotFoundError, Refusal)):
                    _drop_output(run.folder)
                    total_of_spared += _FOLDER_BYTES + _blocks_in(run.folder) * 512
                is_over = total_of_spared > max_bytes
            if run.ended < oldest or is_over:
                expired.setdefault(run.data, []).append(run.number)
        for data, numbers in expired.items():
            self.remove(data, numbers)
