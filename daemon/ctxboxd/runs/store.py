"""Numbers, finds and retires the kept runs of every project. Everything here blocks."""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from ctxboxd.errors import Refusal
from ctxboxd.files import read_text_or_empty, write_atomically
from ctxboxd.launcher.scratch import remove_tree
from ctxboxd.runs.record import Kept, Record, load, save

_RUN_ID = re.compile(r"(?:run:)?(\d{1,15})")


def run_number(text: str) -> int | None:
    return int(match[1]) if (match := _RUN_ID.fullmatch(text.strip())) else None


def _numbers(runs: str) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(runs) if name.isdigit())
    except (FileNotFoundError, NotADirectoryError):
        return []


class RunStore:
    """A project is named by its data folder."""

    def __init__(self, projects_dir: str) -> None:
        self._projects_dir = projects_dir
        self._last: dict[str, int] = {}
        self._lock = threading.Lock()
        # The runs of this daemon that haven't ended, by folder.
        self._live: dict[str, tuple[Record, float]] = {}

    def begin(self, project: str, record: Record) -> Kept:
        runs = f"{project}/runs"
        with self._lock:
            if project not in self._last:
                retired = read_text_or_empty(f"{runs}/last")
                self._last[project] = max([int(retired) if retired.isdigit() else 0, *_numbers(runs)])
            record.number = self._last[project] = self._last[project] + 1
            kept = Kept(f"{runs}/{record.number}", record)
            self._live[kept.folder] = record, time.monotonic()
        try:
            os.makedirs(kept.folder, mode=0o700)
            save(*kept)
        except OSError:
            del self._live[kept.folder]
            raise
        return kept

    def end(self, kept: Kept) -> None:
        try:
            save(*kept)
        except OSError as error:
            kept.record.notes.append(f"warning: this run could not be kept: {error.strerror}")
        finally:
            del self._live[kept.folder]

    def find(self, project: str, number: int) -> Kept:
        if kept := self._open(f"{project}/runs/{number}"):
            return kept
        raise Refusal(
            f"This project has no run:{number}; it may have expired. `ctxbox jobs --all` lists its runs."
        )

    def newest_first(self, project: str) -> Iterator[Kept]:
        folders = (f"{project}/runs/{number}" for number in reversed(_numbers(f"{project}/runs")))
        return filter(None, map(self._open, folders))

    def running(self, project: str) -> list[Kept]:
        folders = [folder for folder in list(self._live) if folder.startswith(f"{project}/")]
        return [kept for kept in map(self._open, folders) if kept and kept.record.state == "running"]

    def _open(self, folder: str) -> Kept | None:
        if live := self._live.get(folder):
            return Kept(folder, replace(live[0], seconds=time.monotonic() - live[1]))
        record = load(folder)
        if record and record.state == "running":
            record.state = "interrupted"
        return Kept(folder, record) if record else None

    def remove(self, project: str, numbers: list[int] | None = None) -> int:
        """Removes the given runs, or all that have ended. Their numbers are never used again."""
        runs, removed = f"{project}/runs", 0
        if present := _numbers(runs):
            with suppress(OSError):  # On a full disk, making room matters more.
                write_atomically(f"{runs}/last", b"%d" % max(present[-1], self._last.get(project, 0)))
        for number in present if numbers is None else sorted(set(numbers) & set(present)):
            if f"{runs}/{number}" not in self._live:
                remove_tree(f"{runs}/{number}")
                removed += 1
        return removed

    def prune(self, oldest: float, most_bytes: int) -> None:
        """Removes runs from before `oldest`, then the oldest of the rest until they fit."""
        found = []
        with suppress(FileNotFoundError):
            for project in [entry.path for entry in os.scandir(self._projects_dir)]:
                for number in _numbers(f"{project}/runs"):
                    with suppress(FileNotFoundError):
                        folder = os.stat(path := f"{project}/runs/{number}")
                        blocks = folder.st_blocks + sum(entry.stat().st_blocks for entry in os.scandir(path))
                        found.append((folder.st_mtime, number, project, blocks * 512))
        doomed: dict[str, list[int]] = {}
        total = 0
        for index, (changed, number, project, size) in enumerate(sorted(found, reverse=True)):
            total += size
            if changed < oldest or (total > most_bytes and index):
                doomed.setdefault(project, []).append(number)
        for project, numbers in doomed.items():
            self.remove(project, numbers)
