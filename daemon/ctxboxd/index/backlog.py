"""The files that wait to be indexed, in the order in which a search is likeliest to want them."""

import math
import re
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from ctxboxd.digest.terms import terms_of
from ctxboxd.git.ignore import compile_patterns
from ctxboxd.index.chunking import is_code_file
from ctxboxd.index.formats.binary import is_named_like_a_document
from ctxboxd.index.query import parse_query
from ctxboxd.index.reader import StoredFile
from ctxboxd.index.rerank import Role, role_of
from ctxboxd.index.writer import ScannedFile
from ctxboxd.support.caches import is_log
from ctxboxd.support.files import open_regular

BATCH_BYTES, _BATCH_FILES = 1 << 19, 200
_LARGE_BYTES, _LARGE_LOG_BYTES = 1 << 20, 8 << 20
_LIKELIHOOD: dict[Role, float] = {"source": 1, "docs": 0.5, "test": 0.4, "example": 0.3, "generated": 0.1}
# How long the waiting files are read to find those that a search wants, and how many bytes of them go first.
_SKIM_SECONDS, _WANTED_BYTES = 1.0, 6 << 20
_MAX_SKIMMED_TERMS = 24
_KEYWORD_BEFORE = re.compile(rb"(?:\b(?:def|class|func|fun|function|fn|struct|enum|trait|interface|type) |\n)\Z")
# These are added to the rarities of a file's terms, so that a name's files come before all others.
_DEFINES_BONUS, _NAME_BONUS, _SOURCE_BONUS = 1000, 100, 10_000

# For each document's name, the file to store, or None to remove the document.
Writes = dict[str, ScannedFile | None]


class Wanted(NamedTuple):
    """What a search asks for."""

    queries: list[str]
    source: str | None


def _likelihood(file: ScannedFile) -> float:
    is_slow = file.size > _LARGE_BYTES or is_named_like_a_document(file.name)
    return 0 if is_slow else _LIKELIHOOD[role_of(file.name, is_code_file(file.name))]


def plan_writes(files: list[ScannedFile], stored: Mapping[str, StoredFile | None], recipe: str) -> Writes:
    """Returns what makes the store agree with `files`, likeliest first. In `stored`, None means unknown content."""

    def is_stored(file: ScannedFile) -> bool:
        old = stored.get(file.name)
        return bool(old and (old.path, old.stamp, old.recipe) == (file.path, file.stamp, recipe))

    changed = sorted((file for file in files if not is_stored(file)), key=_likelihood, reverse=True)
    gone: Writes = dict.fromkeys(sorted(stored.keys() - {file.name for file in files}))
    return gone | {file.name: file for file in changed}


def _name_bonus(data: bytes, name: re.Pattern[bytes]) -> float:
    bonus = 0
    for match in name.finditer(data):
        start = match.start()
        if _KEYWORD_BEFORE.search(data, max(start - 12, 0), start):
            return _DEFINES_BONUS
        if not data[start - 1 : start].isalnum():
            bonus = _NAME_BONUS
    return bonus


def most_wanted(files: list[ScannedFile], wanted: Wanted) -> list[str]:
    """Skims the files, and returns the names of those that may answer a search, best first. Call from a thread."""
    spelt = (name for query in wanted.queries for name, sure in parse_query(query).names.items() if sure == 1)
    names = [re.compile(re.escape(name.encode()) + rb"(?!\w)") for name in [*spelt][:_MAX_SKIMMED_TERMS]]
    terms = [term.encode(errors="replace") for query in wanted.queries for term in terms_of(query)]
    terms = [*dict.fromkeys(terms)][:_MAX_SKIMMED_TERMS]
    scores: dict[ScannedFile, float] = {}
    if part := (wanted.source or "").removeprefix("./"):
        glob = compile_patterns((part,))
        scores = {file: _SOURCE_BONUS for file in files if part in file.path or glob.covers(file.name)}
    held: dict[ScannedFile, list[bytes]] = {}
    deadline = time.thread_time() + _SKIM_SECONDS
    for file in scores or files:
        if time.thread_time() > deadline:
            break
        # What is read here only decides the order, so it need not pass the rules again.
        with suppress(OSError), open_regular(file.path) as opened:
            data = file.name.encode(errors="replace") + b" " + opened.read(_LARGE_BYTES)
            lowered = data.lower()
            if found := [term for term in terms if term in lowered]:
                held[file] = found
                scores[file] = scores.get(file, 0) + sum(_name_bonus(data, name) for name in names)
    frequency = Counter(term for found in held.values() for term in found)
    for file, found in held.items():
        rarity = sum(math.log(1 + len(files) / frequency[term]) for term in found)
        scores[file] = (scores[file] + rarity) * (0.5 + _likelihood(file))
    best, size = [], 0
    for file in sorted(scores, key=scores.__getitem__, reverse=True):
        if size < _WANTED_BYTES:
            best.append(file.name)
            size += file.size
    return best


class Backlog:
    """The writes that wait, and those under way. It does no I/O."""

    def __init__(self) -> None:
        self._waiting: Writes = {}
        self._writing: Writes = {}
        # The writes that are done since it was last empty.
        self.done = 0

    def __len__(self) -> int:
        return len(self._waiting) + len(self._writing)

    def __contains__(self, name: str) -> bool:
        return name in self._waiting or name in self._writing

    @property
    def names(self) -> list[str]:
        return [*self._writing, *self._waiting]

    @property
    def waiting_files(self) -> list[ScannedFile]:
        return [file for file in self._waiting.values() if file]

    @property
    def has_only_large_logs(self) -> bool:
        """A log may grow all the time, so no search waits for a large one."""
        files = (file for writes in (self._writing, self._waiting) for file in writes.values())
        return all(file and file.size > _LARGE_LOG_BYTES and is_log(file.path) for file in files)

    def add(self, writes: Writes) -> None:
        """Puts these writes first, in place of any that wait under the same names."""
        if not self:
            self.done = 0
        self._waiting = writes | self._waiting | writes

    def put_first(self, names: Iterable[str]) -> None:
        self.add({name: self._waiting[name] for name in names if name in self._waiting})

    def take(self) -> Writes:
        """Returns the next batch, which is one transaction. It is empty if all that waits is being written already."""
        batch: Writes = {}
        size = 0
        for name, file in self._waiting.items():
            size += file.size if file else 0
            if len(batch) >= _BATCH_FILES or (batch and size > BATCH_BYTES):
                break
            if name not in self._writing:
                batch[name] = file
        for name in batch:
            self._writing[name] = self._waiting.pop(name)
        return batch

    def finish(self, batch: Writes) -> None:
        for name in batch:
            del self._writing[name]
        self.done += len(batch)
